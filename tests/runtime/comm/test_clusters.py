"""What only large jobs, real hosts and programs with process groups of their own run into."""

import re
import resource

import pytest

from tests import jobs


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 8192, reason="needs open files")
def test_a_thousand_ranks_connect_to_a_store_that_began_with_1024_open_files():
    script = """
        import resource
        from datetime import timedelta
        from distfuse.runtime.comm.bootstrap.rendezvous import serve_store

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        reader, writer = os.pipe()
        for host in range(4):  # each stands for 250 ranks, and keeps the low limit
            if os.fork() == 0:
                port, clients = int(os.read(reader, 5)), []
                for rank in range(250):
                    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))
                    clients += [store, store.clone(), store.clone()]  # as a rank has
                    if clients[-1].add("joined", 1) == 1000:
                        store.set("all", "")
                store.wait(["all"])
                os._exit(0)
        store = serve_store("127.0.0.1", 0, timedelta(seconds=60))
        os.write(writer, b"%5d" % store.port * 4)
        say([os.wait()[1] for _ in range(4)] + [store.add("joined", 0)])
    """
    # TCPStore would ask DNS for the name of each connection's end.
    result = jobs.run(jobs.python(script), RES_OPTIONS="attempts:0")
    assert result.stdout == "[0, 0, 0, 0, 1000]\n", result.stderr


def test_a_hard_limit_that_is_too_low_is_named():
    script = """
        import resource
        if os.environ["RANK"] == "0":
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            df.Communicator.instance()
    """
    result = jobs.run_together(jobs.by_hand(jobs.python(script), ranks=100)[:1])[0]
    assert re.search(r"needs at least \d+ open files .* only 256.*ulimit -Hn", result.stderr)


def test_the_watchdogs_traffic_does_not_grow_with_the_calls(run):
    script = """
        import socket, stat, struct

        def traffic():
            total = 0
            for fd in map(int, os.listdir("/proc/self/fd")):
                if os.path.exists(f"/proc/self/fd/{fd}") and stat.S_ISSOCK(os.fstat(fd).st_mode):
                    with socket.socket(fileno=os.dup(fd)) as connection:
                        if connection.family != socket.AF_UNIX:
                            info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 136)
                            total += sum(struct.unpack_from("QQ", info, 120))  # sent and received
            return total

        large = Fingerprint.of([("the communication", "an all-reduce, " * 10_000)])
        begin()
        before, start = traffic(), time.monotonic()
        for _ in range(300):
            communicator.check_desync(everyone, large, False)
            time.sleep(0.01)
        rate = (traffic() - before) / (time.monotonic() - start)
        assert rank == 0 or 0 < rate < 1000, rate  # rank 0 also serves the store
    """
    run(script, ranks=2, CUDA_VISIBLE_DEVICES="").assert_clean()


def test_a_default_group_made_after_ours_can_be_split(run):
    script = f"""
        from torch.distributed.device_mesh import init_device_mesh
        begin()
        device, is_gpu = communicator.device, communicator.device.type == "cuda"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "nccl" if is_gpu else "gloo", "tcp://127.0.0.1:{jobs.free_port()}",
            rank=rank, world_size=2, device_id=device if is_gpu else None,
        )
        x = torch.ones(1, device=device)
        mesh = init_device_mesh(device.type, (2, 1), mesh_dim_names=("dp", "tp"))
        # PyTorch splits Gloo once for each device type, and with a peer the two rendezvous race.
        split = dist.group.WORLD.split_group([0, 1] if is_gpu else [rank], group_name="split")
        for group in (mesh.get_group("dp"), mesh.get_group("tp"), split):
            dist.all_reduce(x, group=group)
        assert x.item() == 2 * split.size()
        split.shutdown()
        dist.destroy_process_group()
    """
    run(script, ranks=2).assert_clean()


def test_making_dtensors_leaves_the_environment_as_it_was(run):
    script = """
        begin()
        before = dict(os.environ)
        df.DeviceMesh([[0], [1]]).to_torch()
        assert dict(os.environ) == before
    """
    run(script, ranks=2).assert_clean()


def test_a_launched_rank_asks_nccl_for_launch_order_as_it_imports_distfuse():
    command = jobs.python("say(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])")
    ranks = [jobs.by_hand(command, **own)[0] for own in ({}, {"NCCL_LAUNCH_ORDER_IMPLICIT": 0})]
    assert [result.stdout for result in jobs.run_together(ranks)] == ["1\n", "0\n"]


def test_joining_under_mpirun_from_another_thread_is_refused():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        say(ThreadPoolExecutor().submit(df.Communicator.instance).exception())
        df.Communicator.instance().barrier()
    """
    result = jobs.run(jobs.under("mpirun", jobs.python(script)))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on the main thread first") == 2


def test_a_watchdog_ends_the_job_without_mpi_where_its_thread_may_not_call_that():
    script = (
        """
import mpi4py
mpi4py.rc.thread_level = "single"
from mpi4py import MPI
"""
        + jobs.HELPERS
        + "say(f'pid={os.getpid()}'); begin(); call(8 + rank); time.sleep(60)"
    )
    result = jobs.run(jobs.under("mpirun", jobs.python(script)))
    jobs.assert_all_ended(result)
    assert "Ranks 0 and 1 disagree on argument 0." in result.stderr


@pytest.mark.gpu
def test_a_gpu_job_trains_without_gloo_connections_and_on_high_priority_streams(run):
    script = """
        import distfuse.runtime.comm.torch_group

        def refuse(*arguments):
            raise AssertionError("a Gloo group was made")

        distfuse.runtime.comm.torch_group._connect_gloo = refuse
        mesh, device = df.DeviceMesh([[0], [1]], ["dp", "tp"]), communicator.device
        theirs = mesh.to_torch()
        layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.RReLU()).to(device)
        df.parallelize(layer, {}, inputs={"input": mesh.sharding("dp", None)}, fully_shard="dp")
        layer(torch.ones(4, 4, device=device)).sum().backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        backends = [connect()._backend, theirs.get_group("dp")._get_backend(device)]
        assert all(backend.options.is_high_priority_stream for backend in backends)
        x = torch.ones(1)
        dist.all_reduce(x)  # Gloo connects now
        assert x.item() == 2
        begin()
    """
    run(script, ranks=2).assert_clean()


@pytest.mark.gpu
def test_a_job_exits_while_a_graph_holds_a_dtensor_collective(run):
    script = """
        whole = torch.arange(8.0, device=communicator.device)
        x = df.distribute(whole, df.DeviceMesh(everyone).sharding("x")).to_dtensor()
        x.sum().full_tensor().item()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.sum().full_tensor() + 0
        graph.replay()
        assert y.item() == 28
        begin()
    """
    outcome = run(script, ranks=2)
    outcome.assert_clean()
    assert outcome.seconds < 10  # which is when we give up on closing NCCL


@pytest.mark.gpu
def test_collectives_follow_all_queued_work_where_nccl_does_not_order_them(run):
    script = """
        begin()
        groups, device = [connect(), connect((1, 0))], communicator.device
        x, y, z = (torch.ones(8, device=device) for _ in range(3))
        z.mul_(1)  # loading a kernel would wait for the GPU
        with torch.cuda.stream(torch.cuda.Stream()):  # as another library's collective would
            torch.cuda._sleep(10**9)
            x.mul_(5)
        groups[0].all_reduce(x, "sum").wait()
        groups[1].together([lambda t=t: groups[1].all_reduce(t, "sum") for t in (x, y)]).wait()
        assert (x.tolist(), y.tolist()) == ([20] * 8, [2] * 8)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for pending in [group.all_reduce(z, "sum") for group in groups]:
                pending.wait()
        graph.replay()
        assert z.tolist() == [4] * 8
    """
    run(script, ranks=2, NCCL_LAUNCH_ORDER_IMPLICIT=0).assert_clean()


@pytest.mark.gpu
def test_what_a_graph_cannot_capture_is_named(run):
    script = """
        import logging, pytest, warnings
        df.logger.setLevel(logging.CRITICAL)
        warnings.simplefilter("ignore")  # that the graph is empty
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(df.DistfuseError, match="once before capturing"):
                connect()
        begin()
    """
    run(script, ranks=2).assert_clean()

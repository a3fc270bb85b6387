"""Ranks whose warm calls, errors or threads diverge end the job; ranks that stay in step go on."""

import pytest

TOTALS = """
        def total_over(mesh, scale):
            sharding = mesh.sharding(mesh.names[-1])
            with df.FusionDefinition() as fd:
                fd.add_output(fd.ops.sum(fd.define_tensor([-1], sharding=sharding) * scale, [0]))
            x = df.distribute(torch.ones(4, device=communicator.device), sharding)
            return lambda: fd.execute([x])[0].local.item()

        line = df.DeviceMesh(everyone)
"""


@pytest.mark.parametrize("afterwards", ["pass", "time.sleep(60)", "while True: small()"])
def test_two_warm_calls_in_another_order_end_the_job(run, afterwards):
    script = f"""
        small, large = total_over(line, 1.0), total_over(line, 100.0)
        assert (small(), large()) == (4, 400)
        begin()
        for step in ([large, small] if rank == 2 else [small, large]) + [small] * 20:
            step()
        {afterwards}
    """
    run(TOTALS + script).assert_ended("Ranks [01] and 2 disagree on the definition")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_two_models_of_one_architecture_must_keep_their_order(run, direction):
    script = f"""
        columns = df.DeviceMesh(everyone).sharding(None, "x")
        models = [df.parallelize(torch.nn.Linear(4, 4), {{"weight": columns}}) for _ in range(2)]

        def step(swapped=None):
            order = lambda xs, direction: xs[:: -1 if rank and direction == swapped else 1]
            losses = [model(torch.ones(4)).sum() for model in order(models, "forward")]
            for loss in order(losses, "backward"):
                loss.backward()

        step()
        begin()
        step("{direction}")
    """
    outcome = run(script, ranks=2, CUDA_VISIBLE_DEVICES="")
    outcome.assert_ended(f"rank 0: the {direction} pass of parallelised model 1\n.* model 2")


@pytest.mark.parametrize(
    ("last", "message"),
    [("x + rank", "different values for input"), ("x[rank:]", "shape of input. A plain tensor")],
)
def test_inputs_that_differ_in_a_models_last_call_end_the_job(run, last, message):
    script = f"""
        rows, device = df.DeviceMesh(everyone).sharding("x", None), communicator.device
        model = df.parallelize(torch.nn.Linear(4, 4, device=device), inputs={{"input": rows}})
        x = torch.ones(4, 4, device=device)
        begin()
        model(x), model({last})
    """
    outcome = run(script, ranks=2)
    assert all(outcome.statuses) and message in "".join(outcome.outputs), outcome


def test_calls_on_two_meshes_that_share_a_group_must_keep_their_order(run):
    script = """
        grid = total_over(df.DeviceMesh([[0, 1], [2, 3]]), 1.0)
        pair = total_over(df.DeviceMesh([0, 1]), 100.0) if rank < 2 else lambda: None
        grid(), pair()
        begin()
        (pair(), grid()) if rank == 1 else (grid(), pair())
        time.sleep(60)
    """
    run(TOTALS + script, ranks=4).assert_ended("Ranks 0 and 1 disagree on")


def test_calls_on_sets_that_partly_overlap_must_keep_their_order(run):
    script = """
        begin()
        sets = [ranks for ranks in [(0, 1, 2), (0, 1, 3)] if rank in ranks]
        for ranks in sets + sets[:: -1 if rank == 1 else 1]:
            call(sum(ranks), ranks=ranks)
    """
    run(script, ranks=4).assert_ended("Ranks 0 and 1 disagree on argument 0")


def test_a_difference_further_back_than_the_log_reaches_is_still_found(run):
    script = """
        begin()
        for number in range(50_000):
            call(8 + ((rank, number) == (1, 3)))
    """
    run(script, ranks=2).assert_ended("Ranks 0 and 1 disagree on")


@pytest.mark.parametrize("busier", [0, 2])
def test_an_extra_call_that_waits_for_nobody_spoils_a_clean_exit(run, busier):
    outcome = run(f"begin(); call(); rank == {busier} and call()")
    outcome.assert_ended(f"rank . exited while rank {busier} went on to a call with a sum")


def test_a_full_tensor_on_one_rank_alone_is_named(run):
    script = """
        mesh = df.DeviceMesh([[0, 1], [2, 3]])
        total = total_over(mesh, 1.0)
        x = df.distribute(torch.ones(4, device=communicator.device), mesh.sharding("x"))
        total()
        begin()
        rank == 0 and x.full_tensor()
        total()
        time.sleep(60)
    """
    run(TOTALS + script, ranks=4).assert_ended("Ranks 0 and 2 disagree on")


# An operator that raises for negative values, between two collectives.
CHECKED = """
        @torch.library.custom_op("test::checked", mutates_args=())
        def checked(x: torch.Tensor) -> torch.Tensor:
            if (x < 0).any():
                raise IndexError(f"bad value on rank {rank}")
            return x.clone()

        checked.register_fake(torch.empty_like)

        def attempt(step, *values):
            try:
                return step(torch.tensor(values, device=communicator.device)).item()
            except (IndexError, df.DistfuseError):
                return "skipped"

        import torch.distributed._functional_collectives as functional
        world = df.DeviceMesh(everyone).to_torch().get_group()
        add = lambda x: functional.all_reduce(x, "sum", world)
        step = torch.compile(lambda x: add(checked(add(x.abs()) * x)), backend="distfuse")
"""


def test_an_error_between_collectives_on_one_rank_ends_the_job_although_it_is_caught(run):
    script = """
        assert attempt(step, 1.0) == 4
        begin()
        attempt(step, -1.0 if rank else 1.0)
        time.sleep(60)
    """
    outcome = run(CHECKED + script, ranks=2)
    outcome.assert_ended("rank 1 raised an error .* rank 0 went on.*\n.*IndexError: bad value")


def test_an_error_between_collectives_on_all_ranks_can_be_caught(run):
    script = """
        assert attempt(step, 1.0) == 4
        begin()
        for _ in range(3):
            time.sleep(0.2 * rank)
            assert [attempt(step, x) for x in (-1.0, -1.0, 2.0)] == ["skipped", "skipped", 16]
    """
    run(CHECKED + script, ranks=2).assert_clean()


LOOKUP = """
        rows = df.DeviceMesh(everyone).sharding("x")

        class Lookup(torch.nn.Embedding):
            def forward(self, tokens):
                if tokens.is_floating_point():  # raised before any collective
                    raise IndexError("tokens are integers")
                return super().forward(tokens).sum()

        model = Lookup.from_pretrained(torch.arange(4.0).view(4, 1))
        df.parallelize(model, {}, inputs={"tokens": rows})

        def look_up(token):
            try:
                return model(df.from_local(torch.tensor([token]), rows)).item()
            except (IndexError, RuntimeError):
                return "skipped"
"""


@pytest.mark.parametrize(
    ("warm_up", "token"), [("look_up(1)", "4"), ("pass", "4"), ("look_up(1)", "1.5")]
)
def test_a_caught_error_on_one_rank_ends_the_job_before_the_next_step(run, warm_up, token):
    script = f"""
        {warm_up}
        begin()
        assert (look_up({token} if rank else 1) == "skipped") == rank
        look_up(2)
        say("wrongly went on")
    """
    outcome = run(LOOKUP + script, ranks=2, CUDA_VISIBLE_DEVICES="")
    # Dynamo breaks the graph at a `raise`, and the ranks differ in that first.
    raised = "rank 1 raised an error in a sharded call where rank 0 went on"
    outcome.assert_ended("rank 1: .* has a graph break" if token == "1.5" else raised)


@pytest.mark.parametrize("warm_up", ["attempt(1)", "pass"])
def test_a_caught_error_ends_the_job_although_the_others_make_no_further_call(run, warm_up):
    """The call has no collective of its own, and the other rank waits in one of PyTorch's."""
    script = f"""
        rows = df.DeviceMesh(everyone).sharding("x")
        model = df.parallelize(torch.nn.Embedding(4, 2), {{}}, inputs={{"input": rows}})

        def attempt(token):
            try:
                model(torch.tensor([1, token]))
                dist.all_reduce(torch.ones(1))
            except (IndexError, RuntimeError):
                time.sleep(60)

        {warm_up}
        begin()
        attempt(4)
    """
    outcome = run(script, ranks=2, CUDA_VISIBLE_DEVICES="")
    outcome.assert_ended("rank 1 raised an error in a sharded call where rank 0 went on")


@pytest.mark.slow
def test_an_error_in_one_stage_of_a_pipeline_ends_the_job_although_it_is_caught(run):
    script = """
        class Net(torch.nn.Sequential):
            def forward(self, x, y):
                return torch.nn.functional.cross_entropy(super().forward(x), y)

        stages = {"0": df.DeviceMesh([0]), "1": df.DeviceMesh([1])}
        model = df.parallelize(Net(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), stages=stages)
        for label in (1, 2, 1):
            try:
                model.forward_backward(torch.ones(1, 2), torch.tensor([label]))
                begin()
            except RuntimeError:
                say("wrongly went on")
    """
    outcome = run(script, ranks=2, CUDA_VISIBLE_DEVICES="")
    outcome.assert_ended("rank 1 raised an error in stage 1(.|\n)*an index is out of range")


def test_errors_that_all_ranks_catch_leave_later_sums_right(run):
    script = """
        begin()
        tokens = [4 + rank, rank, 1.5, 4, 4, 2]
        assert [*map(look_up, tokens)] == ["skipped", 1, "skipped", "skipped", "skipped", 4]
    """
    run(LOOKUP + script, ranks=2, CUDA_VISIBLE_DEVICES="").assert_clean()


def test_sharded_calls_from_two_threads_at_once_end_the_job(run):
    script = """
        total = total_over(line, 1.0)
        total()
        begin()
        if rank == 0:
            threading.Thread(target=total_over(line, 2.0)).start()  # which waits for rank 1
            time.sleep(0.5)
            total()
        time.sleep(60)
    """
    outcome = run(TOTALS + script, ranks=2)
    outcome.assert_ended("rank 0 made sharded calls from two threads at once")


def test_threads_that_take_turns_are_fine(run):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        total = total_over(line, 1.0)
        begin()
        with ThreadPoolExecutor(2) as pool:
            sums = [pool.submit(total).result() if k % 2 == rank else total() for k in range(4)]
        assert sums == [4] * 4
    """
    run(TOTALS + script, ranks=2).assert_clean()


def test_a_second_threads_collective_stays_out_of_a_batch(run):
    script = """
        begin()
        group, seen = connect(), []
        x, y = (torch.full((8,), n, device=communicator.device) for n in (1.0, 10.0))

        def second():
            group.all_reduce(y, "sum").wait()
            seen.append(y.tolist())

        def first():
            pending = group.all_reduce(x, "sum")
            thread.start()
            thread.join(0.3)
            assert not seen
            return pending

        thread = threading.Thread(target=second)
        group.together([first]).wait()
        thread.join()
        assert (x.tolist(), seen) == ([2] * 8, [[20] * 8])
    """
    run(script, ranks=2).assert_clean()

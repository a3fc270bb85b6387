"""`save_pretrained` by one rank alone. tests/huggingface/test_files.py has what it writes."""

from tests import jobs


def test_a_save_by_one_rank_ends_the_job_with_a_message():
    script = """
        from distfuse.runtime.comm.watchdog import desync

        class Model(torch.nn.Linear):
            def save_pretrained(self, save_directory):
                say("saved")

        mesh = df.DeviceMesh([0, 1])
        model = df.parallelize(Model(2, 2), {"weight": mesh.sharding("x", None)})
        if df.Communicator.instance().rank() == 0:
            model.save_pretrained("unused")
        desync._BARRIER_SECONDS = 0.5
        dist.barrier()
    """
    result = jobs.run(jobs.under("mpirun", jobs.python(script)))
    assert result.returncode != 0 and "saved" not in result.stdout
    assert "rank 1 waits in torch.distributed.barrier()" in result.stderr
    assert "save_pretrained, which every rank must call" in result.stderr

"""`df.simulate`: runs a script once for each rank of a job, all in one process.

- `job`: `simulate`, and the transport behind each simulated rank's communicator.
- `group`: collectives, computed from the tensors that the ranks have handed in.
- `process_groups`: each rank's own `torch.distributed`, on those collectives.
- `arena`: peer memory, through which the ranks' kernels communicate themselves.
- `matching`: pairs up the ranks' collectives, and completes them in NCCL's order.
- `scheduler`: runs the ranks' threads one at a time, and reports deadlocks.
"""

from distfuse.runtime.comm.simulation.job import simulate

__all__ = ["simulate"]

"""Turns a process that a launcher has started into a `Job`: a rank, a GPU, and a shared store.

`job.join_job` runs the steps, on a process's first `Communicator.instance()`:

1. `launcher_detection` reads the environment: mpirun, torchrun, srun, or variables set by hand.
2. `rendezvous` exchanges one message with rank 0, through whatever that launcher provides.
3. `device_assignment` gives each rank a GPU. `gpu_driver` refuses GPUs that do not work.

`nvlink` finds out which GPUs can reach each other's memory.

Two modules act as soon as distfuse is imported: `exits` makes a failing rank end its job, and
`launch_order` asks NCCL to order the kernels of different communicators.
"""

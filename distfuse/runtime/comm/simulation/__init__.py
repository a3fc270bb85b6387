"""A whole job in one process."""

from distfuse.runtime.comm.simulation.job import simulate

__all__ = ["simulate"]

"""A whole job in one process."""

from distfuse.runtime.simulation.job import simulate

__all__ = ["simulate"]

"""nvFuser's programs also reach the public names through its extension module, `_C`."""

from distfuse import *  # noqa: F403

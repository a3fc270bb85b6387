"""The version classes, under the module name that nvFuser's programs import."""

from distfuse.nvfuser_version import NvfuserVersion, Version

__all__ = ["NvfuserVersion", "Version"]

"""Finds the line of the user's program that led to a call, for the `Origin` of its nodes."""

from __future__ import annotations

import contextlib
import os
from types import FrameType

import torch

_PACKAGES = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (*(path + os.sep for path in _PACKAGES), contextlib.__file__)


def user_location(frame: FrameType | None) -> str:
    """Returns file:line of the innermost frame that is not in distfuse or PyTorch.

    Generated code, whose globals have no `__name__`, is skipped too.
    """
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and "__name__" in frame.f_globals:
            return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return ""

"""Finds the line of the user's program that led to a call."""

from __future__ import annotations

import contextlib
import os
from types import FrameType

import torch

_PACKAGES = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (*(path + os.sep for path in _PACKAGES), contextlib.__file__)


def user_location(frame: FrameType | None) -> str:
    """As file:line, from this frame outwards. Generated code belongs to no module."""
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and "__name__" in frame.f_globals:
            return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return ""

"""Ends the job when this rank fails, since the other ranks would otherwise wait for it.

It wraps `sys.excepthook` and `sys.exit` in a process that a launcher started, and calls `end_job`
on an uncaught error or a non-zero status.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from distfuse.runtime.comm.bootstrap.launcher_detection import end_job, started_by_launcher

_GRACE_SECONDS = 2.0
_EXITING = "distfuse/exiting"


class _ExitHooks:
    """Sees uncaught errors and `sys.exit`, in this process but not in its forks."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.job: tuple[int, int, dist.Store] | None = None  # rank, size and store, once joined
        self.early_failure: tuple[str, int] | None = None

    def install(self) -> None:
        print_error = sys.excepthook

        def excepthook(
            kind: type[BaseException], error: BaseException, frames: TracebackType | None
        ) -> None:
            try:
                # PyTorch's hook, if it wraps this one, holds back stderr until this one returns.
                with contextlib.redirect_stderr(sys.__stderr__):
                    print_error(kind, error, frames)
            finally:
                self.fail(f"failed: {''.join(traceback.format_exception_only(error)).strip()}", 1)

        sys.excepthook = excepthook
        sys.exit = _exit

    def fail(self, what: str, status: int) -> None:
        if os.getpid() != self.pid:
            return
        if self.job is None:
            self.early_failure = f"distfuse: a rank that had not joined its job {what}", status
        else:
            end_job(f"distfuse: rank {self.job[0]} of {self.job[1]} {what}", status)

    def on_sys_exit(self, code: object) -> None:
        status = code % 256 if isinstance(code, int) else int(code is not None)
        if status and os.getpid() == self.pid and not self.all_ranks_exit():
            self.fail(f"called sys.exit({code!r}).", status)

    def all_ranks_exit(self) -> bool:
        """Whether all ranks are exiting, as after a usage error. Then they can do so normally."""
        if self.job is None:
            return False
        _, size, store = self.job
        deadline = time.monotonic() + _GRACE_SECONDS
        with contextlib.suppress(RuntimeError):  # rank 0 and its store may be gone
            store.add(_EXITING, 1)
            while time.monotonic() < deadline:
                if store.add(_EXITING, 0) == size:
                    return True
                time.sleep(0.01)
        return False

    def end_unjoined_job(self) -> None:
        """Ends the job if this rank failed before joining. Only mpirun would not do so itself."""
        under_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ
        if self.early_failure is not None and under_mpirun and os.getpid() == self.pid:
            end_job(*self.early_failure)


class _ExitProbe:
    """An attribute of a SystemExit that reports its status, which exit handlers cannot see."""

    def __init__(self, code: object) -> None:
        self.code = code

    def __del__(self) -> None:
        # Only an exception that nothing caught is dropped with no frame left on the stack.
        uncaught = sys._getframe().f_back is None and not sys.is_finalizing()
        main = threading.main_thread()
        if uncaught and threading.current_thread() is main and main.is_alive():
            _hooks.on_sys_exit(self.code)


def _exit(status: object = None, /) -> NoReturn:
    """Replaces `sys.exit`, and attaches an `_ExitProbe` to its exception."""
    raise _with_probe(SystemExit() if status is None else SystemExit(status))


def _with_probe(error: SystemExit) -> SystemExit:
    vars(error)["_probe"] = _ExitProbe(error.code)
    return error


def end_job_on_failure(rank: int, size: int, store: dist.Store) -> None:
    """From now on, an uncaught error or a non-zero `sys.exit` in this process ends the job."""
    _hooks.pid, _hooks.job = os.getpid(), (rank, size, store)
    _hooks.install()  # again, since the program may have replaced the hooks


def report_failure(what: str, status: int) -> None:
    """End the job now, or when this process exits if it has not joined."""
    _hooks.fail(what, status)


_hooks = _ExitHooks()
# Joining is too late: a rank may fail before it, and `sys.exit(main())` looks up `exit` first.
if started_by_launcher(os.environ):
    _hooks.install()
    atexit.register(_hooks.end_unjoined_job)

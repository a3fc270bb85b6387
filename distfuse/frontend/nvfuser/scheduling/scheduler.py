"""`UserScheduler`, which receives the `fd.sched` calls of a `schedule` hook.

It forwards each call to `manual.py` or `automatic.py`, and notes for `planning.py` whether the hook
has transformed any tensor by hand.
"""

from __future__ import annotations

from typing import Any, ClassVar

from distfuse.frontend.handles import HandleOwner
from distfuse.frontend.nvfuser.scheduling.automatic import AutomaticScheduling
from distfuse.frontend.nvfuser.scheduling.manual import ManualScheduling
from distfuse.frontend.nvfuser.scheduling.scheduled_call import ScheduledCall


class UserScheduler:
    HOOK: ClassVar[str] = "schedule"
    METHODS: ClassVar[tuple[str, ...]] = (*ManualScheduling.METHODS, *AutomaticScheduling.METHODS)

    def __init__(self, fd: HandleOwner, call: ScheduledCall) -> None:
        self.call, self.is_manual = call, False
        self.manual, self.automatic = ManualScheduling(fd, call), AutomaticScheduling(call)

    def __getattr__(self, name: str) -> Any:
        if name in AutomaticScheduling.METHODS:
            return getattr(self.automatic, name)
        method = getattr(self.manual, name)
        self.is_manual |= name not in ManualScheduling.QUERIES
        return method

"""What `fd.sched` is inside `schedule`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from distfuse.frontend.nvfuser.scheduling.automatic import Automatic
from distfuse.frontend.nvfuser.scheduling.manual import Manual
from distfuse.frontend.nvfuser.scheduling.subject import Subject

if TYPE_CHECKING:
    from distfuse.frontend.fusion_definition import FusionDefinition


class Scheduler:
    HOOK = "schedule"
    METHODS = (*Manual.METHODS, *Automatic.METHODS)

    def __init__(self, fd: FusionDefinition, subject: Subject) -> None:
        self.subject, self.is_manual = subject, False
        self.manual, self.automatic = Manual(fd, subject), Automatic(subject)

    def __getattr__(self, name: str) -> Any:
        if name in Automatic.METHODS:
            return getattr(self.automatic, name)
        method = getattr(self.manual, name)
        self.is_manual |= name not in Manual.QUERIES
        return method

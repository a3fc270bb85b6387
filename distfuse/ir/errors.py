"""The errors that users see, from any layer. All are `RuntimeError`s, as nvFuser's are."""


class DistfuseError(RuntimeError):
    """Base of every error that distfuse raises about a program, its arguments or its job."""


class DefinitionError(DistfuseError):
    """An operation cannot apply to its operands."""


class ArgumentError(DistfuseError):
    """An argument does not fit the definition that it was passed to."""


class ShardingError(DistfuseError):
    """A mesh or a sharding is malformed, or does not fit where it is used."""


class ScheduleError(DistfuseError):
    """A schedule cannot become a correct kernel."""


class CompileError(DistfuseError):
    """A compiler is missing, or refused a generated kernel."""


class KernelError(DistfuseError):
    """A kernel could not be loaded or launched, or the emulator caught it misbehaving."""


class CommunicatorError(DistfuseError):
    """The ranks of a job cannot be connected."""


class CapturedRandomError(DistfuseError):
    """A random op was called while a CUDA graph was being captured."""

    def __str__(self) -> str:
        return (
            "This random op cannot be captured in a CUDA graph, since every replay would repeat "
            "its numbers: it has a schedule of the user's, or is a fallback op on a mesh. Run "
            "this call outside the graph."
        )

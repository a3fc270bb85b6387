"""nvFuser's `idm` module, which exposes an analysis inside its compiler that ours does not have.

It is here because programs import it beside the modules that they use.
"""

from distfuse.ir.errors import DistfuseError


class IdModel:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise DistfuseError("IdModel is a part of nvFuser's compiler. distfuse has none.")

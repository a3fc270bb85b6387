"""Prints records as this frontend's calls: a definition's `repr`, and repro scripts."""

from __future__ import annotations

from collections.abc import Sequence, Set

from distfuse.frontend.record import script
from distfuse.frontend.trace.records import Record, Ref

FUNCTION = "nvfuser_fusion"
_MAX_LOGGED_RECORDS = 2000


def public_name(name: str) -> str:
    """What follows "fd." in the call that has this name in the registry."""
    return name.replace("direct.", "ops.")


def function(records: Sequence[Record], unsigned: Set[Ref]) -> str:
    lines = [_statement(record, unsigned) for record in records] or ["pass"]
    body = "".join(f"    {line}\n" for line in lines)
    return f"def {FUNCTION}(fd : FusionDefinition) -> None :\n{body}"


def repro_script(records: Sequence[Record], unsigned: Set[Ref], call: str | None) -> str:
    """A script that records the definition, and then runs `call`, from `repro.describe`."""
    return (
        "import torch\nfrom distfuse.direct import DataType, FusionDefinition\n\n"
        f"{function(records, unsigned)}\nwith FusionDefinition() as fd:\n    {FUNCTION}(fd)\n"
        + (f"\n{call}\n" if call else "")
    )


def failure(
    doing: str, records: Sequence[Record], unsigned: Set[Ref], call: str | None = None
) -> str:
    heading = f"An error arose while {doing} a fusion."
    if len(records) > _MAX_LOGGED_RECORDS:
        return f"{heading} It is too long to log; fd.repro_script_for(inputs) gives a script."
    return f"{heading} Its definition, without scheduling:\n{repro_script(records, unsigned, call)}"


def _statement(record: Record, unsigned: Set[Ref]) -> str:
    text = public_name(script.statement(record))
    if record.name == "define_tensor" and record.results[0].ref in unsigned:
        return text.replace("DataType.Int", "DataType.UInt64")
    if "scale1" in record.arguments:  # A scaled matmul also returns its result's two scales.
        return text.replace(" = ", ", _, _ = ", 1)
    return text

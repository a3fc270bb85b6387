"""A case: a model, a training script and shardings, as plain data whose `repr` rebuilds it.

`generator` makes a case from a seed. `script` runs it, on a model from `composed` (of `blocks`) or
from `families`, with `edits` between the steps. `checking` compares such runs through `comparing`,
and `shrinking` reduces a case that fails.
"""

from dataclasses import fields

from tests.fuzz.cases import CompactRepr, data


@data
class Edit(CompactRepr):
    """A function of `edits`, and the name of the parameter that it is aimed at."""

    name: str
    parameter: str


@data
class Step(CompactRepr):
    rows: int
    length: int
    mode: str = "train"  # the method of `Script` that calls the model
    changes: bool = False  # whether the model's configs, hooks or structure change beforehand
    edits: tuple[Edit, ...] = ()  # made between the backward pass and the optimiser's step
    inspects: bool = True  # whether the model's state is read afterwards, which gathers it


@data
class Case(CompactRepr):
    """A sharding is the arguments of `mesh.sharding`, on mesh axes named "a" and "b"."""

    seed: int
    model: str  # a class of `composed`, or a model type of `families`
    options: dict
    blocks: tuple[str, ...]
    optimizer: str
    steps: tuple[Step, ...]
    mesh: list
    parameters: dict
    inputs: dict
    activations: dict
    fully_shard: str | None = None
    distributes_inputs: bool = False  # whether they arrive as shards, rather than whole
    on_meta: bool = False

    def habits(self):
        """Names what the case consists of, apart from its sizes and shardings."""
        flags = [x for x in ("fully_shard", "distributes_inputs", "on_meta") if getattr(self, x)]
        modes = [step.mode for step in self.steps if step.mode != "train"]
        edits = [edit.name for step in self.steps for edit in step.edits]
        blocks = [name for name in self.blocks if name != "Identity"]
        return [*dict.fromkeys([self.model, *blocks, *modes, *edits, *flags])]

    def __str__(self):
        shown = {f.name: repr(x) for f in fields(self) if (x := getattr(self, f.name)) != f.default}
        shown["steps"] = "(\n" + "".join(f"        {step!r},\n" for step in self.steps) + "    )"
        return "Case(\n" + "".join(f"    {name}={x},\n" for name, x in shown.items()) + ")"

"""PyTorch's OpInfo samples through our backend, beside eager PyTorch.

Importing `op_db` takes seconds and freezes `torch.backends`' flags, so tests call this module in a
process of its own. `python -m tests.fuzz.opinfo cpu all add nn.functional.gelu` runs some by hand.
"""

import contextlib
import functools
import itertools
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from inspect import isfunction
from typing import Any

import torch

import distfuse.pytorch.lower.aten  # noqa: F401  (it fills the table of rules)
from distfuse import _torch
from distfuse._torch import TorchDispatchMode, pytree
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS
from distfuse.pytorch.lower.lowering import RULES
from tests.support import TOLERANCES, widened

DTYPES = torch.float32, torch.int32, torch.bfloat16
BATCH = 12  # samples in one compiled function
SURVEYED = 6  # samples of each operator and type that show what it reaches
LARGEST = 1 << 14  # elements in an operand of a reference input; beyond, they only take longer
# The backend leaves these to PyTorch if their sizes depend on data, or their tensors have gaps.
MAY_RUN_EAGERLY = {"index_put", "tensor_split", "__getitem__", "repeat_interleave"}
MAY_RUN_EAGERLY |= {"as_strided", "empty_strided", "new_empty_strided"}


@functools.cache
def operators():
    from torch.testing._internal import common_methods_invocations as database

    # Dynamo cannot trace the seeding, and random values are not compared.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "distfuse leaves a graph")
    # A jiterator compiles CUDA of its own, past the dispatcher.
    return {op.full_name: op for op in database.op_db if "jiterator" not in op.name}


def entry_for(overload):
    """Returns the key under which our rules or decompositions have the operator, or None."""
    if overload in DECOMPOSITIONS or overload in RULES:
        return overload
    return overload.overloadpacket if overload.overloadpacket in RULES else None


class Calls(TorchDispatchMode):
    """Notes the operators that reach the dispatcher."""

    def __init__(self, decompositions=()):
        super().__init__()
        self.decompositions, self.seen = decompositions, set()

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.seen.add(overload)
        if overload in self.decompositions:
            with self:
                result = self.decompositions[overload](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return overload(*args, **(kwargs or {}))


@functools.cache
def functional(overload):
    """Returns the functional operator that tracing substitutes for a mutating one."""
    if (
        overload.namespace != "aten"
        or not overload._schema.is_mutable
        or overload in DECOMPOSITIONS
    ):
        return overload
    name, _, variant = overload.__name__.partition(".")
    name = name.removesuffix("_") if name.endswith("_") else f"{name}_functional"
    return getattr(getattr(torch.ops.aten, name, None), variant, overload)


@dataclass
class Case:
    op: Any
    dtype: torch.dtype
    label: str
    arguments: tuple  # positional and named

    def __str__(self):
        shown = pytree.tree_map_only(
            torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", self.arguments
        )
        return f"{self.op.full_name}, {self.dtype}, {self.label} {shown}"

    @functools.cached_property
    def calls(self):
        """The operators that the forward pass calls, or none if eager PyTorch refuses it."""
        args, kwargs = pytree.tree_map_only(torch.Tensor, copied, self.arguments)
        try:
            with _torch.enable_python_dispatcher(), Calls() as calls:  # as when tracing
                self.op.op(*args, **kwargs)
        except (RuntimeError, TypeError):
            return set()
        return set(map(functional, calls.seen))

    @property
    def tensors(self):
        return [x for x in pytree.tree_leaves(self.arguments) if isinstance(x, torch.Tensor)]

    @property
    def is_strided(self):
        return all(x.layout is torch.strided for x in self.tensors)

    @property
    def is_finite(self):
        return not self.is_strided or all(x.isfinite().all() for x in self.tensors)

    @property
    def is_fused(self):
        return self.is_strided and self.calls and all(map(entry_for, self.calls))

    @property
    def has_values(self):
        """False for random numbers, uninitialised memory and a GPU's remainder by zero."""
        if self.op.name == "__rmod__" and not self.dtype.is_floating_point:
            return bool(self.tensors[0].all())
        draws = any(torch.Tag.nondeterministic_seeded in x.tags for x in self.calls)
        return not (draws or "empty" in self.op.name)


def _has_gradient(op, dtype, device):
    has_backward = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    return has_backward and dtype.is_floating_point


def samples_of(op, dtype, device):
    if op.supports_dtype(dtype, device):
        torch.manual_seed(0)
        for k, x in enumerate(op.sample_inputs(device, dtype, _has_gradient(op, dtype, device))):
            yield Case(op, dtype, f"sample {k}", ((x.input, *x.args), x.kwargs))


def references_of(op, dtype, device):
    """Some OpInfos have further inputs: extreme values, odd strides and mixed types."""
    if op.supports_dtype(dtype, device) and op.reference_inputs_func:
        torch.manual_seed(0)
        for k, x in enumerate(op.reference_inputs(device, dtype)):
            case = Case(op, dtype, f"reference input {k}", ((x.input, *x.args), x.kwargs))
            if getattr(x.input, "dtype", None) is dtype and _has_gradient(op, dtype, device):
                x.input.requires_grad_()  # some fail to make their integers if asked to do this
            if all(y.numel() <= LARGEST for y in case.tensors):
                yield case


def copied(x, widen=False):
    """Copies a tensor with its strides and all of its storage, which `as_strided` reads."""
    storage = x.new_empty(0).set_(x.untyped_storage())
    storage = storage.double() if widen and x.is_floating_point() else storage.clone()
    copy = storage.as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.detach().requires_grad_(x.requires_grad)


def results(cases, wrap=lambda function: function, widen=False):
    """Returns each case's outputs, its operands afterwards and their gradients, by name."""
    ops = [case.op.op for case in cases]
    arguments = [
        pytree.tree_map_only(torch.Tensor, lambda x: copied(x, widen), x.arguments) for x in cases
    ]

    def function(arguments):
        return [op(*args, **kwargs) for op, (args, kwargs) in zip(ops, arguments)]

    outputs = wrap(function)(arguments)
    differentiable = [y for y in pytree.tree_leaves(outputs) if getattr(y, "requires_grad", False)]
    weights = [
        (torch.arange(y.numel()).view(y.shape) % 7 / 4 - 0.625).to(y) for y in differentiable
    ]
    torch.autograd.backward(differentiable, weights)
    return [*map(_named, outputs, arguments)]


def _named(outputs, arguments):
    named = {f"output {k}": y for k, y in enumerate(pytree.tree_leaves(outputs))}
    for k, x in enumerate(pytree.tree_leaves(arguments)):
        if isinstance(x, torch.Tensor):
            named[f"operand {k}"] = x
            if x.requires_grad:
                named[f"gradient {k}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return named


def compare(case, ours):
    (eager,) = results([case])
    try:
        (exact,) = results([case], widen=True)
    except RuntimeError:  # the sample names a type that float64 does not go with
        exact = _with_wide_types(case) or eager
    assert ours.keys() == eager.keys(), f"it gives {[*ours]}, not {[*eager]}"
    for name, x in ours.items():
        y = eager[name]
        if not isinstance(y, torch.Tensor):
            assert x == y, f"{name} is {x}, not {y}"
            continue
        kinds = [(z.dtype, z.shape, z.device, z.requires_grad) for z in (x, y)]
        assert kinds[0] == kinds[1], f"{name} is {kinds[0]}, not {kinds[1]}"
        if case.has_values and (case.is_finite or _is_defined_at_extremes(case, name, x)):
            _compare_values(name, x.detach(), y.detach(), exact[name].detach())


def _with_wide_types(case):
    def wide(dtype):
        return torch.float64 if dtype.is_floating_point else dtype

    arguments = pytree.tree_map_only(torch.dtype, wide, case.arguments)
    with contextlib.suppress(RuntimeError):
        return results([replace(case, arguments=arguments)], widen=True)[0]
    return None


def _is_defined_at_extremes(case, name, x):
    if name.startswith("gradient"):  # at NaN, eager's vectorised CPU kernels take the other branch
        return case.op.name.split(".")[-1] not in ("elu", "celu", "selu", "hardtanh", "relu6")
    # C++ leaves the cast of an infinity or NaN to an integer undefined.
    return x.is_floating_point() or case.op.name not in ("byte", "char", "short", "int", "long")


def _compare_values(name, ours, eager, exact):
    """Each element is near float64's, or near eager's where rounding decides, as at a step."""
    tolerance = TOLERANCES.get(ours.dtype.to_real(), 0)
    ours, eager, exact = (widened(x) for x in (ours, eager, exact))
    exact = exact.to(ours.dtype) if exact.shape == ours.shape else eager
    wrong = ours != eager
    if tolerance and ours.numel():
        typical = _finite(exact).mean().item()
        if name.startswith("gradient"):  # its terms are of the tangents' size, and may cancel
            typical = max(typical, 0.5)
        # An ill-conditioned sample shows in eager's own error.
        slack = tolerance * typical + 2 * _finite(eager - exact).max().item()
        near = functools.partial(torch.isclose, ours, rtol=tolerance, atol=slack, equal_nan=True)
        wrong = ~(near(exact) | near(eager))
    assert not wrong.any(), (
        f"{name} differs in {int(wrong.sum())} of {wrong.numel()} elements: "
        f"{ours[wrong][:3].tolist()}, where eager has {eager[wrong][:3].tolist()} "
        f"and float64 {exact[wrong][:3].tolist()}"
    )


def _finite(x):
    return x.abs().nan_to_num(0, 0, 0)


def compiled(function, **options):
    """With `fullgraph`, a graph break or a recompile limit is an error."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, **options)


def faults(cases, tally):
    plans = []
    ours = functools.partial(compiled, backend="distfuse", options={"explain": plans.append})
    try:
        outcomes = results(cases, ours)
        assert plans, "it did not reach our backend"
    except Exception as error:
        if len(cases) > 1:
            half = len(cases) // 2
            return faults(cases[:half], tally) + faults(cases[half:], tally)
        return _blame(cases[0], error, tally)
    found = []
    for case, outcome in zip(cases, outcomes):
        try:
            compare(case, outcome)
            tally[str(case.dtype)] += 1
        except (AssertionError, RuntimeError) as error:  # eager's backward pass may refuse it
            found += _blame(case, error, tally)
    return found


def _blame(case, error, tally):
    """Reports a fault as ours, unless the `aot_eager` backend has it too."""
    if case.op.name in MAY_RUN_EAGERLY and "distfuse leaves a graph" in str(error):
        tally[f"{case.op.full_name} is left to PyTorch"] += 1
        return []
    try:
        compare(case, *results([case], functools.partial(compiled, backend="aot_eager")))
    except Exception as theirs:
        tally[f"{case.op.full_name} fails with aot_eager too ({type(theirs).__name__})"] += 1
        return []
    return [f"{case}: {type(error).__name__}: {str(error)[:400]}"]


def reached(case):
    """Returns the rules and decompositions that the forward and backward passes use."""
    with (
        _torch.enable_python_dispatcher(),
        Calls(DECOMPOSITIONS) as calls,
        contextlib.suppress(Exception),
    ):
        results([case])
    return {entry_for(functional(x)) for x in calls.seen}


@functools.cache
def survey():
    """Maps each OpInfo that we fuse to the rules and decompositions that it reaches."""
    found = {}
    for name, op in operators().items():
        dtype = next((x for x in DTYPES if op.supports_dtype(x, "cpu")), DTYPES[0])
        cases = itertools.islice(samples_of(op, dtype, "cpu"), SURVEYED)
        for case in {frozenset(x.calls): x for x in cases if x.is_fused}.values():
            found[name] = found.get(name, set()) | reached(case)
    return found


def unreached():
    """The operators in our tables of which no OpInfo reaches any overload."""

    def names(entries):
        return {str(getattr(x, "overloadpacket", x)) for x in entries if not isfunction(x)}

    return names([*RULES, *DECOMPOSITIONS]) - names(set().union(*survey().values()))


def check(names, device, count, sources=(samples_of, references_of)):
    """Returns the faults and a tally. It takes `count` cases, or all, per op, type and source."""
    cases, tally = [], Counter()
    for name, dtype, source in itertools.product(names, DTYPES, sources):
        pool = [*source(operators()[name], dtype, device)]
        random.Random(f"{name} {dtype}").shuffle(pool)
        pool.sort(key=lambda case: case.is_finite)  # the few with infinities or NaN come first
        cases += itertools.islice((x for x in pool if x.is_fused), count)
    batches = (cases[k : k + BATCH] for k in range(0, len(cases), BATCH))
    return [fault for batch in batches for fault in faults(batch, tally)], tally


def check_slice(device):
    names = random.Random(0).sample(sorted(survey()), 10)
    return check(names, device, 1, [samples_of])


def check_part(device, count, part, parts):
    return check([*operators()][part::parts], device, count)


if __name__ == "__main__":
    device, count, *names = sys.argv[1:]
    found, tally = check(names, device, None if count == "all" else int(count))
    print(*found, dict(tally), sep="\n")

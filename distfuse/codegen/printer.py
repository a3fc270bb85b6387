"""Prints kernel IR as CUDA C++: the last step of code generation.

A `KernelIR` goes in, and a `KernelSource` comes out for a backend to compile. The text calls the
device functions of `include/`, and compiles both with NVRTC and for the emulator.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.schedule import BLOCK, Axis, Binding, Memory
from distfuse.codegen.source import KernelSource
from distfuse.ir.dtypes import Category, DType, Number
from distfuse.ir.expr import Atom, Expr, Int, Symbol, bounds, render, terms
from distfuse.ir.guards import Size, specialise

_STRUCT_CODES = {DType.b8: "?", DType.i32: "i", DType.i64: "q", DType.f32: "f", DType.f64: "d"}


def print_kernel(kernel: k.KernelIR) -> tuple[KernelSource, list[Size]]:
    """Returns the source, and the symbolic sizes that are the kernel's last parameters."""
    printer = _Printer()
    body = [f"using index_t = {kernel.index_type};"]
    cluster = specialise(kernel.extent(Binding.CLUSTER))
    for binding, axis in kernel.parallel.items():
        if axis.extent != 1:
            body.append(f"const index_t {axis} = {_register(binding, cluster)};")
        if axis.extent != 1 and binding in BLOCK:
            body.append(f"assume({axis} >= 0 && {axis} < {axis.extent});")
    for array, offset in kernel.shared.items():
        body.append(
            f"{array.dtype}* {array.name} = shared_array<{array.dtype}>({offset}, {array.size});"
        )
    body += ["pdl_trigger();"] * kernel.starts_next
    body += printer.lines(kernel.before_wait)
    body += ["pdl_wait();"] * kernel.uses_pdl
    body += printer.lines(kernel.body)

    parameters: list[tuple[str, str]] = []
    for p in (*kernel.inputs, *kernel.outputs, *(array for array, _ in kernel.scratch)):
        if isinstance(p, k.Array):
            # The compiler may move a load through a `__restrict__` pointer above `pdl_wait`.
            restricted = not (p.aliased or kernel.uses_pdl or kernel.keeps_loads_early)
            pointer = "const " * (p in kernel.inputs) + f"{p.dtype}*" + " __restrict__" * restricted
            parameters.append((f"{pointer} {p.name}", "P"))
        elif p.dtype is DType.c128:
            parameters.append((f"f64 {p.name}_real, f64 {p.name}_imag", "dd"))
            body.insert(0, f"const c128 {p.name}({p.name}_real, {p.name}_imag);")
        else:
            parameters.append((f"{p.dtype} {p.name}", _STRUCT_CODES[p.dtype]))
    parameters += [(f"DF_TENSOR_MAP {x.name}", "T") for x in kernel.tensor_maps]
    parameters += [(f"DF_PEERS {x.name}", "G") for x in kernel.peer_groups]
    parameters += [
        (f"{kernel.index_type} {n}", _STRUCT_CODES[kernel.index_type])
        for n in printer.sizes.values()
    ]
    parameters += [(f"u32* {k.TILE_COUNTER}", "")] * kernel.claims_tiles
    x, y, z = (specialise(kernel.extent(binding)) for binding in BLOCK)
    limits = [x * y * z, *[kernel.resident] * (kernel.resident > 1 or kernel.trades_registers)]
    attributes = f"__launch_bounds__({', '.join(map(str, limits))})"
    attributes += f" __cluster_dims__({cluster}, 1, 1)" * (cluster > 1)
    lines = [
        *(f"#include <{header}>" for header in ("kernels.cuh", *kernel.headers)),
        "",
        "namespace df {",
        "",
        f'extern "C" __global__ void {attributes} {kernel.name}(',
        ",\n".join(f"    {text}" for text, _ in parameters) + ") {",
        *(f"  {line}" for line in body),
        "}",
        "",
        "}  // namespace df\n",
    ]
    signature = "".join(code for _, code in parameters)
    launch = (x, y, z), kernel.shared_bytes, cluster, kernel.uses_pdl
    tma_tiles = tuple(x.tile for x in kernel.tensor_maps)
    needs = kernel.needs_wgmma, kernel.claims_tiles
    source = KernelSource(kernel.name, "\n".join(lines), signature, *launch, tma_tiles, *needs)
    return source, list(printer.sizes)


def _register(binding: Binding, cluster: int) -> str:
    if binding is Binding.CLUSTER:
        return f"blockIdx.x % {cluster}"
    if binding is Binding.GRID_X and cluster > 1:
        return f"blockIdx.x / {cluster}"
    return f"{'threadIdx' if binding in BLOCK else 'blockIdx'}.{binding.value[1]}"


class _Printer:
    def __init__(self) -> None:
        # Sizes are numbered as they appear, so that equal kernels of different plans print alike.
        self.sizes: dict[Size, str] = {}
        self._indices: dict[Symbol, str] = {}
        self._index_numbers = itertools.count()
        self._rendered: dict[Int, str] = {}
        self._hoisted: dict[Atom, str] = {}
        self._unrolled: list[Axis] = []  # the variables of the enclosing unrolled loops

    def lines(self, body: Sequence[k.Statement]) -> Iterator[str]:
        for statement in body:
            match statement:
                case k.For(axis, unrolled, inner):
                    yield "#pragma unroll" if unrolled else "#pragma unroll 1"
                    limit = self.index(axis.extent)
                    outside, self._unrolled = self._unrolled, self._unrolled + [axis] * unrolled
                    yield from self._block(
                        f"for (index_t {axis} = 0; {axis} < {limit}; ++{axis})", inner
                    )
                    self._unrolled = outside
                case k.If(mask, inner, otherwise):
                    yield from self._block(f"if ({self.mask(mask)})", inner, bool(otherwise))
                    yield from self._block("else", otherwise) if otherwise else ()
                case k.Hoist(indices):
                    for index in indices:
                        yield from self._hoist(index)
                case _:
                    yield self._simple(statement) + ";"

    def _block(self, head: str, body: Sequence[k.Statement], braced: bool = False) -> list[str]:
        outside, lines = self._hoisted, list(self.lines(body))
        if self._hoisted is not outside:
            self._hoisted, self._rendered = outside, {}
        return (
            [f"{head} {lines[0]}"]
            if len(lines) == 1 and not braced
            else [f"{head} {{", *(f"  {x}" for x in lines), "}"]
        )

    def _hoist(self, index: Int) -> Iterator[str]:
        for atom in (x for monomial in terms(index) for x in monomial):
            if isinstance(atom, Symbol) or atom in self._hoisted:
                continue
            yield from self._hoist(atom.left)
            yield from self._hoist(atom.right)
            if atom.kind in ("//", "%") and not isinstance(atom.right, int):
                name = f"at{next(self._index_numbers)}"
                yield f"const index_t {name} = {self._atom(atom)};"
                self._hoisted, self._rendered = self._hoisted | {atom: name}, {}

    def _simple(self, statement: k.Statement) -> str:
        match statement:
            case k.Declare(array, zeroed):
                kind = "RealignedPack" if array.realigned else "Pack"
                element = f"{kind}<{array.dtype}, {array.pack}>" if array.pack else array.dtype
                return f"{element} {array.name}[{array.size}]" + " = {}" * zeroed
            case k.PeerArray(array, group, epoch, offset, member, is_pulled):
                box, owner = ("inbox", ()) if member is None else ("outbox", (member,))
                box = "own_outbox" if is_pulled else box
                place = self._arguments(group, epoch, *owner, offset, array.size)
                return f"{array.dtype}* {array.name} = peer_{box}<{array.dtype}>({place})"
            case k.Let(variable, value):
                return f"const {variable.dtype} {variable.name} = {self.scalar(value)}"
            case k.LetIndex(symbol, value):
                self._indices[symbol] = f"at{next(self._index_numbers)}"
                self._rendered.clear()  # the symbol may have had another name
                return f"const index_t {self._indices[symbol]} = {self.scalar(value)}"
            case k.Write(array, index, value) if array.memory is Memory.REGISTERS:
                return f"{array.name}[{self.index(index)}] = {self.scalar(value)}"
            case k.Write(array, index, value, adds):
                function = "atomic_add" if adds else "store"
                return f"{function}({array.name}, {self.index(index)}, {self.scalar(value)})"
            case k.LoadPack():
                return self._load_pack(statement)
            case k.StorePack(span, elements):
                lanes = span.wanted and k.lane_limits(span.wanted, span.lanes, self._unrolled)
                place = self._arguments(span.array, span.index, *(lanes or ()))
                return f"store_pack<{span.access_bytes}>({elements.name}, {place})"
            case k.CopyAsync(target, span, mask):
                place = self._arguments(target.array, target.index)
                origin = self._source(span, not span.inside)
                return (
                    f"cp_async_pack<{span.lanes}>({self.mask(mask) or 'true'}, {place}, {origin})"
                )
            case k.Primitive(name, args):
                return f"{name}({self._arguments(*args)})"
            case k.Break():
                return "break"
            case k.Barrier():
                return "block_barrier()"
        raise AssertionError(statement)

    def _load_pack(self, load: k.LoadPack) -> str:
        span, wanted = load.source, self.mask(load.mask)
        function = (
            f"load_realigned<{span.array.alignment}>"
            if load.realigns
            else f"load_pack<{span.access_bytes}>"
        )
        checked = load.realigns or (not span.inside and span.array.memory is Memory.GLOBAL)
        arguments = f"{load.packs.name}[{self.index(load.index)}], {self._source(span, checked)}"
        if checked:
            return f"{function}({wanted or 'true'}, {arguments})"
        return f"if ({wanted}) " * bool(wanted) + f"{function}({arguments})"

    def _source(self, span: k.VectorAccess, checked: bool) -> str:
        """Prints a load's operands. A `checked` load also gets the array's size.

        Masked lanes may be read all the same, as long as they are inside the array.
        """
        return self._arguments(span.array, span.index, *[span.array.size] * checked)

    def _arguments(self, *args: k.Array | k.TensorMap | k.PeerGroup | k.ScalarExpr | Int) -> str:
        return ", ".join(
            x.name
            if isinstance(x, k.Array | k.TensorMap | k.PeerGroup)
            else self.index(x)
            if isinstance(x, int | Expr)
            else self.scalar(x)
            for x in args
        )

    def scalar(self, scalar: k.ScalarExpr) -> str:
        match scalar:
            case k.Variable(name):
                return name
            case k.Literal(value, dtype):
                return _literal(value, dtype)
            case k.Position(expr, dtype):
                return f"{dtype}({self.index(expr)})" if dtype else self.index(expr)
            case k.Read(array, index, lane) if array.memory is Memory.REGISTERS:
                return f"{array.name}[{self.index(index)}]" + (
                    "" if lane is None else f"[{self.index(lane)}]"
                )
            case k.Read(array, index):
                return f"load({array.name}, {self.index(index)})"
            case k.CudaExpr(template, args):
                return template.format(*map(self.scalar, args))
            case k.Select(mask, then, otherwise):
                return f"{self.mask(mask)} ? {self.scalar(then)} : {self.scalar(otherwise)}"
        raise AssertionError(scalar)

    def mask(self, mask: Mask) -> str:
        return " && ".join(map(self._with_shortcut, mask))

    def _with_shortcut(self, condition: Int) -> str:
        sure, text = k.surely(condition, self._unrolled), self._condition(condition)
        return text if sure is None else f"({self._condition(sure)} || {text})"

    def _condition(self, x: Int) -> str:
        """Prints `x >= 0`, with each term on the side where it is positive."""
        negative = {monomial: -c for monomial, c in terms(x).items() if c < 0 and monomial}
        if not negative:
            constant = terms(x).get((), 0)
            return f"{self.index(x - constant)} >= {-constant}"
        left = Expr(negative)
        if x + left == 0 and bounds(left)[0] == 0:
            return f"{self.index(left)} == 0"
        return f"{self.index(left)} < {self.index(x + left + 1)}"

    def index(self, x: Int) -> str:
        if x not in self._rendered:
            self._rendered[x] = render(x, self._atom)
        return self._rendered[x]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Size):
            return self.sizes.setdefault(atom, f"n{len(self.sizes)}")
        if isinstance(atom, Symbol):
            return self._indices.get(atom, atom.text)
        if atom in self._hoisted:
            return self._hoisted[atom]
        natural = bounds(atom.left)[0] >= 0  # unsigned division is much the cheaper
        names = {"//": "quot" if natural else "floor_quot", "%": "rem" if natural else "floor_rem"}
        name = names.get(atom.kind) or {"min": "minimum", "max": "maximum"}[atom.kind]
        return f"{name}<index_t>({self.index(atom.left)}, {self.index(atom.right)})"


def _literal(value: Number, dtype: DType) -> str:
    if dtype.arithmetic is not dtype:
        return f"cast<{dtype}>({_literal(value, dtype.arithmetic)})"
    if dtype.category is Category.BOOL:
        return "true" if value else "false"
    if dtype.category is Category.INTEGER:
        return "i64(1ull << 63)" if value == -(2**63) else f"{dtype}({value})"
    if dtype.category is Category.COMPLEX:
        part = dtype.real
        return f"{dtype}({_literal(value.real, part)}, {_literal(value.imag, part)})"
    number = float(value.real)
    if math.isfinite(number):
        text = repr(number) if dtype is DType.f64 else f"{float(f'{number:.9g}')!r}f"
    else:
        text = (
            f"{'-' * (number < 0)}{'not_a_number' if math.isnan(number) else 'infinity'}<{dtype}>()"
        )
    return f"({text})" if text.startswith("-") else text

"""The scheduler for pointwise segments whose tensors are contiguous along different axes.

A block reads a tile along one axis, stages it in padded shared memory, and writes it along the
other, so that both sides coalesce. `schedule` returns None where that does not apply or pay, and
the `pointwise` scheduler takes over.
"""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from distfuse.codegen.domain import Domain, transposing_domain
from distfuse.codegen.elements import Element
from distfuse.codegen.schedule import Axis, Binding, Memory, Nest, Schedule, Stage, Target
from distfuse.codegen.schedulers.accesses import Access, loads, misalignment, stores, vector_width
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import product, symbols
from distfuse.ir.graph import Value
from distfuse.ir.guards import current, roughly_at_most
from distfuse.ir.ops.copies import PartialUpdate
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.shapes import pick

_TILE, _SMALL_TILE = 64, 32
_ACCESSES = 4  # per thread and tensor, as it reads
_MIN_EXTENT = 16
_MIN_ELEMENTS = 1 << 14
_LONG_ROW_BYTES = 512
_MAX_THREADS = 256
_BANK_BYTES = 4
_MAX_TILE_BYTES = 16  # per element, over all tiles


def schedule(segment: Segment, gpu: GpuSpec) -> Schedule | None:
    """Writes along an output that lies across the inputs, or else along the first."""
    kinds = {(x.shape, storage.layout): x for x, storage in reversed(segment.outputs.items())}
    leaders = [x for x in segment.outputs if x in kinds.values()]
    found = [*filter(None, (_crossing(segment, x) for x in leaders))]
    across_inputs = (x for x in found if any(y.value in segment.inputs for y in x.crosswise))
    if not (chosen := next(across_inputs, found[0] if found else None)):
        return None
    elements = product(root.extent for root in chosen.domain.roots)
    is_small = roughly_at_most(elements, gpu.multiprocessors * _TILE * _TILE)
    return _build(segment, *chosen, _SMALL_TILE if is_small else _TILE)


class _Crossing(NamedTuple):
    domain: Domain  # written along its last root
    read: Axis
    crosswise: list[Access]  # the large tensors that are contiguous along `read`


def _crossing(segment: Segment, leader: Value) -> _Crossing | None:
    shape = [n for n in pick(leader.shape, segment.outputs[leader].layout.order()) if n != 1]
    if len(shape) < 2 or segment.overwritten or not roughly_at_most(_MIN_ELEMENTS, product(shape)):
        return None
    if not roughly_at_most(_MIN_EXTENT, shape[-1]) or not (
        domain := transposing_domain(segment, leader)
    ):
        return None
    *others, written = domain.roots
    large = _large(loads(segment, domain) + stores(segment, domain), domain)
    for read in others:
        crosswise = [x for x in large if x.is_contiguous(read) and x.moves_along(written)]
        if crosswise and roughly_at_most(_MIN_EXTENT, read.extent):
            return _Crossing(domain, read, crosswise)
    return None


def _large(accesses: list[Access], domain: Domain) -> list[Access]:
    return [x for x in accesses if x.count >= current(product(y.extent for y in domain.roots))]


def _build(
    segment: Segment, domain: Domain, read: Axis, crosswise: list[Access], tile: int
) -> Schedule | None:
    written, transposed = domain.roots[-1], {x.value for x in crosswise}
    straight = [x for x in stores(segment, domain) if x.value not in transposed]
    narrow = _narrowed(segment, domain, transposed)
    staged = narrow or _to_stage(segment, domain, transposed)
    if (item_bytes := sum(target.value.dtype.itemsize for target in staged)) > _MAX_TILE_BYTES:
        return None
    lanes_in, lanes_out = vector_width(crosswise, read), vector_width(straight, written)
    if is_misaligned := misalignment(straight, written, lanes_out) != 0:
        lanes_out = 1  # stores of single elements coalesce only across threads
    tiles, most_threads = {read: tile, written: tile}, _MAX_THREADS
    # Realigning the reads takes registers and time, and then neither remedy below pays.
    is_store_bound = is_misaligned and misalignment(crosswise, read, lanes_in) == 0
    if is_store_bound and tile == _TILE:
        # The sector at either end of a tile's row is written in two parts, so long rows pay.
        while 2 * tiles[written] * max(item_bytes, 2) <= _LONG_ROW_BYTES and roughly_at_most(
            2 * tiles[written], written.extent
        ):
            tiles[written] *= 2
        most_threads *= 2
    area = tiles[read] * tiles[written]
    threads = min(area // (lanes_in * (_ACCESSES if tile == _TILE else 1)), most_threads)
    threads = min(threads, area // lanes_out)
    reading = _nest(domain, read, written, read, lanes_in, threads, tiles)
    writing = _nest(domain, read, written, written, lanes_out, threads, tiles)
    targets = [computation.target for computation in domain.outputs]
    # A warp reads rows that lie `lanes_out` apart; the gaps put those in different banks. Where
    # each of its threads reads another row, only a gap of one bank does that.
    bank = max(_BANK_BYTES // min((t.value.dtype.itemsize for t in staged), default=1), 1)
    padding = (tiles[read] * lanes_out, bank if is_store_bound else lanes_in)
    stages = [
        Stage(tuple(t for t in targets if t.value in transposed), reading, Memory.GLOBAL),
        Stage(staged, reading, Memory.SHARED, padding=padding),
        Stage(tuple(t for t in targets if t.value not in transposed), writing, Memory.GLOBAL),
    ]
    if narrow:  # The outputs along the inputs copy the tile too, so that it is computed only once.
        stages[:2] = stages[1], stages[0]
    return Schedule("transpose", tuple(stage for stage in stages if stage.targets))


def _nest(
    domain: Domain,
    read: Axis,
    written: Axis,
    fast: Axis,
    lanes: int,
    threads: int,
    tiles: dict[Axis, int],
) -> Nest:
    """Returns a nest over tiles, with threads and vector lanes running along `fast`."""
    roots, across = domain.roots, tiles[fast] // lanes
    slow = tiles[written if fast is read else read]
    down = min(threads // across, slow)
    nest = Nest.over(*roots)
    for root in (written, read):
        inner = (across, lanes) if root is fast else (slow // down, down)
        nest = nest.tile(roots.index(root), *inner)
    read_at, written_at = roots.index(read), roots.index(written) + 2
    fast_at, slow_at = (read_at, written_at) if fast is read else (written_at, read_at)
    inside = (slow_at + 1, slow_at + 2, fast_at + 1, fast_at + 2)
    nest = nest.reorder(*(k for k in range(len(nest.loops)) if k not in inside), *inside)
    for _ in roots[1:]:
        nest = nest.merge(0)
    return nest.merge(2).bind(Binding.GRID_X, Binding.UNROLL, Binding.BLOCK_X, Binding.VECTOR)


def _narrowed(segment: Segment, domain: Domain, transposed: set[Value]) -> tuple[Target, ...]:
    """Returns what the outputs copy, if that takes less shared memory than the inputs would.

    So a cast to float8 is staged with its scales and a norm's weights already applied.
    """
    if any(isinstance(node.op, Gather | PartialUpdate) for node in segment.nodes):
        return ()  # They have indices among their operands.
    large = {x.value for x in _large(loads(segment, domain), domain)}
    sources = []
    for element in (x.element for x in domain.outputs if x.target.value not in transposed):
        while isinstance(element.value.node.op, Copy | Permute | Reshape) and (
            operands := domain.operands[element]
        ):
            element = operands[0]
        sources.append(element)
    sources = [*dict.fromkeys(sources)]
    places = Counter(x.value for x in domain.elements)
    targets = tuple(filter(None, (_as_target(x, domain) for x in sources if places[x.value] == 1)))
    is_narrower = sum(x.value.dtype.itemsize for x in sources) < sum(
        x.dtype.itemsize for x in large
    )
    suits = large <= transposed and is_narrower and len(targets) == len(sources)
    return targets if suits else ()


def _to_stage(segment: Segment, domain: Domain, transposed: set[Value]) -> tuple[Target, ...]:
    """Returns the values for shared memory: the last that depend only on transposed inputs."""
    computations = [
        computation for computation in domain.outputs if computation.target.value not in transposed
    ]
    elements = domain.taken_by(computations)
    places: dict[Value, set[Element]] = {}
    for element in elements:
        places.setdefault(element.value, set()).add(element)
    if any(isinstance(node.op, Gather) for node in segment.nodes if node.results[0] in places):
        return ()

    origins: dict[Element, set[bool]] = {}  # whether each input behind it is transposed
    for element in elements:
        is_tensor = bool(segment.inputs.get(element.value)) and any(i != 0 for i in element.at)
        origins[element] = (
            {element.value in transposed}
            if is_tensor
            else set().union(*map(origins.__getitem__, domain.operands[element]))
        )

    staged: dict[Value, Target] = {}
    pending, seen = [computation.element for computation in computations], set()
    while pending:
        if (element := pending.pop()) in seen or True not in origins[element]:
            continue
        seen.add(element)
        target = (
            _as_target(element, domain)
            if origins[element] == {True} and len(places[element.value]) == 1
            else None
        )
        if target:
            staged[element.value] = target
        else:
            pending += domain.operands[element]
    return tuple(staged.values())


def _as_target(element: Element, domain: Domain) -> Target | None:
    """Returns the element as a target if its index is just the roots, split and in some order."""
    value, roots = element.value, domain.roots
    if element.mask or product(value.shape) != product(root.extent for root in roots):
        return None
    parts = [[d for d, at in enumerate(element.at) if root in symbols(at)] for root in roots]
    units = [d for d, at in enumerate(element.at) if at == 0]
    if sorted(itertools.chain(units, *parts)) != [*range(value.ndim)]:
        return None
    orders = itertools.product(*map(itertools.permutations, parts))
    targets = (Target(value, (*units, *itertools.chain(*order))) for order in orders)
    return next((x for x in targets if x.index(roots, value.shape) == element.at), None)

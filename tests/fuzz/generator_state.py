"""The generator's state: the program so far, its random choices, and its reference values.

The reference runs each op as it is added. If it rejects one, the sampler's work is undone.
"""

import math

import torch

from tests.fuzz.cases import OpCall, Ref, ScalarInput, ShardingSpec, Size, TensorInput
from tests.fuzz.reference import Reference, widened
from tests.fuzz.reference_ops import INEXACT, Rejected, category, require

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32] * 5 + HALVES * 2 + [torch.float64]
INTEGERS = [
    torch.int64,
    torch.int64,
    torch.int32,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
]
RARE = [torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = FLOATS * 2 + INTEGERS + [torch.bool] * 2 + RARE

TINY = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8]
AWKWARD = [12, 13, 16, 24, 31, 32, 33, 48, 64, 65, 96, 127, 128, 129]
EVEN = [4, 8, 12, 16, 24, 48]  # Most mesh sizes and chunk counts divide these.
TILED = [64, 65, 127, 128, 136, 192, 257, 264]
LONG = [255, 256, 257, 512, 1021, 1024, 1025, 2048, 4097, 8191, 8192, 16385, 50257, 65536, 131073]
_MAX_AXES = 6
_HUGE = 1e15  # Its square still fits a float32.


class GeneratorState:
    def __init__(self, rng, calls, limit, meshes, differentiates):
        self.rng, self.limit, self.meshes = rng, limit, meshes
        self.differentiates = differentiates
        self.calls = [Reference(call) for call in range(calls)]
        self.nodes, self.tensors = {}, []
        self._kinds = ["normal", "normal", "ties", "positive"]
        self._kinds += ["special"] * 3 * (not differentiates and self.maybe(0.3))

    def maybe(self, chance):
        return self.rng.random() < chance

    def pick(self, *options):
        return self.rng.choice(options)

    def any_dtype(self):
        return self.pick(*FLOATS if self.differentiates else DTYPES)

    def dtype(self, x):
        return self.calls[0][x].dtype

    def ndim(self, x):
        return self.calls[0][x].ndim

    def axes(self, x):
        """Returns, for each axis, its size in each call."""
        return list(zip(*(values[x].shape for values in self.calls)))

    def axis(self, x):
        require(self.ndim(x))
        return self.rng.randrange(self.ndim(x))

    def some_axes(self, x):
        require(self.ndim(x))
        return sorted(self.rng.sample(range(self.ndim(x)), self.axis(x) // self.pick(1, 2) + 1))

    def order(self, x):
        return self.rng.sample(range(self.ndim(x)), self.ndim(x))

    def sizes(self, x):
        return [Size(x, (d,)) for d in range(self.ndim(x))]

    def fixed(self, size):
        return (size,) * len(self.calls)

    def new_axis(self, *pools):
        pool = self.pick(*pools or (TINY, TINY, AWKWARD))
        if self.maybe(0.4):
            return self.fixed(self.pick(*pool))
        return tuple(0 if self.maybe(0.02) else self.pick(*pool) for _ in self.calls)

    def random_sharding(self, ndim):
        mesh, mesh_axes = self.pick(*self.meshes), [[] for _ in range(ndim)]
        count = torch.tensor(mesh).ndim
        for axis in self.rng.sample(range(count), count):
            if ndim and self.maybe(0.75):
                self.pick(*mesh_axes).append(axis)
        return ShardingSpec(mesh, mesh_axes)

    def new_input(self, axes, dtype, kind=None, highs=None):
        shapes = [tuple(axis[call] for axis in axes) for call in range(len(self.calls))]
        require(max(map(math.prod, shapes)) <= self.limit)
        # An empty tensor's strides still span its other axes.
        require(all(math.prod(filter(None, shape)) <= 16 * self.limit for shape in shapes))
        is_sharded = self.meshes and (self.differentiates or not self.nodes or self.maybe(0.8))
        seed, kind = self.rng.randrange(10_000), kind or self.pick(*self._kinds)
        sharding = self.random_sharding(len(axes)) if is_sharded else None
        highs = highs and list(highs)
        return self.add(
            TensorInput(
                dtype, shapes, seed, kind, highs, self.maybe(0.4), self.maybe(0.3), sharding
            )
        )

    def number(self, *options):
        """Returns a constant, or a new scalar input that changes between calls."""
        if self.maybe(0.7):
            return self.pick(*options)
        return self.add(ScalarInput([self.pick(*options) for _ in self.calls]))

    def broadcastable_to(self, x, dtype=None):
        """Returns an earlier tensor or a new input that broadcasts to `x`."""
        axes, one = self.axes(x), self.fixed(1)
        earlier = [
            y
            for y in self.tensors
            if self.axes(y) == axes and (dtype is None or self.dtype(y) is dtype)
        ]
        if earlier and self.maybe(0.6):
            return self.pick(*earlier)
        if self.maybe(0.5):
            axes = [
                one if self.maybe(0.3) else n for n in axes[self.pick(0, 0, 1, len(axes) - 1) :]
            ]
        return self.new_input(
            axes, dtype or (self.dtype(x) if self.maybe(0.8) else self.any_dtype())
        )

    def step(self, op, *args, **options):
        return self.add(OpCall(op, args, options or None))

    def add(self, node):
        name = f"{'t' if isinstance(node, OpCall) else 'x'}{len(self.nodes)}"
        for values in self.calls:
            try:
                values.add(name, node)
            except (RuntimeError, IndexError, TypeError, ZeroDivisionError) as error:
                raise Rejected from error
            for x in filter(torch.is_tensor, values.results[name]):
                self._require_well_behaved(x, is_input=isinstance(node, TensorInput))
        self.nodes[name] = node
        if not isinstance(node, ScalarInput):
            self.tensors += [Ref(name, k) for k in range(len(values.results[name]))][::-1]
        return Ref(name)

    def _require_well_behaved(self, x, is_input):
        """Rejects values whose results depend on the algorithm: huge ones, complex infinities."""
        require(x.numel() <= self.limit and x.ndim <= _MAX_AXES)
        if category(x.dtype) in INEXACT and x.numel():
            magnitudes = widened(x).abs()
            is_finite = magnitudes.isfinite()
            require(is_finite.all() or not (x.is_complex() or self.differentiates))
            require(magnitudes.where(is_finite, 0).max() < _HUGE)
            # NaN everywhere would hide a fault.
            require(is_input or is_finite.double().mean() > 0.4 or self.maybe(0.1))

    def attempt(self, sampler, *args):
        """Returns the sampler's result. If it is rejected, restores the state and returns None."""
        nodes, tensors = dict(self.nodes), list(self.tensors)
        try:
            return sampler(self, *args)
        except Rejected:
            self.nodes, self.tensors = nodes, tensors
            return None

"""Every pointwise op on edge values, against Python's integers and NumPy's double precision."""

import cmath
import itertools
import math
import operator

import numpy as np
import pytest
import torch

import distfuse as df
from distfuse.runtime.backends import nvrtc
from tests.support import define, launches

INF, NAN = math.inf, math.nan
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
NARROW = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16]
FULL = [torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *NARROW, *FULL, *COMPLEX]
DATA_TYPES = {t.value.torch: t for t in df.DataType if t.value}

# Relative to a result's size. The fast exp is the least accurate in f32.
ACCURACY = {torch.float32: 8e-6, torch.float64: 2e-14}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on edge values


def name(dtype):
    return str(dtype).removeprefix("torch.")


def edge_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        limits, bits = torch.iinfo(dtype), 8 * dtype.itemsize
        numbers = [
            limits.min,
            limits.min + 1,
            -7,
            -2,
            -1,
            0,
            1,
            2,
            3,
            6,
            bits - 1,
            bits,
            limits.max,
        ]
        return torch.tensor([n for n in numbers if n >= limits.min], dtype=dtype)
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny, 1e-5, 0.25, 0.5, 0.9999, 1, 1.5, 2.5, 3, 25, 1e12, limits.max, INF]
    parts = torch.tensor([*sizes, *(-float(x) for x in sizes), NAN], dtype=torch.float64)
    return (torch.complex(*pairs(parts)) if dtype.is_complex else parts).to(dtype)


def pairs(x):
    indices = torch.cartesian_prod(*[torch.arange(len(x))] * 2)
    return [x[column] for column in indices.T]


def run(names, inputs, device):
    """Each op's result. They share a definition, since a kernel is slow to build."""
    inputs = [x.to(device) for x in inputs]
    fd = define(lambda ops, *args: [getattr(ops, n)(*args) for n in names], inputs)
    return {n: result.cpu() for n, result in zip(names, fd.execute(inputs), strict=True)}


def in_double(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64).numpy()


def assert_agrees(op, inputs, result, expected, *, exact=False, where=True):
    """Part by part, with zeros' signs if `exact`. Subnormal results may be flushed if not."""
    got, wanted = (in_double(x) for x in (result, torch.as_tensor(expected).to(result.dtype)))
    parts = [(part(got), part(wanted)) for part in (np.real, np.imag)]
    if exact:
        slack = None
    else:
        size = np.fmax(*(np.where(np.isfinite(b), abs(b), 0) for _, b in parts))
        slack = size * ACCURACY[result.dtype.to_real()] + torch.finfo(result.dtype).tiny
    for a, b in parts:
        same = (a == b) & (np.signbit(a) == np.signbit(b)) if exact else abs(a - b) <= slack
        wrong = ~(same | (np.isinf(b) & (a == b)) | (np.isnan(a) & np.isnan(b))) & where
        cases = [([in_double(x)[k] for x in inputs], got[k], wanted[k]) for k in wrong.nonzero()[0]]
        assert not cases, f"{op}: operands, result, expected: {cases[:5]}"


# Integers.


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def integer_ops(bits):
    return {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": quotient,
        "mod": lambda a, b: a - b * quotient(a, b) if b else 0,
        "fmod": lambda a, b: a - b * quotient(a, b) if b else 0,
        "remainder": lambda a, b: a % b if b else 0,
        "pow": lambda a, b: pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0,
        "gcd": math.gcd,
        "minimum": min,
        "maximum": max,
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_left_shift": lambda a, b: a << (b if 0 <= b < bits else bits),
        "bitwise_right_shift": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "logical_right_shift": lambda a, b: a % 2**bits >> (b if 0 <= b < bits else bits),
    }


INTEGER_FUNCTIONS = {
    "neg": operator.neg,
    "abs": abs,
    "bitwise_not": operator.invert,
    "sign": lambda a: (a > 0) - (a < 0),
    "relu": lambda a: max(a, 0),
    "frac": lambda a: 0,
    **dict.fromkeys(["ceil", "floor", "round", "trunc", "real"], int),
}
RELATIONS = {op: getattr(operator, op) for op in ["lt", "le", "gt", "ge"]}
UNORDERED_RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
}
PREDICATES = ["signbit", "isneginf", "isposinf"]
UNORDERED_PREDICATES = ["isfinite", "isinf", "isnan", "isreal", "logical_not"]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name)
def test_integers_wrap_around_and_never_trap(dtype, device):
    a, b = pairs(edge_values(dtype))
    lowest, bits = torch.iinfo(dtype).min, 8 * dtype.itemsize
    for references, inputs in [(integer_ops(bits), [a, b]), (INTEGER_FUNCTIONS, [a])]:
        for op, result in run(references, inputs, device).items():
            exact = map(references[op], *(x.tolist() for x in inputs))
            assert result.dtype is dtype, op
            assert result.tolist() == [(n - lowest) % 2**bits + lowest for n in exact], op


def test_an_overflow_is_not_assumed_away(device):
    x = torch.tensor([2**31 - 1, -(2**31), 5], dtype=torch.int32, device=device)
    fd = define(lambda ops, x: [x + 1 > x, abs(x) < 0, x * 2 / 2], [x])
    results = [result.tolist() for result in fd.execute([x])]
    assert results == [[False, True, True], [False, True, False], [-1, 0, 5]]


def test_bool_computes_as_an_integer_and_stays_bool(device):
    a, b = pairs(edge_values(torch.bool))
    binary = {op: f for op, f in integer_ops(8).items() if "shift" not in op and op != "gcd"}
    unary = INTEGER_FUNCTIONS | {"bitwise_not": operator.not_}
    for references, inputs in [(binary, [a, b]), (unary, [a])]:
        for op, result in run(references, inputs, device).items():
            exact = map(references[op], *(x.tolist() for x in inputs))
            assert (result.dtype, result.tolist()) == (torch.bool, list(map(bool, exact))), op


def test_a_logical_shift_fills_at_the_left_operands_width(device):
    x, count = torch.tensor([-1, -1, 8], dtype=torch.int32), torch.tensor([1, 32, 2])
    (result,) = run(["logical_right_shift"], [x, count], device).values()
    assert (result.dtype, result.tolist()) == (torch.int64, [2**31 - 1, 0, 2])


@pytest.mark.parametrize("dtype", DTYPES, ids=name)
def test_relations_and_predicates(dtype, device):
    a, b = pairs(edge_values(dtype)[:: 17 if dtype.is_complex else 1])
    relations = UNORDERED_RELATIONS | ({} if dtype.is_complex else RELATIONS)
    predicates = UNORDERED_PREDICATES + ([] if dtype.is_complex else PREDICATES)

    def compare(ops, a, b):
        return [getattr(ops, op)(a, b) for op in relations] + [
            getattr(ops, op)(a) for op in predicates
        ]

    inputs = [a.to(device), b.to(device)]
    results = define(compare, inputs).execute(inputs)
    a, b = (x.numpy() if dtype in INTEGERS else in_double(x) for x in (a, b))
    expected = [f(a, b) for f in relations.values()] + [getattr(np, op)(a) for op in predicates]
    for op, result, wanted in zip([*relations, *predicates], results, expected, strict=True):
        assert (result.dtype, result.tolist()) == (torch.bool, wanted.tolist()), op


# Floats.


def by_torch(function):
    return lambda x: function(torch.from_numpy(x)).numpy()


ELEMENTARY = {
    **{op: getattr(np, op) for op in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p"]},
    **{op: getattr(np, op) for op in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{f"a{op}": getattr(np, f"arc{op}") for op in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SPECIAL = {op: by_torch(getattr(torch, op)) for op in ["erf", "erfc", "erfinv", "lgamma"]}
KEEPING = {
    **{op: getattr(np, op) for op in ["abs", "ceil", "floor", "round", "trunc", "real"]},
    "frac": lambda x: x - np.trunc(x),
    "relu": lambda x: np.where(x <= 0, 0, x),
    "sign": lambda x: (x > 0) * 1.0 - (x < 0),
}
EXACT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "truediv": np.divide,
    "fmod": np.fmod,
    "remainder": lambda a, b: np.where(np.fmod(a, b) == 0, np.fmod(a, b), np.remainder(a, b)),
    "maximum": lambda a, b: np.where((a == 0) & (b == 0), a + b, np.maximum(a, b)),
    "minimum": lambda a, b: np.where((a == 0) & (b == 0), -(-a - b), np.minimum(a, b)),
}
ROUNDED = {"pow": np.power, "atan2": np.arctan2}


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, *NARROW, *FULL], ids=name)
def test_functions_give_floats_of_full_precision(dtype, device):
    x, references = edge_values(dtype), ELEMENTARY | SPECIAL
    for op, result in run(references, [x], device).items():
        assert result.dtype is (dtype if dtype in FULL else torch.float32), op
        assert_agrees(op, [x], result, references[op](in_double(x)))


@pytest.mark.parametrize("dtype", FULL, ids=name)
def test_erfcinv_inverts_erfc_far_into_its_tail(dtype, device):
    x = torch.tensor([-INF, -1, -0.3, 0, 0.3, 1, 4, 8, INF, NAN], dtype=torch.float64)
    inputs = [torch.cat([x.erfc(), torch.tensor([-0.5, 2.5])]).to(dtype)]
    result = run(["erfcinv"], inputs, device)["erfcinv"]
    assert_agrees("erfcinv", inputs, result, torch.cat([x, torch.tensor([NAN, NAN])]))


@pytest.mark.parametrize("dtype", NARROW + FULL, ids=name)
def test_rounding_and_its_kin_keep_the_type(dtype, device):
    x = edge_values(dtype)
    for op, result in run(KEEPING, [x], device).items():
        assert result.dtype is dtype, op
        assert_agrees(op, [x], result, KEEPING[op](in_double(x)), exact=True)


@pytest.mark.parametrize("dtype", NARROW + FULL, ids=name)
def test_arithmetic_on_floats(dtype, device):
    inputs, references = pairs(edge_values(dtype)), EXACT | ROUNDED
    for op, result in run(references, inputs, device).items():
        assert result.dtype is (dtype if dtype in FULL else torch.float32), op
        expected = references[op](*map(in_double, inputs))
        assert_agrees(op, inputs, result, expected, exact=op in EXACT)


@pytest.mark.parametrize("dtype", FULL, ids=name)
def test_nextafter(dtype, device):
    inputs = pairs(edge_values(dtype))
    result = run(["nextafter"], inputs, device)["nextafter"]
    assert_agrees(
        "nextafter", inputs, result, np.nextafter(*(x.numpy() for x in inputs)), exact=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=name)
def test_silu_rounds_once(dtype, device):
    x = torch.randn(200, dtype=dtype)
    wide = torch.from_numpy(in_double(x))
    torch.testing.assert_close(
        run(["silu"], [x], device)["silu"], (wide * wide.sigmoid()).to(dtype)
    )


# Complex numbers.


@pytest.mark.parametrize("dtype", COMPLEX, ids=name)
def test_complex_functions_on_branch_cuts_and_at_infinity(dtype, device):
    z = edge_values(dtype)
    wide = in_double(z)
    references = ELEMENTARY | {"abs": np.abs, "neg": np.negative, "real": np.real, "imag": np.imag}
    # NumPy's own are naive: one cancels near 0, and the other makes NaN of infinities.
    near, shifted = abs(wide) < 0.5, wide.copy()
    shifted.real += 1
    references["log1p"] = lambda z: np.where(near, by_torch(torch.log1p)(z), np.log(shifted))
    references["expm1"] = lambda z: np.where(near, np.expm1(z), np.exp(z) - 1)
    moderate = abs(wide) < 20
    domains = dict.fromkeys(["exp2", "sigmoid", "reciprocal", "rsqrt"], moderate)
    for op, result in run(references, [z], device).items():
        assert result.dtype is (dtype.to_real() if op in ("abs", "real", "imag") else dtype), op
        expected = torch.as_tensor(references[op](wide))
        if result.is_complex():  # C leaves open the sign of an infinity beside a NaN
            for x in (result, expected):
                torch.view_as_real(x)[x.isnan()] = torch.view_as_real(x)[x.isnan()].abs()
        assert_agrees(op, [z], result, expected, where=domains.get(op, True))


@pytest.mark.parametrize("dtype", COMPLEX, ids=name)
def test_complex_arithmetic(dtype, device):
    numbers = [0, 1, -1, 1j, 2 - 3j, -0.5 + 0.25j, 1e-3j, 4 + 1e-3j]
    inputs = pairs(torch.tensor(numbers, dtype=dtype))
    a, b = map(in_double, inputs)
    references = {"add": a + b, "sub": a - b, "mul": a * b, "div": a / b, "truediv": a / b}
    references["pow"] = a**b
    for op, result in run(references, inputs, device).items():
        defined = (a != 0) | (b.real > 0) | (b == 0) if op == "pow" else True
        assert_agrees(op, inputs, result, references[op], where=defined)


def test_complex_sums_and_quotients_overflow_only_where_they_must(device):
    a = torch.tensor([complex(INF, 1), 3e30 + 4e30j], dtype=torch.complex64)
    results = run(["add", "div"], [a, a], device)
    assert results["add"][0].item() == complex(INF, 2)
    assert results["div"][1].item() == pytest.approx(1)


def test_complex_scalars_are_arguments_or_constants(device):
    z = torch.randn(9, dtype=torch.complex64, device=device)
    with df.FusionDefinition() as fd:
        x, s = fd.from_pytorch(z), fd.define_scalar(df.DataType.ComplexDouble)
        fd.add_output(x * fd.ops.sqrt(s) - fd.ops.exp(2 - 1j) * abs(s))
    for s in (3 - 4j, -1j):
        torch.testing.assert_close(fd.execute([z, s]), [z * s**0.5 - cmath.exp(2 - 1j) * abs(s)])


# Several operands.


def test_scaled_sums(device):
    a, b, c = (torch.randn(3, 50, device=device).half() for _ in range(3))
    inputs = [a, b[0], c, 0.3]

    def formulas(ops, a, b, c, s):
        return ops.add_alpha(a, b, s), ops.sub_alpha(a, b, s), ops.addcmul(a, b, c, s)

    a, b, c = (x.double() for x in inputs[:3])
    expected = [a + b * 0.3, a - b * 0.3, a + b * c * 0.3]
    torch.testing.assert_close(
        define(formulas, inputs).execute(inputs), [x.float() for x in expected]
    )


def test_a_float_scale_leaves_integers_integers(device):
    x = torch.tensor([4, -10], dtype=torch.int32, device=device)
    (result,) = define(lambda ops, x: ops.add_alpha(x, x, 0.5), [x]).execute([x])
    assert (result.dtype, result.tolist()) == (torch.int32, [6, -15])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=name)
def test_lerp_is_exact_at_both_ends(dtype, device):
    start, end = torch.randn(40, dtype=dtype) * 1e6, torch.randn(40, dtype=dtype)
    weight = torch.tensor([[0], [1], [0.25], [0.75], [-2]], dtype=dtype)
    result = run(["lerp"], [start, end, weight], device)["lerp"]
    assert torch.equal(result[0], start)
    assert torch.equal(result[1], end)
    torch.testing.assert_close(result, torch.lerp(start, end, weight))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float64], ids=name
)
def test_clamp_and_threshold_keep_the_type_and_nan(dtype, device):
    x = edge_values(dtype)
    bounds = [(1, 3), (3, 1), (-1, 300), (-INF, INF)]
    limits = [2, -0.5, 300]

    def bounded(ops, x):
        return [ops.clamp(x, *b) for b in bounds] + [ops.threshold(x, t, 9) for t in limits]

    results = define(bounded, [x.to(device)]).execute([x.to(device)])
    expected = [[min(max(n, low), high) for n in x.tolist()] for low, high in bounds]
    expected += [[9 if n <= limit else n for n in x.tolist()] for limit in limits]
    for result, wanted in zip(results, expected, strict=True):
        wanted = torch.tensor(wanted, dtype=dtype)
        torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def test_small_constant_powers_are_products(device):
    x = torch.randn(100, device=device)
    fd = define(lambda ops, x: [x**2, x**3.0], [x])
    assert [r.tolist() for r in fd.execute([x])] == [(x * x).tolist(), (x * x * x).tolist()]


# Casts.


def cast_to(dtypes, x, device):
    inputs = [x.to(device)]
    fd = define(lambda ops, x: [ops.cast(x, DATA_TYPES[t]) for t in dtypes], inputs)
    return [result.cpu() for result in fd.execute(inputs)]


@pytest.mark.filterwarnings("ignore:.*imaginary part")
@pytest.mark.parametrize("source", DTYPES, ids=name)
def test_every_type_casts_to_every_other(source, device):
    x = torch.tensor([0, 1, 2.5, 3.75, 100, -1, -2.5, -96])
    x = (torch.complex(x, x.flip(0)) if source.is_complex else x).to(source)
    for dtype, result in zip(DTYPES, cast_to(DTYPES, x, device), strict=True):
        assert result.dtype is dtype
        assert_agrees(dtype, [x], result, x.to(dtype), exact=True)


@pytest.mark.parametrize("dtype", NARROW[:2], ids=name)
def test_float8_rounds_to_even_and_overflows_as_in_pytorch(dtype, device):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_agrees("widen", [every], *cast_to([torch.float32], every, device), every, exact=True)

    # These include every tie, and every value of the type.
    ties = (torch.arange(2**13) << 19).int().view(torch.float32)
    x = torch.cat([ties, *(ties.nextafter(torch.tensor(side)) for side in (-INF, INF))])
    saturated = x.clamp(-448, 448) if dtype is torch.float8_e4m3fn else x
    assert_agrees("round", [x], *cast_to([dtype], x, device), saturated, exact=True)


@pytest.mark.parametrize("source", FULL, ids=name)
def test_floats_beyond_an_integer_type_give_its_limits(source, device):
    x = torch.tensor([NAN, INF, -INF, 2**31, -(2**31), 2**63, -1e30, 300.5], dtype=source)
    wide, narrow, byte = cast_to([torch.int64, torch.int32, torch.uint8], x, device)
    for result in (wide, narrow):
        limits = torch.iinfo(result.dtype)
        assert result.tolist() == [0] + [
            int(min(max(n, limits.min), limits.max)) for n in x.tolist()[1:]
        ]
    assert torch.equal(byte, wide.to(torch.uint8))


def test_dropping_an_imaginary_part_warns():
    df.FusionCache.reset()  # A call that is in the cache is not traced again.
    with pytest.warns(UserWarning, match=r"cast at test_pointwise_ops.py:\d+: .* imaginary part"):
        cast_to([torch.float32], torch.ones(3, dtype=torch.complex64), "cpu")


@pytest.mark.parametrize("dtype", [*NARROW[:2], *COMPLEX], ids=name)
def test_rare_types_pass_through_views_selections_and_reductions(dtype, device):
    parts = torch.randint(-2, 3, (2, 6, 70)).float()
    x = (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)
    inputs = [x.to(device), (torch.rand(70) < 0.5).to(device)]

    def moved(ops, x, mask):
        corner = ops.slice(x, [1, 3], [4, 6])
        joined = ops.cat([ops.reshape(ops.permute(x, [1, 0]), [140, 3]), corner], 0)
        chosen = ops.where(mask, x, 2)
        return (
            joined,
            ops.pad(corner, [1, 2]),
            chosen,
            ops.sum(x, [0]),
            ops.sum(x, [1]),
            ops.prod(corner, [1]),
        )

    wide = torch.from_numpy(in_double(x))
    corner = wide[1:4, 3:6]
    expected = [
        torch.cat([wide.T.reshape(140, 3), corner]),
        torch.nn.functional.pad(corner, [1, 2]),
        torch.where(inputs[1].cpu(), wide, 2),
        *(wide.sum(0), wide.sum(1), corner.prod(1)),
    ]
    for result, wanted in zip(define(moved, inputs).execute(inputs), expected, strict=True):
        assert result.dtype is dtype
        assert np.array_equal(in_double(result.cpu()), in_double(wanted.to(dtype)))


# Errors, and the real compiler.


@pytest.mark.parametrize(
    ("op", "dtype", "arity"),
    [
        *itertools.product(["erf", "ceil", "relu", "sign", "isposinf"], [torch.complex64], [1]),
        *itertools.product(["lt", "maximum", "atan2", "fmod"], [torch.complex64], [2]),
        *itertools.product(["mod", "bitwise_and", "gcd", "logical_right_shift"], FULL[:1], [2]),
        ("bitwise_left_shift", torch.bool, 2),
        ("bitwise_not", torch.float16, 1),
        ("imag", torch.float32, 1),
        ("nextafter", torch.float16, 2),
        ("nextafter", torch.int32, 2),
        ("where", torch.float32, 3),
    ],
)
def test_an_op_names_the_type_that_it_cannot_take(op, dtype, arity):
    with pytest.raises(RuntimeError, match=f"{op} at .*not {dtype}"):
        run([op], [torch.ones(2, dtype=dtype)] * arity, "cpu")


@pytest.mark.parametrize(
    ("dtype", "unary", "binary"),
    [
        (torch.bool, ["neg", "abs", "sign", "signbit"], ["sub", "div", "pow", "remainder"]),
        (torch.uint8, INTEGER_FUNCTIONS, integer_ops(8)),
        (torch.int64, INTEGER_FUNCTIONS, integer_ops(64)),
        (torch.float8_e4m3fn, [*KEEPING, *ELEMENTARY, *SPECIAL, "erfcinv"], EXACT | ROUNDED),
        (torch.complex64, [*ELEMENTARY, *UNORDERED_PREDICATES, "abs"], ["div", "pow", "ne"]),
    ],
    ids=lambda x: name(x) if isinstance(x, torch.dtype) else "",
)
def test_nvrtc_compiles_every_function_for_ampere(dtype, unary, binary):
    def everything(ops, x, y):
        return [getattr(ops, op)(x) for op in unary] + [getattr(ops, op)(x, y) for op in binary]

    inputs = [torch.ones(1, dtype=dtype)] * 2
    kernels = [step.kernel for step in launches(define(everything, inputs), inputs)]
    assert kernels
    assert all(nvrtc.compile_cubin(kernel.source, "sm_80").image for kernel in kernels)

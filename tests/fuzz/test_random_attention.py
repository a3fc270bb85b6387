"""Random masks and score functions, in each form that a program can give attention.

Each case is compared with the same code in eager PyTorch in float64, with all gradients.
`FIRST_SEED` and `RANDOM_ATTENTIONS` choose other cases.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

from distfuse.planner.passes import library_attention
from tests.pytorch.steps import check_step

FIRST = int(os.environ.get("FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("RANDOM_ATTENTIONS", "12")))
HUGE = -1e30  # Scores vanish in it in float64 too.


def random_mask(rng, depth=2):
    """Returns the source of a truth value, which may read `i`, `j`, `past` and `ids`."""
    n, op = rng.randint(0, 6), rng.choice(["<", "<=", ">", ">=", "==", "!="])
    if depth and rng.random() < 0.6:
        a, b = (random_mask(rng, depth - 1) for _ in range(2))
        return rng.choice([f"({a} & {b})"] * 3 + [f"({a} | {b})", f"({a} ^ {b})", f"~{a}"])
    return rng.choice(
        [
            *["(j <= i)", "(j <= i + past)"] * 2,
            f"(i + past - j < {n})",
            f"(j - {n} {op} i)",
            f"((i - j).abs() <= {n})",
            f"(2 * j {op} i + {n})",
            f"(i {op} {n})",
            f"(j.int() {op} {n})",
            f"(j // {n + 1} == i // {n + 1})",
            f"((i + j) % 3 {op} 1)",
            f"(j + h {op} i + b)",
            f"(ids[b, j] {op} 1)",
            "(ids[b, i] == ids[b, j])",
            f"(ids[b, (i - j).abs()] {op} 1)",
            f"((j >= 0).cumsum(3) {op} i + {n})",
            f"(torch.diff(j, prepend=j[..., :1] - {n % 3}).ne(1).cumsum(3) == 0)",
            f"torch.ones_like(i + j).tril({n - 3}).bool()",
            f"F.pad(j <= i, ({n}, 0))[..., : j.shape[3]]",
        ]
    )


def random_program(rng):
    """Returns the lines of a function's body."""
    mask, lines = random_mask(rng), []
    if (grouped := rng.random() < 0.5) and rng.random() < 0.7:
        lines.append("k, v = (x.repeat_interleave(2, 1) for x in (k, v))")
    elif grouped:
        lines.append("k, v = (x[:, :1].expand(-1, 4, -1, -1) for x in (k, v))")
    else:
        lines.append("q, bias, sinks, h = q[:, :2], bias[:, :2], sinks[:2], h[:, :2]")
    fill = rng.choice(["-math.inf", "HUGE"])
    additive = f"torch.where({mask}, 0, {fill}).to(q.dtype)"
    biases = ["bias", "bias.detach()", "bias[..., :1, :]", "((j - i) * (h + 1)).to(q.dtype) / 8"]
    if rng.random() < 0.45:
        forms = [mask, mask, additive, f"{additive} + {rng.choice(biases)}"]
        given = f"({rng.choice(forms)}).expand(*q.shape[:3], k.shape[2])"
        return [*lines, f"return F.scaled_dot_product_attention(q, k, v, {given})"]
    lines.append(rng.choice(["s = q @ k.mT / 3", "s = (q * 0.3) @ k.mT", "s = -0.5 * (q @ k.mT)"]))
    lines += ["s = (s / 1.5).tanh() * 2"] * (rng.random() < 0.4)
    has_sinks = rng.random() < 0.3
    if fill != "HUGE" and not has_sinks:  # A plain softmax turns a row without a key into NaN.
        lines.append(f"s = s.masked_fill(~({mask} | (j == 0)), {fill})")
    elif rng.random() < 0.4:
        lines.append(f"s = torch.where({mask}, s, {fill})")
    else:
        lines += [f"s = {additive} + s"]
    if "where(" not in lines[-1].replace(additive, "") and rng.random() < 0.5:
        lines.append(f"s = s + {rng.choice(biases)}")
    if not has_sinks:
        return [*lines, "return s.softmax(-1) @ v"]
    lines.append("s = torch.cat([s, sinks.view(-1, 1, 1).expand(*s.shape[:3], 1)], -1)")
    lines += ["s = s - s.max(-1, keepdim=True).values"] * (rng.random() < 0.5)
    return [*lines, "return s.softmax(-1)[..., :-1] @ v"]


def function_of(lines):
    header = [
        "def attend(q, k, v, bias, sinks, ids):",
        "b, h, i, j = (torch.arange(n) for n in (*q.shape[:3], k.shape[2]))",
        "b, h, i, j = (x.view(-1, *[1] * (3 - d)) for d, x in enumerate((b, h, i, j)))",
        "h, i, j, past = h[None], i[None, None], j[None, None, None], k.shape[2] - q.shape[2]",
    ]
    scope = {"torch": torch, "F": F, "math": math, "HUGE": HUGE}
    exec("\n    ".join([*header, *lines]), scope)
    return scope["attend"]


def inputs_for(batch, queries, keys):
    shapes = [(batch, 4, queries, 8), *[(batch, 2, keys, 8)] * 2, (1, 4, queries, keys), (4,)]
    ids = (torch.rand(batch, max(queries, keys)) < 0.2).cumsum(1)
    return [*map(torch.randn, shapes), ids]


@pytest.mark.parametrize("case", SEEDS)
def test_a_random_attention_does_what_eager_does(case, monkeypatch):
    for name in ("_LEAST_BLOCK", "_CPU_BLOCK"):
        monkeypatch.setattr(library_attention, name, 8)
    torch.compiler.reset()
    torch.manual_seed(case)
    rng, plans = random.Random(case), []
    function = function_of(lines := random_program(rng))
    print(*lines, sep="\n")
    compiled = torch.compile(function, backend="distfuse", options={"explain": plans.append})
    batch, queries, more = rng.choice([1, 3]), rng.choice([1, 5, 19, 19]), rng.choice([0, 0, 7, -2])
    for longer in (0, 6, 23)[: 3 if case % 6 == 5 else 1]:  # which makes the lengths symbolic
        inputs = inputs_for(batch, queries + longer, max(queries + longer + more, 2))
        check_step(compiled, function, inputs, scale=2)
    assert all("= Attention" in plan and "= Matmul" not in plan for plan in plans)

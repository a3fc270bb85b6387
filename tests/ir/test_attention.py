"""The attention op: both passes against eager PyTorch, and what is proved of masks."""

import pytest
import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import KEY_POSITION as J
from distfuse.ir.ops.attention.formulas import QUERY_POSITION as I
from distfuse.ir.ops.attention.formulas import apply, read
from distfuse.ir.ops.attention.masks import CAUSAL, Band, band_of
from tests.attention import PADDING, VARIANTS, WINDOW, Problem, causal


@pytest.mark.parametrize("name", VARIANTS)
def test_both_passes_match_eager(name):
    Problem(VARIANTS[name], key_heads=2, dtype=torch.float64).check()
    Problem(VARIANTS[name], queries=13, keys=21, value_width=8).check()


def test_dropout_follows_the_positions():
    Problem(causal(3) & PADDING, queries=7, keys=10, key_heads=1, dropout=0.25).check()


def test_a_long_sequence_takes_several_blocks():
    Problem(VARIANTS["head_bias"] & PADDING, queries=800, width=4).check()


BEFORE, OFFSET = apply(fn.LE, J, I), apply(fn.SUB, J, I)


@pytest.mark.parametrize(
    ("mask", "band"),
    [
        (BEFORE, CAUSAL),
        (apply(fn.LOGICAL_NOT, apply(fn.GT, J, I)), CAUSAL),
        (apply(fn.LT, apply(fn.ABS, OFFSET), 4), Band(-3, 3)),
        (Problem(WINDOW).ops()[0].mask, Band(-8, 0)),
        (apply(fn.BITWISE_AND, BEFORE, read(0, DType.b8)), Band(None, 0, exact=False)),
        (apply(fn.BITWISE_OR, BEFORE, read(0, DType.b8)), Band(exact=False)),
        (apply(fn.BITWISE_OR, BEFORE, apply(fn.EQ, OFFSET, 5)), Band(None, 5, exact=False)),
        (apply(fn.LE, J, apply(fn.MUL, I, 2)), Band(exact=False)),
    ],
)
def test_bands(mask, band):
    assert band_of(mask) == band

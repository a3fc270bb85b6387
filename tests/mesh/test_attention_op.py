"""The attention op's factor rules: the gradients of captures and of keys are partial sums."""

import pytest

from tests.attention import PADDING, VARIANTS, Problem


@pytest.mark.parametrize("axis", range(3))
def test_each_factor_can_be_sharded(axis, tp):
    variant = VARIANTS["head_bias"] & VARIANTS["bias"] & PADDING
    problem = Problem(variant, batch=4, heads=8, key_heads=4, queries=12, width=8)
    problem.check(tp.sharding(*("tp" if d == axis else None for d in range(4))))

"""Patterns that resolve to names."""

import pytest

import distfuse as df
from distfuse.pytorch.parallel.patterns import matched

MESH = df.DeviceMesh([0, 1], names=["tp"])
ROWS, COLUMNS = MESH.sharding("tp", None), MESH.sharding(None, "tp")
NAMES = ["attn.q_proj.weight", "attn.o_proj.weight", "mlp.up_proj.weight"]


@pytest.mark.filterwarnings("error")
def test_the_first_match_wins():
    found = matched({"*.o_proj.weight": COLUMNS, "*_proj.weight": ROWS}, NAMES, "parameter")
    assert found == dict(zip(NAMES, [ROWS, COLUMNS, ROWS]))


def test_a_pattern_that_earlier_ones_shadow_together_is_reported():
    patterns = {"attn.*": ROWS, "mlp.*": ROWS, "*_proj.weight": COLUMNS}
    with pytest.warns(match=r"'\*_proj.weight' has no effect.* by 'attn.\*' and 'mlp.\*'"):
        assert matched(patterns, NAMES, "parameter") == dict.fromkeys(NAMES, ROWS)

"""PyTorch's own samples for each operator that we fuse, through `torch.compile`.

By default a fixed slice runs. `OPINFO_SAMPLES=all`, or a count for each operator and type, runs
every operator, in parts for xdist to share out.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.fuzz import opinfo

SAMPLES = os.environ.get("OPINFO_SAMPLES")
PARTS = 56 if SAMPLES else 1

# Why no OpInfo reaches them, by the start of their names.
UNREACHED = {
    "OpInfo has no collectives": ["_c10d_functional.", "_dtensor."],
    "`op_db` has no lists, so test_operators.py checks them": ["aten._foreach_"],
    "the survey has no float8, which test_float8.py checks": ["aten._scaled_mm"],
    "test_grouped_matmul.py checks them": ["aten._grouped_mm", "aten._scaled_grouped_mm"],
    "our own markers": ["distfuse."],
    "only tracing makes them": [
        "prims.",
        "aten.copy_",
        "aten.lift_fresh_copy",
        "aten._native_batch_norm_legit_functional",
    ],
    "tracing replaces them first": ["aten.native_batch_norm", "aten._reshape_alias"],
    "the survey is on the CPU": ["aten.cudnn_batch_norm", "aten._fused_rms_norm"],
    "the samples are not complex": ["aten._conj", "aten._neg_view"],
    "no surveyed sample calls them": ["aten._batch_norm_", "aten.batch_norm_backward"],
}


@pytest.fixture(scope="module")
def in_subprocess():
    """Calls a function in the one process that imports `op_db`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_samples_match_eager(kind, part, in_subprocess):
    if SAMPLES:
        count = None if SAMPLES == "all" else int(SAMPLES)
        faults, tally = in_subprocess(opinfo.check_part, kind, count, part, PARTS)
    else:
        faults, tally = in_subprocess(opinfo.check_slice, kind)
        assert tally["torch.float32"] >= 8, tally
    print(dict(tally))
    assert not faults, "\n".join(faults)


def test_an_opinfo_reaches_each_rule_and_decomposition(in_subprocess):
    excused = tuple(name for names in UNREACHED.values() for name in names)
    assert not sorted(x for x in in_subprocess(opinfo.unreached) if not x.startswith(excused))

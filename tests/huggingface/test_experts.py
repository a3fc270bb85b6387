"""Unmodified mixtures of experts under `dh.shardings`, against one process's loop over experts."""

import copy
import re

import pytest

import distfuse as df
import distfuse.huggingface as dh
from tests.huggingface.moe import KINDS, mixture
from tests.mesh.test_experts import mesh_of
from tests.pytorch.models import assert_same_gradients, batch_for, in_float64
from tests.support import assert_matches

QUICK = {("mixtral", "ep2"), ("gpt_oss", "ep2tp2")}


def test_ep_shards_the_experts_and_the_batch_and_tp_each_expert():
    def entries(kind):
        layout = dh.shardings(mixture(kind), mesh_of("dp2ep2tp2"))
        assert layout["inputs"]["input_ids"].entries == (("dp", "ep"),)
        assert layout["activations"]["model.layers.*"].entries == (("dp", "ep"), "tp")
        shardings = layout["shardings"].items()
        return {k.rpartition(".")[2]: x.entries for k, x in shardings if "ep" in x.entries}

    assert entries("deepseek_v3") == {
        "gate_up_proj": ("ep", "tp", None),
        "down_proj": ("ep", None, "tp"),
    }
    assert entries("gpt_oss") == {
        "gate_up_proj": ("ep", None, "tp"),
        "gate_up_proj_bias": ("ep", "tp"),
        "down_proj": ("ep", "tp", None),
        "down_proj_bias": ("ep", None),
    }


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=[] if (kind, name) in QUICK else pytest.mark.slow)
        for kind in KINDS
        for name in ("dp2", "ep2", "ep4", "ep2tp2")
    ],
)
def test_a_step_matches_eager_and_no_expert_is_gathered_or_repeated(communicator, kind, name):
    if len((mesh := mesh_of(name)).ranks) != communicator.size():
        pytest.skip(f"needs {len(mesh.ranks)} ranks")
    model = mixture(kind).to(communicator.device)
    batch, eager = batch_for(model, communicator.device, masked=True), copy.deepcopy(model)
    eager.set_experts_implementation("eager")
    reference, loss = in_float64(eager, batch)
    df.parallelize(model, **dh.shardings(model, mesh))
    (ours := model(**batch).loss).backward()
    assert_matches([ours.detach()], loss)
    assert_same_gradients(model, reference)

    plans = model.explain()
    assert plans.count("= RaggedAllToAll") >= 4 * ("ep" in name)
    assert not re.search(r"ExpertMatmul .* runs alike|grouped_mm|AllGather.*ExpertMatmul", plans)

"""Unmodified mixtures of experts under `dh.shardings`, against one process's loop over experts."""

import copy
import math
import re

import pytest
import torch

import distfuse as df
import distfuse.huggingface as dh
from tests.huggingface.moe import KINDS, mixture
from tests.mesh.test_experts import mesh_of
from tests.pytorch.models import assert_same_gradients, batch_for, in_float64, whole
from tests.support import as_list, assert_matches

QUICK = {("mixtral", "ep2")}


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
    assert plans.count("forward:") == 1  # The auxiliary loss is no graph break.
    assert plans.count("= RaggedAllToAll") >= 4 * ("ep" in name)
    assert not re.search(r"ExpertMatmul .* runs alike|grouped_mm", plans)
    shards = {x.to_local().numel() for x in model.parameters() if x.ndim == 3}
    assert {*matrices_in_use(plans)} == shards


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_router_logits_leave_a_checkpoint_as_in_eager(is_reentrant):
    """The auxiliary loss has no gradient in a reentrant one, which only a graph break can keep."""
    model = mixture("mixtral", experts=4).to(device := df.Communicator.instance().device)
    model.set_experts_implementation("batched_mm")  # which takes float64
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    reference, loss = in_float64(model, batch := batch_for(model, device))
    df.parallelize(model, **dh.shardings(model, mesh_of("dp1")))
    (ours := model(**batch).loss).backward()
    assert_matches([ours.detach()], loss)
    assert_same_gradients(model, reference)
    assert (model.explain().count("forward:") == 1) != is_reentrant


def matrices_in_use(plans):
    """Yields how many elements the weights of each grouped matmul have."""
    for found in re.finditer(r"= \w+Matmul\[m.*?\(%\d+, (%\d+)", plans):
        shape = re.findall(rf"{found[1]}: \w+\[(.*?)\]", plans[: found.start()])[-1]
        yield math.prod(map(int, shape.split(",")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dp4", "ep4", "ep2tp2"])
@pytest.mark.parametrize("length", [64, 1 << 15])  # over peer memory, and over NCCL
def test_a_rank_does_its_share_of_the_arithmetic(name, length):
    with torch.device("meta"):
        block = mixture("mixtral", hidden_size=256, intermediate_size=512).model.layers[0].mlp
        x = torch.empty(4, length, 256, requires_grad=True)
    mesh = mesh_of(name)
    report = df.plan(block, x, **dh.shardings(block, mesh))
    forward = 2 * x.numel() * (2 * 3 * 512 + 8)  # two experts of three matrices, and the router
    assert 3 * forward / 4 <= report.flops <= 1.1 * 3 * forward / 4


@pytest.mark.parametrize("kind", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_decoding_with_a_matrix_for_each_row_moves_no_weight(kind):
    model, x = mixture(kind), torch.randn(2, 1, 32)
    model.set_experts_implementation("batched_mm")
    block = model.model.layers[0].mlp.requires_grad_(False)

    def script():
        ours = copy.deepcopy(block)
        df.parallelize(ours, **dh.shardings(ours, mesh_of("ep2")))
        return whole(as_list(ours(x))[0]).clone(), ours.explain()

    for result, plans in df.simulate(script, ranks=2):
        assert_matches([result], as_list(copy.deepcopy(block).double()(x.double()))[0])
        assert {*matrices_in_use(plans)} == {
            x.numel() // 2 for x in block.parameters() if x.ndim == 3
        }

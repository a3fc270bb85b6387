"""Equal layers are traced once, and still give what eager PyTorch gives."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfuse as df
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import InChunks
from distfuse.pytorch.fx import layers, markers
from distfuse.pytorch.fx.layers import tracing
from distfuse.pytorch.fx.partition import min_cut
from tests.pytorch import models
from tests.support import as_list, assert_matches, widened

WIDTH = 6


@pytest.fixture
def traces(monkeypatch):
    """The list of the traces that have been made of layers."""
    made, trace = [], tracing.trace

    def recording(*arguments):
        made.append(trace(*arguments))
        return made[-1]

    monkeypatch.setattr(tracing, "trace", recording)
    return made


class Block(nn.Module):
    """A residual MLP, with enough nodes to be outlined. `finish(block, x, y)` ends it."""

    def __init__(self, finish, scale=0.5):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("total", torch.zeros(WIDTH))
        self.register_buffer("variance", torch.ones(WIDTH))
        self.finish, self.scale = finish, scale

    def forward(self, x):
        y = self.down(F.gelu(self.up(F.layer_norm(x, (WIDTH,)))))
        return self.finish(self, x, y * self.scale + 0.25)


def residual(block, x, y):
    return x + y


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x


class Stack(nn.Module):
    def __init__(self, finish=residual, run=in_turn, scales=(0.5,) * 3):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(Block(finish, x) for x in scales), run

    def forward(self, x):
        return self.run(self.blocks, x)


def check(compile, model, shapes=((4, WIDTH),), **options):
    """Compares outputs, gradients and buffers with those of the model in float64."""
    reference, compiled = copy.deepcopy(model).double(), compile(model, fullgraph=True, **options)
    for shape in shapes:
        x = torch.randn(shape)
        ours = as_list(compiled(x.clone().requires_grad_(torch.is_grad_enabled())))
        theirs = as_list(reference(widened(x).requires_grad_()))
        assert [y.requires_grad for y in ours] == [y.requires_grad for y in theirs]
        assert_matches([y.detach() for y in ours], [y.detach() for y in theirs])
        if torch.is_grad_enabled():
            for outputs in (ours, theirs):
                sum(y.sin().sum() for y in outputs).backward()
            models.assert_same_gradients(model, reference)
        assert_matches([*model.buffers()], [*reference.buffers()])


def checkpointed(blocks, x):
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def under_no_grad(block, x, y):
    with torch.no_grad():
        scale = (y * block.gate).sigmoid()
    return x + y * scale


def with_constant(block, x, y):
    return x + y * torch.tensor([1.0, 2.0, 3.0] * 2)


def counting(block, x, y):
    block.total.add_(y.detach().mean(0))
    return x + y * (block.total + 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


def sliced(block, y):
    return (y * block.gate)[1:, 2:]


def second_outputs(use, make=lambda block, y: y * block.gate):
    def run(blocks, x):
        outputs = []
        for k, block in enumerate(blocks):
            x, extra = block(x)
            outputs.append(use(k, extra))
        return x, *outputs

    return {"finish": lambda block, x, y: (x + y, make(block, y)), "run": run}


def both_outputs(blocks, x):
    for block in blocks:
        x, same = block(x)
        same.mul_(2)
    return x


def normalised(block, x, y):
    return x + y * F.batch_norm(x, block.total, block.variance, training=True)


SHARED = {
    "plain": {},
    "checkpoint around": {"run": checkpointed},
    "checkpoint inside": {
        "finish": lambda _, x, y: checkpoint(torch.mul, x, y, use_reentrant=False)
    },
    "no_grad inside": {"finish": under_no_grad},
    "constant": {"finish": with_constant},
    "written buffer": {"finish": counting},
    "batch norm": {"finish": normalised},
    "slice as output": second_outputs(lambda k, x: x.sin(), sliced),
    "input as output": second_outputs(lambda k, x: x * k, lambda block, y: block.total.add_(1)),
    "output twice": {"finish": lambda _, x, y: (z := x + y, z.to(x.dtype)), "run": both_outputs},
    "custom gradient": {"finish": lambda _, x, y: x + Reversed.apply(y)},
    "view as output": {"finish": lambda _, x, y: (x + y).flatten().view(-1, WIDTH)},
    "shared weights": {"run": lambda blocks, x: in_turn([blocks[0]] * 3, x)},
}


@pytest.mark.parametrize("case", SHARED)
def test_equal_layers_share_a_trace(compile, traces, case):
    check(compile, Stack(**SHARED[case]), shapes=[(4, WIDTH)] * 2)
    assert len(traces) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("finish", [residual, counting])
def test_inference_shares_a_trace(compile, traces, mode, finish):
    model = Stack(finish)
    with mode():
        check(compile, model, shapes=[(4, WIDTH)] * 2)
    assert len(traces) == 1


def test_symbolic_sizes_share_a_trace(compile, traces):
    model = Stack(lambda _, x, y: x + y.view(x.shape[0], 2, -1).flip(1).flatten(1) / x.shape[0])
    check(compile, model, shapes=[(4, WIDTH), (5, WIDTH), (9, WIDTH)])
    assert len(traces) == 2  # one with the first size, and one with a symbol


def first_frozen(blocks, x):
    with torch.no_grad():
        x = blocks[0](x)
    return in_turn(blocks[1:], x)


def written_through_alias(blocks, x):
    for block in blocks:
        x, view = block(x)
        view.mul_(2)
    return x


def data_written_later(blocks, x):
    x = in_turn(blocks, x)
    blocks[1].down.weight.data.mul_(2)
    return x


def shared_buffer(blocks, x):
    blocks[0].total.add_(1)
    return in_turn([blocks[0], blocks[1], blocks[0]], x)


DIFFERING = {
    "constants": {"scales": (0.5, 2.0, 0.5, 2, -0.0, 0.0)},
    "gradient mode": {"run": first_frozen},
    "no gradient for some outputs": second_outputs(lambda k, x: x if k == 1 else x.detach()),
    "transposed tangents": {"run": lambda blocks, x: in_turn(blocks, x).t().contiguous()},
    "outputs that alias": {
        "finish": lambda _, x, y: (z := x + y, z[:2]),
        "run": written_through_alias,
    },
    "written input": {
        "finish": lambda _, x, y: x.add_(y.detach()),
        "run": lambda blocks, x: in_turn(blocks, x.detach() * 2) * blocks[0].gate,
    },
    "output with gaps": {"finish": lambda _, x, y: torch.cat([x, y], 1)[:, 1::2]},
    "write to an output with gaps": second_outputs(lambda k, x: x.mul_(k + 2), sliced),
    "storage around an output": second_outputs(
        lambda k, x: x.detach().as_strided((9,), (1,), 0) * x[0, 0], sliced
    ),
    "shared buffer": {"finish": counting, "run": shared_buffer},
    "data written later": {"run": data_written_later},
}


@pytest.mark.filterwarnings("error:distfuse leaves a graph")
@pytest.mark.parametrize("case", DIFFERING)
def test_what_differs_between_layers_is_kept(compile, case):
    check(compile, Stack(**DIFFERING[case]))


def test_frozen_parameters_get_no_gradient(compile, traces):
    model = Stack(scales=(0.5,) * 4)
    model.blocks[1].up.requires_grad_(False)
    check(compile, model)
    assert len(traces) == 2


def test_autocast_applies_only_to_the_layers_inside_it(compile):
    def run(blocks, x):
        with torch.autocast("cpu"):
            first = blocks[0](x)
        return first, blocks[1](x), blocks[2](x)

    model, x = Stack(lambda _, x, y: y * 2, run), torch.randn(4, WIDTH)
    ours, eager = compile(model)(x), model(x)
    assert [y.dtype for y in ours] == [torch.bfloat16, torch.float32, torch.float32]
    torch.testing.assert_close(ours[1:], eager[1:])


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpointed([f], x)])
def test_each_layer_draws_its_own_mask_and_keeps_it_for_the_gradient(compile, traces, wrap):
    def finish(block, x, y):
        return F.dropout(x + 0 * y, 0.5)

    model = Stack(finish, lambda blocks, x: [wrap(block, x) for block in blocks])
    x = torch.ones(32, WIDTH, requires_grad=True)
    outputs = compile(model)(x)
    assert len(traces) == 1
    assert len({tuple(y.flatten().tolist()) for y in outputs}) == 3
    sum(outputs).sum().backward()
    torch.testing.assert_close(x.grad, sum(outputs).detach())


def test_an_output_that_is_a_view_can_be_written_to(compile):
    model, x = Stack(**SHARED["view as output"]), torch.randn(4, WIDTH)
    torch.testing.assert_close(compile(model)(x).mul_(2), model(x) * 2)


def test_layers_that_annotate_alike_share_a_trace_and_gather_again(compile, traces, monkeypatch):
    """As with FSDP, the backward pass redoes a gather, even of a weight that a checkpoint reads."""
    gather = markers.AnnotationSpec(InChunks(0, 1), Origin("gather"), is_fsdp_gather=True)
    number, halves = markers.id_of(gather), []

    def run(blocks, x):
        gate = markers.ANNOTATE(blocks[0].gate, number)
        for block in blocks:
            x = checkpoint(lambda x, f=block: f(x) * gate, x, use_reentrant=False)
        return x

    model = Stack(lambda block, x, y: x + y * markers.ANNOTATE(block.gate, number), run)
    partition = min_cut.partition

    def recording(*arguments, **options):
        halves.extend(partition(*arguments, **options))
        raise InterruptedError

    monkeypatch.setattr(min_cut, "partition", recording)
    with pytest.raises(Exception, match="InterruptedError"):
        compile(model)(torch.randn(4, WIDTH, requires_grad=True))
    assert len(traces) == 1
    counts = [sum(x.target is markers.ANNOTATE for x in half.graph.nodes) for half in halves]
    assert counts == [3, 3]  # one for each block's gate


def test_an_assertion_in_a_layer_is_kept(compile):
    model = Stack(lambda block, x, y: x + torch.bernoulli(y.sigmoid().detach() + block.total))
    compiled = compile(model)
    compiled(torch.randn(4, WIDTH))
    model.blocks[1].total.fill_(2)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        compiled(torch.randn(4, WIDTH))


def test_a_graph_that_is_left_to_pytorch_still_runs(compile):
    def run(blocks, x):
        return checkpointed(blocks, x)[0, :2] + x.new_empty_strided((2,), (3,)).fill_(1)

    model, x = Stack(run=run), torch.randn(4, WIDTH)
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch"):
        torch.testing.assert_close(compile(model)(x), model(x))


def test_nodes_keep_their_source_lines(compile, monkeypatch):
    def lines(model):
        found, inline = [], layers.inline

        def recording(module):
            inline(module)
            traces = (x.stack_trace for x in module.graph.nodes if "mm" in x.name)
            found.extend(re.findall(r"line \d+", x)[-1] for x in traces)

        with monkeypatch.context() as patch:
            patch.setattr(layers, "inline", recording)
            torch.compiler.reset()
            compile(model)(torch.randn(4, WIDTH))
        return found

    outlined = lines(Stack())
    monkeypatch.setattr(layers, "outline", lambda module: None)
    assert outlined == lines(Stack())
    assert outlined


def _plans(compile, model, **batch):
    torch.compiler.reset()
    compiled = compile(copy.deepcopy(model), fullgraph=True)
    loss = compiled(**copy.deepcopy(batch)).loss
    if loss.requires_grad:
        loss.backward()
    return [re.sub(r"%\d+|_\d+", "", plan) for plan in compiled.plans], loss


# Otherwise Dynamo would not trace a checkpoint in which a library sets a context variable.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@pytest.mark.parametrize("use", ["checkpoints", "static cache"])
def test_llama_gets_the_plans_that_it_gets_when_each_layer_is_traced(
    compile, traces, monkeypatch, use
):
    model = models.llama(use_cache=use != "checkpoints")
    batch = models.batch_for(model, "cpu")
    if use == "checkpoints":
        model.gradient_checkpointing_enable()
    if use == "static cache":
        batch["past_key_values"] = cache = hf.StaticCache(model.config, max_cache_len=16)
        cache.early_initialization(4, 2, 8, torch.float32, "cpu")
    with torch.set_grad_enabled(use != "static cache"):
        plans, loss = _plans(compile, model, **batch)
        assert len(traces) == 1
        monkeypatch.setattr(layers, "outline", lambda module: None)
        assert plans == _plans(compile, model, **batch)[0]
        torch.testing.assert_close(loss, model(**batch).loss)


@pytest.mark.mpi
@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (1, 2)])
def test_sharded_layers_share_a_trace(traces, mesh_of, communicator, dp, tp):
    mesh, device = mesh_of(dp, tp), communicator.device
    torch.manual_seed(0)
    model, x = Stack().to(device), torch.randn(4, WIDTH).to(device).requires_grad_()
    reference = copy.deepcopy(model).cpu().double()
    df.parallelize(
        model,
        models.column_then_row(mesh, "blocks.*.up", "blocks.*.down"),
        activations={"blocks.*": mesh.sharding("tp" if tp > 1 else "dp", None)},
        fully_shard="dp",
    )
    ours, theirs = model(x).sin().sum(), reference(widened(x.detach())).sin().sum()
    assert len(traces) == 1
    for loss in (ours, theirs):
        loss.backward()
    assert_matches([ours.detach()], theirs.detach())
    models.assert_same_gradients(model, reference)

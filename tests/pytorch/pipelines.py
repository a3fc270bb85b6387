"""What the tests of pipelines share: meshes, a small Llama, and the comparison with eager."""

import copy

import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import distfuse as df
from distfuse.pytorch.parallel.parameters import gathered


def device():
    return df.Communicator.instance().device


def meshes(count, name="dp"):
    """Divides the job's ranks among `count` meshes of one axis."""
    ranks = torch.arange(df.Communicator.instance().size())
    return [df.DeviceMesh(part, names=[name]) for part in ranks.view(count, -1)]


def llama(layers=4, **options):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def tokens(rows, length=8):
    """The rows have unequal numbers of labels, and the first two have none."""
    ids = torch.randint(64, (rows, length), device=device())
    labels = ids.masked_fill(torch.rand(ids.shape, device=device()) < 0.3, -100)
    labels[: 2 * (rows > 2)] = -100
    return {"input_ids": ids, "labels": labels}


def with_reference(model, *args, **options):
    """Returns the model parallelised, and an ordinary copy."""
    reference = copy.deepcopy(model.to(device()))
    return df.parallelize(model, *args, **options), reference


def loss_of(output):
    return getattr(output, "loss", output)


def assert_same_gradients(model, reference, **tolerances):
    ours = gathered({name: x.grad for name, x in model.named_parameters()}, keep=True)
    theirs = {name: x.grad for name, x in reference.named_parameters()}
    assert_close(ours, theirs, check_device=False, **tolerances)


def assert_same_step(model, reference, *args, **kwargs):
    """Compares the loss of `forward_backward` and all gradients, which add up over calls."""
    loss, expected = model.forward_backward(*args, **kwargs), loss_of(reference(*args, **kwargs))
    expected.backward()
    assert type(loss) is torch.Tensor and not loss.requires_grad
    assert_close(loss, expected.detach())
    assert_same_gradients(model, reference)


def held(model):
    """Returns the names of the parameters of which this rank has elements."""
    named = model.named_parameters()
    return [name for name, x in named if not isinstance(x, DTensor) or x.to_local().numel()]

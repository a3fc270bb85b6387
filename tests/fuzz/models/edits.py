"""What scripts do to parameters and gradients between a backward pass and the optimiser's step.

Each is written as for one process. It takes the script, a parameter, and the module that owns it.
"""

import torch
from torch import nn

EDITS = {}


def edit(function):
    EDITS[function.__name__] = torch.no_grad()(function)
    return function


def gradient_edit(function):
    """Registers an edit that takes only a gradient, and is skipped if there is none."""
    EDITS[function.__name__] = lambda script, p, owner: p.grad is None or function(p.grad)
    return function


@edit
def manual_sgd(script, p, owner):
    for x in script.model.parameters():
        if x.grad is not None:
            x.data = x.data - 0.1 * x.grad
            x.grad = None


@edit
def assign_data(script, p, owner):
    p.data = p.data * 0.5


@edit
def assign_whole_data(script, p, owner):
    p.data = 0.3 * script.floats(*p.shape)


@edit
def copy_whole(script, p, owner):
    p.copy_(0.3 * script.floats(*p.shape))


@edit
def scale_slice(script, p, owner):
    p[1:-1].mul_(0.5)


@edit
def fill_row(script, p, owner):
    p[-1] = 0.25


@edit
def add_to_column(script, p, owner):
    p.data[..., 0] += 0.25


@edit
def copy_to_strided_slice(script, p, owner):
    p[::2] = 0.3 * script.floats(*p[::2].shape)


@edit
def scale_listed_rows(script, p, owner):
    p[[0, len(p) - 1]] *= 0.5


@edit
def write_through_mask(script, p, owner):
    p[p > 0.2] = 0.2


@edit
def write_through_flat_view(script, p, owner):
    p.view(-1)[1::3].add_(0.1)


@edit
def vector_to_parameters(script, p, owner):
    parameters = [*script.model.parameters()]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters) * 0.9, parameters)


@edit
def reset_parameters(script, p, owner):
    if hasattr(owner, "reset_parameters"):
        owner.reset_parameters()
        script.drew_parameters("reset", owner.named_parameters(recurse=False))


@edit
def init_normal(script, p, owner):
    nn.init.normal_(p, std=0.2)
    script.drew_parameters("normal", [("parameter", p)])


@edit
def load_state_dict(script, p, owner):
    state = script.full_state_dict()
    script.model.load_state_dict(
        {k: x * 0.9 if x.is_floating_point() else x for k, x in state.items()}
    )


@edit
def write_to_state_dict(script, p, owner):
    for x in owner.state_dict().values():
        if x.is_floating_point():
            x.mul_(0.9)


@edit
def freeze(script, p, owner):
    p.requires_grad_(False)
    p.grad = None


@edit
def hook_gradient(script, p, owner):
    if p.requires_grad:
        p.register_hook(lambda grad: grad.tanh() * 0.5)


@edit
def step_in_backward(script, p, owner):
    def hook(p):
        p.data.sub_(p.grad, alpha=0.1)
        p.grad = None

    if p.requires_grad:
        p.register_post_accumulate_grad_hook(hook)


@edit
def clip_norm(script, p, owner):
    script.observe("norm", nn.utils.clip_grad_norm_(script.model.parameters(), 0.05))


@edit
def clip_largest(script, p, owner):
    script.observe("largest", nn.utils.clip_grad_norm_(script.model.parameters(), 0.01, "inf"))


@edit
def clip_value(script, p, owner):
    if any(x.grad is not None for x in script.model.parameters()):
        nn.utils.clip_grad_value_(script.model.parameters(), 0.01)


@edit
def assign_gradient(script, p, owner):
    p.grad = torch.full_like(p, 0.1) if p.grad is None else p.grad + 0.1 * p


@gradient_edit
def assign_gradient_data(grad):
    grad.data = grad.data.clamp(-0.01, 0.01)


@gradient_edit
def zero_gradient_slice(grad):
    grad[1:].zero_()


@gradient_edit
def zero_gradient_column(grad):
    grad[..., -1] = 0

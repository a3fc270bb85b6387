"""Compares small modules under `parallelize` with a copy in one process in float64."""

import copy

from torch import nn

from tests.pytorch.models import assert_same_gradients
from tests.support import assert_matches, widened


class Function(nn.Module):
    def __init__(self, function, **parameters):
        super().__init__()
        self.function = function
        for name, x in parameters.items():
            setattr(self, name, nn.Parameter(x))

    def forward(self, x):
        return self.function(x, *self.parameters())


def with_reference(model, device):
    return model.to(device), copy.deepcopy(model).cpu().double()


def check_step(model, reference, x):
    ours, theirs = model(x), reference(widened(x))
    assert_matches([ours.detach()], theirs.detach())
    for y in (ours, theirs):
        y.square().sum().backward()
    assert_same_gradients(model, reference)


def rows(mesh):
    return {"input": mesh.sharding("dp", None)}

"""Modules and parameters that are added, replaced, tied, frozen or removed after `parallelize`."""

import torch
from torch import nn

from tests.fuzz.models.blocks.block import Block


class AddedLayer(Block):
    def build(self, width):
        self.more = nn.Sequential()

    def forward(self, x):
        return self.more(self.linear(x).tanh())

    def change(self, script):
        self.more.append(script.new(nn.Linear, self.width, self.width))


class RemovedLayer(Block):
    def build(self, width):
        self.more = nn.ModuleList([nn.Linear(width, width), nn.Tanh()])

    def forward(self, x):
        for layer in self.more:
            x = layer(x)
        return self.linear(x)

    def change(self, script):
        del self.more[0]


class ReplacedLayer(Block):
    def change(self, script):
        self.linear = script.new(nn.Linear, self.width, self.width)


class SwappedLayers(Block):
    def build(self, width):
        self.other = nn.Linear(width, width)

    def forward(self, x):
        return self.other(self.linear(x).tanh())

    def change(self, script):
        self.linear, self.other = self.other, self.linear


class AddedParameter(Block):
    def build(self, width):
        self.gains = nn.ParameterList()

    def forward(self, x):
        x = self.linear(x)
        for gain in self.gains:
            x = x * gain
        return x

    def change(self, script):
        self.gains.append(nn.Parameter(script.floats(self.width)))


class ParameterMadeInForward(Block):
    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(torch.full_like(self.linear.bias, 0.5))
        return self.linear(x) * self.gain


class RemovedBias(Block):
    def change(self, script):
        self.linear.bias = None


class TiedLater(Block):
    def build(self, width):
        self.other = nn.Linear(width, width)

    def forward(self, x):
        return self.other(self.linear(x).tanh())

    def change(self, script):
        self.other.weight = self.linear.weight


class UntiedLater(TiedLater):
    def build(self, width):
        super().build(width)
        self.other.weight = self.linear.weight

    def change(self, script):
        self.other.weight = nn.Parameter(self.linear.weight.detach().clone())


class UnfrozenLater(Block):
    def build(self, width):
        self.linear.requires_grad_(False)

    def change(self, script):
        self.linear.requires_grad_(True)


class LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base, self.down, self.up = None, nn.Linear(width, 2), nn.Linear(2, width)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Adapter(Block):
    def change(self, script):
        adapter = script.new(LowRank, self.width)
        adapter.base, self.linear = self.linear.requires_grad_(False), adapter


class ParameterInList(Block):
    """`forward` reaches a parameter through a plain container that was filled by `change`."""

    def build(self, width):
        self.borrowed = []

    def forward(self, x):
        return self.linear(x) + sum(weight.mean(0) for weight in self.borrowed)

    def change(self, script):
        self.borrowed.append(self.linear.weight)

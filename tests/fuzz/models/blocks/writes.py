"""`forward` writes to attributes, containers, buffers and parameters, and later calls read them."""

import collections
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fuzz.models.blocks.block import Block

CALLS = 0


class Counter(Block):
    def build(self, width):
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) / self.calls


class FieldOfObject(Block):
    def build(self, width):
        self.state = types.SimpleNamespace(scale=1.0, tokens=0)

    def forward(self, x):
        self.state.scale *= 0.9
        self.state.tokens += x.shape[0] * x.shape[1]
        return self.linear(x) * self.state.scale


class GlobalCounter(Block):
    def build(self, width):
        global CALLS
        CALLS = 0

    def forward(self, x):
        global CALLS
        CALLS += 1
        return self.linear(x) + CALLS % 2

    def elsewhere(self):
        return CALLS


class ClosureCell(Block):
    def build(self, width):
        total = 0

        def add(x):
            nonlocal total
            total = total + x.detach().mean()
            return total

        self.add, self.total = add, lambda: total

    def forward(self, x):
        return self.linear(x) + self.add(x)

    def elsewhere(self):
        return self.total()


class History(Block):
    def build(self, width):
        self.means = collections.deque(maxlen=1)

    def forward(self, x):
        y = self.linear(x) - sum(self.means)
        self.means.append(y.detach().mean((0, 1)))
        return y


class Statistics(Block):
    def build(self, width):
        self.latest, self.log = {}, []

    def forward(self, x):
        y = self.linear(x)
        self.latest["activation"], self.latest["shape"] = y.detach(), tuple(y.shape)
        self.log.append(y.detach().norm())
        return y.tanh()


class AuxiliaryLoss(Block):
    def forward(self, x):
        y = self.linear(x)
        self.auxiliary = y.square().mean() + self.linear.weight.square().sum()
        return y.tanh()

    def penalty(self):
        return vars(self).pop("auxiliary", 0)


class CarriedActivation(Block):
    def build(self, width):
        self.memory = None

    def forward(self, x):
        y = self.linear(x if self.memory is None else x + self.memory.mean((0, 1))).tanh()
        self.memory = y.detach()
        return y


class GrowingTable(Block):
    """A table is remade for a longer input, as rotary embeddings often are."""

    def build(self, width):
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.table is None or len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1], device=x.device).cos()[:, None]
        return self.linear(x) + self.table[: x.shape[1]]


class BufferInPlace(Block):
    def build(self, width):
        self.mean = nn.Buffer(torch.zeros(width))

    def forward(self, x):
        y = self.linear(x) - self.mean
        if self.training:
            self.mean.mul_(0.5).add_(y.detach().mean((0, 1)))
        return y + 2 * self.mean


class BufferAssigned(Block):
    def build(self, width):
        self.mean = nn.Buffer(torch.zeros(width))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean((0, 1))
        return self.linear(x) * self.mean


class BufferData(Block):
    def build(self, width):
        self.shift = nn.Buffer(torch.ones(width))

    def forward(self, x):
        self.shift.data = self.shift + x.detach().mean()
        return self.linear(x) + self.shift


class Queue(Block):
    def build(self, width):
        self.queue, self.position = nn.Buffer(torch.zeros(3, width)), nn.Buffer(torch.tensor(0))

    def forward(self, x):
        y, position = self.linear(x) + self.queue.sum(0), int(self.position)
        self.queue[position] = y.detach().mean((0, 1))
        self.position.fill_((position + 1) % 3)
        return y


class BufferThroughViews(Block):
    def build(self, width):
        self.sums = nn.Buffer(torch.zeros(2, width))

    def forward(self, x):
        first, second = self.sums.unbind()
        first += x.detach().mean((0, 1))
        self.sums.T[1::2].mul_(0.5)
        second.sub_(first)
        return self.linear(x) + self.sums.sum(0) + second


class SharedBuffer(Block):
    def build(self, width):
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.count += 1
        return self.linear(x) + getattr(self.linear, "count", 0)

    def change(self, script):
        self.linear.register_buffer("count", self.count)


class PlainTensorInPlace(Block):
    def build(self, width):
        self.total = torch.ones(width)

    def forward(self, x):
        self.total += x.detach().mean((0, 1))
        return self.linear(x) + self.total


class WeightInPlace(Block):
    excludes = ("two_calls",)

    def forward(self, x):
        with torch.no_grad():
            self.linear.weight.mul_(0.9)
            self.linear.bias[1:3] += 0.1
        return self.linear(x)


class WeightDataInPlace(Block):
    def forward(self, x):
        self.linear.weight.data.clamp_(-0.2, 0.2)
        return self.linear(x)


class WeightData(Block):
    def forward(self, x):
        self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 0.4)
        return self.linear(x)


class NewParameter(Block):
    """The usual moving average of a VQ-VAE's codebook."""

    def build(self, width):
        self.code = nn.Parameter(torch.ones(width))

    def forward(self, x):
        self.code = nn.Parameter(0.5 * self.code + x.detach().mean((0, 1)))
        return self.linear(x) * self.code


class InitialisedFromData(Block):
    def build(self, width):
        self.is_initialised = False

    def forward(self, x):
        if not self.is_initialised:
            self.linear.bias.data.copy_(-x.detach().mean((0, 1)))
            self.is_initialised = True
        return self.linear(x)


class MaxNormEmbedding(Block):
    excludes = ("two_calls",)

    def build(self, width):
        self.table = nn.Embedding(12, width, max_norm=1.0)

    def forward(self, x):
        return self.linear(x) + self.table(torch.arange(x.shape[1], device=x.device))


class CountsUnderCheckpoint(Block):
    excludes = ("autocast",)

    def build(self, width):
        self.counts = nn.Buffer(torch.zeros(width))

    def route(self, x):
        scores = self.linear(x).softmax(-1)
        with torch.no_grad():
            self.counts.add_(F.one_hot(scores.argmax(-1), self.width).sum((0, 1)))
        return scores.square()

    def forward(self, x):
        return checkpoint(self.route, x, use_reentrant=False)


class ActivationThroughViews(Block):
    def forward(self, x):
        y = self.linear(x).clone()
        y[:, 0] = 0.5
        y.transpose(0, 2)[1::2].mul_(2)
        y[-1, :, :2] += x[0, :, :2]
        return y

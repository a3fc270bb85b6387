"""`forward` reads Python values that change between steps, so that a stale capture shows."""

import enum
import types
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tests.fuzz.models.blocks.block import Block

TEMPERATURE = 1.0


class Config(Block):
    def build(self, width):
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))

    def forward(self, x):
        return self.linear(x) * self.config.inner.scale

    def change(self, script):
        self.config.inner.scale *= 0.6


class Pooling(enum.Enum):
    MEAN = enum.auto()
    FIRST = enum.auto()


@dataclass
class Settings:
    pooling: Pooling = Pooling.MEAN

    @property
    def averages(self):
        return self.pooling is Pooling.MEAN


class ConfigProperty(Block):
    def build(self, width):
        self.settings = Settings()

    def forward(self, x):
        return self.linear(x) + (x.mean(1, keepdim=True) if self.settings.averages else x[:, :1])

    def change(self, script):
        self.settings.pooling = Pooling.FIRST if self.settings.averages else Pooling.MEAN


class OptionalAttribute(Block):
    def forward(self, x):
        return self.linear(x) + getattr(self, "shift", 0)

    def change(self, script):
        if vars(self).pop("shift", None) is None:
            self.shift = 2


class Global(Block):
    def build(self, width):
        global TEMPERATURE
        TEMPERATURE = 1.0

    def forward(self, x):
        return (self.linear(x) / TEMPERATURE).softmax(-1)

    def change(self, script):
        global TEMPERATURE
        TEMPERATURE /= 2


class ClassAttribute(Block):
    def build(self, width):
        ClassAttribute.power = 1

    def forward(self, x):
        return self.linear(x).sigmoid() ** self.power

    def change(self, script):
        ClassAttribute.power += 1


class Closure(Block):
    def build(self, width):
        scale = 1.0

        def halve():
            nonlocal scale
            scale /= 2

        self.scaled, self.halve = lambda x: x * scale, halve

    def forward(self, x):
        return self.scaled(self.linear(x))

    def change(self, script):
        self.halve()


class SwappedFunction(Block):
    def build(self, width):
        self.activation = torch.sin

    def forward(self, x):
        return self.activation(self.linear(x))

    def change(self, script):
        self.activation = torch.sigmoid if self.activation is torch.sin else torch.sin


class PatchedMethod(Block):
    def build(self, width):
        self.activation = nn.Sigmoid()

    def forward(self, x):
        return self.activation(self.linear(x))

    def change(self, script):
        self.activation.forward = types.MethodType(lambda _, x: x.cos(), self.activation)


class WrappedForward(Block):
    def change(self, script):
        inner = self.linear.forward
        self.linear.forward = lambda x: inner(x) + x


class SetMember(Block):
    def build(self, width):
        self.enabled = set()

    def forward(self, x):
        return self.linear(x) + x if "residual" in self.enabled else self.linear(x)

    def change(self, script):
        self.enabled ^= {"residual"}


class DictOrder(Block):
    def build(self, width):
        self.stages = {"sin": torch.sin, "sigmoid": torch.sigmoid}

    def forward(self, x):
        x = self.linear(x)
        for stage in self.stages.values():
            x = stage(x)
        return x

    def change(self, script):
        first = next(iter(self.stages))
        self.stages[first] = self.stages.pop(first)


class ListOfIndices(Block):
    def build(self, width):
        self.order = [*range(width)]

    def forward(self, x):
        return self.linear(x)[..., self.order]

    def change(self, script):
        self.order.append(self.order.pop(0))


class NumpyArray(Block):
    def build(self, width):
        self.scales = np.ones(width, np.float32)

    def forward(self, x):
        return self.linear(x) * torch.tensor(self.scales, device=x.device)

    def change(self, script):
        self.scales[::2] *= 0.5


class FloatOfTensor(Block):
    def build(self, width):
        self.scale = torch.tensor(1.0)

    def forward(self, x):
        return self.linear(x) * float(self.scale)

    def change(self, script):
        self.scale.mul_(0.5)


class ReplacedBuffer(Block):
    def build(self, width):
        self.shift = nn.Buffer(torch.zeros(width))

    def forward(self, x):
        return (self.linear(x) + self.shift).tanh()

    def change(self, script):
        self.shift = script.floats(self.width)


class SubmoduleInEval(Block):
    """Fine-tuning often freezes a norm's statistics by overriding `train`."""

    def build(self, width):
        self.norm, self.is_frozen = nn.BatchNorm1d(width), False

    def train(self, mode=True):
        super().train(mode)
        self.norm.train(mode and not self.is_frozen)
        return self

    def forward(self, x):
        return self.norm(self.linear(x).flatten(0, 1)).view(x.shape)

    def change(self, script):
        self.is_frozen = not self.is_frozen


class BranchOnMode(Block):
    def forward(self, x):
        return self.linear(x) * (1 if self.training else 0.5) + (not torch.is_grad_enabled())


class BranchOnShape(Block):
    def forward(self, x):
        y = self.linear(x) / x.shape[1] ** 0.5
        return y.flip(1) if x.shape[1] % 2 else y + len(x)


class BranchOnParameter(Block):
    """Asks a parameter what it is, which a stand-in must answer as the parameter would."""

    def forward(self, x):
        weight = next(self.parameters())
        is_trained = isinstance(weight, nn.Parameter) and weight.requires_grad
        y = self.linear(x.to(weight.device, weight.dtype)) * self.width**2 / weight.numel()
        return y.tanh() if is_trained else y

    def change(self, script):
        self.linear.weight.requires_grad_(not self.linear.weight.requires_grad)

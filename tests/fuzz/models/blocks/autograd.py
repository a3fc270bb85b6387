"""Checkpoints, custom autograd functions, and regions with other autograd or autocast modes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fuzz.models.blocks.block import Block


class Checkpoint(Block):
    def forward(self, x):
        return checkpoint(lambda x: self.linear(x).sin(), x, use_reentrant=False)


class ReentrantCheckpoint(Block):
    excludes = ("functional_gradients",)

    def build(self, width):
        self.inner = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, x):
        return checkpoint(self.inner, self.linear(x), use_reentrant=True)


class CheckpointSwitchedOn(Block):
    def build(self, width):
        self.recomputes = False

    def forward(self, x):
        y = checkpoint(self.linear, x, use_reentrant=False) if self.recomputes else self.linear(x)
        return y.tanh()

    def change(self, script):
        self.recomputes = not self.recomputes


class BatchNormUnderCheckpoint(Block):
    """Its statistics are the same whether or not the recomputation updates them again."""

    excludes = ("two_calls",)

    def build(self, width):
        self.mean, self.variance = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def normalised(self, x):
        y = self.linear(x).mT
        return F.batch_norm(y, self.mean, self.variance, training=self.training, momentum=1.0).mT

    def forward(self, x):
        return checkpoint(self.normalised, x, use_reentrant=False)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class GradientReversal(Block):
    def build(self, width):
        self.strength = 0.5

    def forward(self, x):
        return Reverse.apply(self.linear(x), self.strength).tanh()

    def change(self, script):
        self.strength += 0.5


class SurrogateMatmul(torch.autograd.Function):
    """Its backward pass is not the derivative of its forward pass, so ignoring it shows."""

    @staticmethod
    def forward(x, weight):
        return x @ weight.T

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight.sin(), 2 * grad.flatten(0, 1).T @ x.flatten(0, 1).to(grad.dtype)


class FunctionOfWeight(Block):
    def forward(self, x):
        return SurrogateMatmul.apply(x, self.linear.weight)


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        positive = x > 0
        ctx.mark_non_differentiable(positive)
        return x.clone(), positive

    @staticmethod
    def backward(ctx, grad, _):
        return grad / (1 + grad.norm().item())


class FunctionReadsGradient(Block):
    def forward(self, x):
        y, positive = NormalisedGradient.apply(self.linear(x))
        return y * y * positive


class NoGradRegion(Block):
    def forward(self, x):
        with torch.no_grad():
            target = self.linear(x.flip(1))
        return self.linear(x) * target


class StraightThrough(Block):
    def forward(self, x):
        y = self.linear(x)
        return y + (y.sin() - y).detach()


class AutocastSwitchedOff(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.linear(x.to(self.linear.weight.dtype))

"""Branches and shapes that depend on data, and other code that Dynamo leaves to Python."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fuzz.models.blocks.block import Block

ROUNDING_DECIDES = ("autocast",)


@torch.compiler.disable
def in_python(function, *args):
    return function(*args)


class BranchOnData(Block):
    excludes = ROUNDING_DECIDES

    def forward(self, x):
        y = self.linear(x)
        return y.sin() if y.sum() > 0 else y + x


class CheckForNan(Block):
    def forward(self, x):
        y = self.linear(x)
        if not y.isfinite().all():
            raise ValueError("The activations have overflowed.")
        return y * x


class Item(Block):
    def forward(self, x):
        y = self.linear(x)
        self.largest = y.abs().max().item()
        return y / (1 + self.largest)


class ItemOfWeight(Block):
    def forward(self, x):
        return self.linear(x) / (1 + self.linear.weight.norm().item())


class ToList(Block):
    excludes = ROUNDING_DECIDES

    def forward(self, x):
        y = self.linear(x)
        self.order = y.sum((0, 1)).argsort().tolist()
        return y[..., self.order]


class ThroughNumpy(Block):
    def forward(self, x):
        y = self.linear(x)
        means = y.detach().cpu().double().numpy().mean(0)
        return y - 0.5 * torch.from_numpy(means).to(y)


class BooleanMask(Block):
    excludes = ROUNDING_DECIDES

    def forward(self, x):
        chosen, y = x[..., 0] > x[..., 1], x.clone()
        y[chosen] = self.linear(x[chosen])
        return y


class LengthFromData(Block):
    excludes = ROUNDING_DECIDES

    def forward(self, x):
        kept = 1 + int(self.linear(x).sum((0, 2)).argmax())
        return F.pad(self.linear(x[:, :kept]), (0, 0, 0, x.shape[1] - kept)) + x


class RoutedExperts(Block):
    excludes = ROUNDING_DECIDES

    def build(self, width):
        self.linear = nn.Linear(width, 2)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.linear(tokens).softmax(-1).max(-1)
        y = torch.zeros_like(tokens)
        for index in chosen.unique().tolist():
            (rows,) = torch.where(chosen == index)
            y.index_add_(0, rows, self.experts[index](tokens[rows]) * weights[rows, None])
        return y.view(x.shape)


class WhileLoop(Block):
    excludes = ROUNDING_DECIDES

    def forward(self, x):
        y, self.halvings = self.linear(x), 0
        while y.abs().max() > 0.4 and self.halvings < 4:
            y, self.halvings = y / 2, self.halvings + 1
        return y


class EarlyExit(Block):
    excludes = ROUNDING_DECIDES

    def forward(self, x):
        for _ in range(3):
            x = self.linear(x).tanh()
            if x.mean() > 0:
                break
        return x


class WeightInPython(Block):
    def forward(self, x):
        return in_python(F.linear, x.sin(), self.linear.weight).tanh()


class SubmoduleInPython(Block):
    def forward(self, x):
        return in_python(self.linear, x.sin()) + x


class WeightWrittenInPython(Block):
    def forward(self, x):
        in_python(lambda: self.linear.bias.data[1:].mul_(0.5))
        return self.linear(x)


class ViewWrittenAfterBreak(Block):
    def forward(self, x):
        y = self.linear(x).clone()
        part = y[:, 1:]
        torch._dynamo.graph_break()
        part.mul_(2)
        return y


class BaseWrittenAfterBreak(Block):
    def forward(self, x):
        y = self.linear(x).clone()
        turned = y.transpose(0, 1)
        torch._dynamo.graph_break()
        y += 1
        return turned.transpose(0, 1) * x


class ViewWrittenInPython(Block):
    def forward(self, x):
        y = self.linear(x).clone()
        in_python(lambda part: part[..., ::2].zero_(), y[-1])
        return y + x


class BufferViewAcrossBreak(Block):
    def build(self, width):
        self.sums = nn.Buffer(torch.zeros(2, width))

    def forward(self, x):
        row, y = self.sums[1], self.linear(x)
        torch._dynamo.graph_break()
        row += y.detach().mean((0, 1))
        return y + self.sums.sum(0)


class BreakUnderNoGrad(Block):
    def forward(self, x):
        with torch.no_grad():
            scale = self.linear(x)
            scale = scale - scale.mean().item()
        return self.linear(x) * scale


class BreakUnderCheckpoint(Block):
    def scaled(self, x):
        y = self.linear(x)
        return (y / (1 + y.abs().mean().item())).sin()

    def forward(self, x):
        return checkpoint(self.scaled, x, use_reentrant=False)


class CaughtError(Block):
    def forward(self, x):
        y = self.linear(x)
        try:
            if y.isfinite().all():
                raise LookupError
        except LookupError:
            y = y.cos()
        return y

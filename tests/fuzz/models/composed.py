"""Models that are composed of blocks. They differ in what `forward` takes, writes and returns."""

from collections import namedtuple
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz.models.blocks import BLOCKS

VOCABULARY = 11


class Features(nn.Module):
    """Takes and returns one tensor. A script uses the methods beside `forward` to drive it."""

    writes_arguments = False

    def __init__(self, blocks, width, loops):
        super().__init__()
        self.width, self.loops = width, loops
        self.blocks = nn.ModuleList(BLOCKS[name](width) for name in blocks)

    def body(self, x):
        """Dynamo resumes after a graph break in straight code, but gives up a frame that loops."""
        if self.loops:
            for block in self.blocks:
                x = block(x)
            return x
        x = self.blocks[0](x)
        x = self.blocks[1](x) if len(self.blocks) > 1 else x
        return self.blocks[2](x) if len(self.blocks) > 2 else x

    def forward(self, x):
        return self.body(x)

    def features(self, script, step):
        return script.floats(step.rows, step.length, self.width)

    def arguments(self, script, step):
        return {"x": self.features(script, step)}


class InputGradient(Features):
    def arguments(self, script, step):
        return {"x": self.features(script, step).requires_grad_()}


class StridedInput(Features):
    def arguments(self, script, step):
        return {
            "x": script.floats(step.length, step.rows, 2 * self.width).transpose(0, 1)[..., ::2]
        }


class Tokens(Features):
    def __init__(self, blocks, width, loops):
        super().__init__(blocks, width, loops)
        self.embedding = nn.Embedding(VOCABULARY, width, padding_idx=0)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens, labels):
        logits = self.head(self.body(self.embedding(tokens)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}

    def arguments(self, script, step):
        tokens, labels = (script.integers(VOCABULARY, step.rows, step.length) for _ in range(2))
        labels[0, 1:] = -100
        return {"tokens": tokens, "labels": labels}


class TiedTokens(Tokens):
    def __init__(self, blocks, width, loops):
        super().__init__(blocks, width, loops)
        self.head.weight = self.embedding.weight


@dataclass
class Encoded:
    hidden: torch.Tensor
    pooled: torch.Tensor
    length: int


class OptionalArguments(Features):
    def forward(self, x, mask=None, *, scale=1.0):
        y = self.body(x) * scale
        y = y if mask is None else y.masked_fill(mask[..., None], 0)
        return Encoded(y, y.mean(1), y.shape[1])

    def arguments(self, script, step):
        mask = None if script.changes == 1 else script.integers(2, step.rows, step.length).bool()
        return {"x": self.features(script, step), "mask": mask, "scale": 1 / (1 + script.changes)}


Aliases = namedtuple("Aliases", ["hidden", "first", "again", "given"])


class ReturnsAliases(Features):
    def forward(self, x):
        y = self.body(x)
        return Aliases(y, y[:, 0], y, x)


class WritesArguments(Features):
    writes_arguments = True

    def forward(self, x, total):
        x[:, 0] *= 0.5
        y = self.body(x)
        total += y.detach().sum(1)
        return y

    def arguments(self, script, step):
        return {"x": self.features(script, step), "total": script.floats(step.rows, self.width)}


class SameArgumentTwice(Features):
    """The arguments are one tensor until the first change."""

    writes_arguments = True

    def forward(self, x, y):
        x.add_(1)
        return self.body(x * y)

    def arguments(self, script, step):
        x = self.features(script, step)
        return {"x": x, "y": x.clone() if script.changes == 1 else x}


class OverlappingArguments(SameArgumentTwice):
    """The arguments overlap from the first change."""

    def arguments(self, script, step):
        base = script.floats(step.rows, step.length + 1, self.width)
        return {"x": base[:, 1:], "y": (base if script.changes == 1 else base.clone())[:, :-1]}


class ContainerArguments(Features):
    writes_arguments = True

    def forward(self, batch, notes):
        batch["hidden"] = self.body(batch.pop("x"))
        notes.append(batch["hidden"].detach().mean())
        return batch["hidden"] * batch["weights"][0]

    def arguments(self, script, step):
        weights = [script.floats(self.width)]
        return {"batch": {"x": self.features(script, step), "weights": weights}, "notes": []}


class Recurrent(Features):
    """The script passes a result back in, as truncated backpropagation through time does."""

    def forward(self, x, state):
        y = self.body(x + state.mean(0))
        return y, y[:, -1].tanh()

    def arguments(self, script, step):
        result = script.result
        state = script.floats(step.rows, self.width) if result is None else result[1].detach()
        return {"x": self.features(script, step), "state": state}


class CacheArgument(Features):
    """Each call writes one position of a cache that the script keeps."""

    writes_arguments = True

    def forward(self, x, cache, position):
        y = self.body(x)
        cache[:, position] = y.detach().mean(0)[:2]
        return y + cache.sum((0, 1))

    def arguments(self, script, step):
        before = script.arguments or {"cache": script.floats(2, 5, self.width), "position": 0}
        position = (before["position"] + 1) % 5
        return {"x": self.features(script, step), "cache": before["cache"], "position": position}


MODELS = {name: x for name, x in vars().items() if isinstance(x, type) and issubclass(x, Features)}


class Composed:
    """Drives a composed model for a script. `families.Transformer` has the same methods."""

    def __init__(self, case):
        self.model = MODELS[case.model](case.blocks, **case.options)

    def arguments(self, script, step):
        return self.model.arguments(script, step)

    def call(self, script, arguments):
        """The first argument goes by position, and the others by name."""
        (_, first), *others = arguments.items()
        return self.model(first, **dict(others))

    def call_part(self, script, step):
        return self.model.blocks[-1](self.model.features(script, step))

    def change(self, script):
        for block in self.model.blocks:
            block.change(script)

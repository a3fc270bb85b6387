"""Random numbers. Python's and NumPy's must be eager's; `comparing` judges PyTorch's."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.fuzz.models.blocks.block import Block, RandomBlock


class StochasticDepth(Block):
    def forward(self, x):
        return x if random.random() < 0.5 else x + self.linear(x)


class RandomScale(Block):
    def forward(self, x):
        return self.linear(x) * random.uniform(0.5, 1.5)


class RandomRoll(Block):
    def forward(self, x):
        return self.linear(x).roll(random.randint(0, 2), 1)


class RandomChoice(Block):
    def forward(self, x):
        return random.choice([torch.sin, torch.sigmoid])(self.linear(x))


class OwnPythonGenerator(Block):
    def build(self, width):
        self.generator = random.Random(width)

    def forward(self, x):
        return self.linear(x) + self.generator.random()

    def elsewhere(self):
        return self.generator.getstate()[1][-1]


class NumpyMixup(Block):
    def forward(self, x):
        share = float(np.random.rand())
        return self.linear(share * x + (1 - share) * x.flip(0))


class Dropout(RandomBlock):
    def build(self, width):
        self.p = 0.5

    def forward(self, x):
        y = self.linear(x).sigmoid()
        return self.dropped(y, F.dropout(y, self.p), self.p) if self.training else y

    def change(self, script):
        self.p = 0.4


class DropoutUnderCheckpoint(RandomBlock):
    def forward(self, x):
        y = self.linear(x).sigmoid()
        squares = checkpoint(lambda y: F.dropout(y, 0.5).square(), y, use_reentrant=False)
        return self.dropped(y.square(), squares, 0.75)


class DropoutUnderReentrantCheckpoint(RandomBlock):
    excludes = ("functional_gradients",)

    def forward(self, x):
        y = self.linear(x).sigmoid()
        return self.dropped(y, checkpoint(F.dropout, y, 0.5, use_reentrant=True), 0.5)


class Noise(RandomBlock):
    def forward(self, x):
        return self.linear(x) * self.drawn(torch.randn_like(x)) + self.drawn(torch.randn_like(x))


class Seeded(RandomBlock):
    def build(self, width):
        self.seed = 5

    def forward(self, x):
        torch.manual_seed(self.seed)
        return self.linear(x) + self.drawn(torch.randn(x.shape, device=x.device))

    def change(self, script):
        self.seed += 1


class Forked(RandomBlock):
    def forward(self, x):
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            first = self.drawn(torch.rand(x.shape, device=x.device))
        return self.linear(x) * first + self.drawn(torch.rand(x.shape, device=x.device))


class ForkedWithAnotherDistribution(RandomBlock):
    def forward(self, x):
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            uniform = self.drawn(torch.rand(x.shape, device=x.device))
        return self.linear(x) * uniform + self.drawn(torch.randn(x.shape, device=x.device))


class OwnGenerator(RandomBlock):
    def build(self, width):
        self.generator = torch.Generator().manual_seed(width)

    def forward(self, x):
        return self.linear(x) + self.drawn(torch.randn(x.shape, generator=self.generator)).to(x)

    def change(self, script):
        self.generator.manual_seed(self.width)


class LayerDrop(RandomBlock):
    def forward(self, x):
        return x if self.drawn(torch.rand([])) < 0.5 else x + self.linear(x)

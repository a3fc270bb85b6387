"""Ordinary layers, which give the shardings something to propagate through."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz.models.blocks.block import Block


class Dense(Block):
    pass


class Mlp(Block):
    def build(self, width):
        self.up, self.down = nn.Linear(width, 10), nn.Linear(10, width, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))  # `linear` gets no gradient


class Gated(Block):
    def build(self, width):
        self.packed = nn.Linear(width, 2 * width)

    def forward(self, x):
        gate, up = self.packed(x).chunk(2, -1)
        return self.linear(F.silu(gate) * up)


class LayerNorm(Block):
    def build(self, width):
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.linear(x))


class BatchNorm(Block):
    def build(self, width):
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(self.linear(x).transpose(1, 2)).transpose(1, 2)


class Attention(Block):
    def build(self, width):
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = (y.view(rows, length, 2, -1).transpose(1, 2) for y in self.qkv(x).split(width, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.linear(y.transpose(1, 2).reshape(x.shape))


class Convolution(Block):
    def build(self, width):
        self.linear = nn.Conv1d(width, width, 3, padding=1)

    def forward(self, x):
        return self.linear(x.mT).mT.sigmoid()


class Positions(Block):
    def build(self, width):
        self.table = nn.Embedding(12, width)

    def forward(self, x):
        return self.linear(x + self.table(torch.arange(x.shape[1], device=x.device)))


class Flattened(Block):
    def forward(self, x):
        return self.linear(x.flatten(0, 1)).softmax(0).view(x.shape)


class Shifted(Block):
    def forward(self, x):
        return torch.cat([x[:, :1], self.linear(x[:, :-1])], 1)


class AppliedTwice(Block):
    def forward(self, x):
        return self.linear(self.linear(x).tanh())


class Identity(Block):
    """Shrinking puts this in a block's place."""

    def build(self, width):
        del self.linear

    def forward(self, x):
        return x

"""What a script expects of a block."""

from torch import nn


class Block(nn.Module):
    excludes = ()  # the modes of steps that eager refuses, or in which rounding decides a branch

    def __init__(self, width):
        super().__init__()
        self.width, self.linear = width, nn.Linear(width, width)
        self.build(width)

    def build(self, width):
        """Adds what the block needs beside `linear`. Only parameters may start out random."""

    def forward(self, x):
        return self.linear(x).tanh()

    def change(self, script):
        """Runs between two steps, at most twice."""

    def penalty(self):
        """Returns what the script adds to the loss."""
        return 0

    def elsewhere(self):
        """Returns the state that is compared although it is no attribute."""


class RandomBlock(Block):
    """Draws from PyTorch's generators, whose numbers differ from ours.

    The run under test notes its draws, and the reference runs replay them.
    """

    def __init__(self, width):
        super().__init__(width)
        self.draws, self.replay = [], None

    def drawn(self, x):
        if self.replay is not None:
            return self.replay().to(x)
        self.draws.append(x.detach())
        return x

    def dropped(self, x, y, p):
        """Takes dropout's operand, which has no zeros, and its result."""
        mask = self.drawn(y != 0)
        return y if self.replay is None else x * mask / (1 - p)

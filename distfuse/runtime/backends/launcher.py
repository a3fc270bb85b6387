"""What a backend makes of a kernel."""

from typing import Protocol

import torch

KernelArgument = torch.Tensor | int | float | bool


class Launcher(Protocol):
    """Runs one kernel on a grid. A grid with a 0 in it does nothing.

    There is one argument for each code of the kernel's signature. A tensor stands for its
    `data_ptr()`, and the kernel may touch it from there to its last element.
    """

    def __call__(
        self, grid_x: int, grid_y: int, grid_z: int, /, *arguments: KernelArgument
    ) -> None: ...

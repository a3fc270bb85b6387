"""What a backend makes of a kernel."""

from typing import Protocol

import torch

# For a tensor map: the tensor, an offset in it, the extents from the fastest axis up, and the
# strides of all but that one. All count elements.
Mapped = tuple[torch.Tensor, int, tuple[int, ...], tuple[int, ...]]
KernelArgument = torch.Tensor | int | float | bool | Mapped


class Launcher(Protocol):
    """Runs one kernel on a grid. A grid with a 0 in it does nothing.

    There is one argument for each code of the kernel's signature. A tensor stands for its
    `data_ptr()`, and the kernel may touch it from there to its last element.
    """

    def __call__(
        self, grid_x: int, grid_y: int, grid_z: int, /, *arguments: KernelArgument
    ) -> None: ...

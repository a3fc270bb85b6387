"""The grouped matmul as a dense one for each group, masked by the groups' positions."""

import torch


def grouped_mm(left, right, offsets):
    """Is differentiable. Nothing outside a group reaches its result, not even a NaN."""
    if left.ndim == 3:
        return grouped_mm(right.mT, left.mT, offsets).mT
    positions = torch.arange(left.shape[right.ndim == 2], device=left.device)
    is_before = positions < offsets[:, None]
    inside = (is_before & (is_before.cumsum(0) == 1))[:, :, None]  # [G, positions, 1]
    if right.ndim == 3:
        return torch.where(inside, torch.where(inside, left, 0) @ right, 0).sum(0)
    return torch.where(inside.mT, left, 0) @ torch.where(inside, right, 0)

"""Indexes the time axis of a batch of clips, with other indices for each clip."""

import torch
from torch import Tensor


def select_frames(values: Tensor, times: Tensor) -> Tensor:
    """Returns the frames at `times`.

    Args:
        values: Shape (batch, time, *item).
        times: Indices of shape (batch, *selection).

    Returns:
        Shape (batch, *selection, *item).
    """
    rows = _compute_rows(values, times)
    return values.flatten(0, 1).index_select(0, rows).unflatten(0, times.shape)


def replace_frames(values: Tensor, times: Tensor, replacements: Tensor) -> Tensor:
    """Returns a copy of `values` with other frames at `times`.

    Args:
        values: Shape (batch, time, *item).
        times: Indices of shape (batch, count), which are distinct within a clip.
        replacements: Shape (batch * count, *item).
    """
    rows = _compute_rows(values, times)
    return values.flatten(0, 1).index_copy(0, rows, replacements).view_as(values)


def _compute_rows(values: Tensor, times: Tensor) -> Tensor:
    batch_size, frame_count = values.shape[:2]
    first_rows = frame_count * torch.arange(batch_size, device=times.device)
    return (first_rows[:, None] + times.reshape(batch_size, -1)).flatten()

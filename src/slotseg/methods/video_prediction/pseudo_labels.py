"""Label maps from a segmentation model for a sample of the training frames."""

from typing import NamedTuple

import numpy as np
import torch

from slotseg.core.hardware import Hardware
from slotseg.core.progress import track_progress
from slotseg.core.types import to_image_tensor
from slotseg.io.cache import ArrayCache, hash_value
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.video_prediction.dataset import PackedClips

_CPU_BATCH_SIZE = 2
_GPU_BATCH_SIZE = 64


class FrameLabels(NamedTuple):
    """The labelled frames of a `PackedClips`."""

    rows: np.ndarray
    """Their rows in the packed array, ascending."""
    labels: np.ndarray
    """uint8 of shape (count, size, size). Only the equality of two labels has a meaning."""

    def find_in_windows(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Finds the first labelled frame in each window.

        Args:
            starts: The first row of each window.
            length: The number of frames in a window.

        Returns:
            The frame's index within its window, or -1 if the window has none, and its labels.
        """
        indices = np.searchsorted(self.rows, starts).clip(max=len(self.rows) - 1)
        times = self.rows[indices] - starts
        return np.where((times >= 0) & (times < length), times, -1), self.labels[indices]


def label_frames(
    packed: PackedClips, count: int, segmenter: Segmenter, hardware: Hardware
) -> FrameLabels:
    """Segments one random frame from each of `count` equal parts of the clips, with a cache.

    Args:
        packed: The clips.
        count: The number of frames to label, at most the number of frames.
        segmenter: The model whose masks are the labels.
        hardware: The device of `segmenter`.
    """
    all_rows = packed.list_window_starts(length=1, stride=1)
    edges = np.linspace(0, len(all_rows), count + 1).astype(int)
    rows = all_rows[np.random.default_rng(0).integers(edges[:-1], edges[1:])]
    cache = ArrayCache("frame-labels")
    key = hash_value([[span.digest for span in packed.spans], count, segmenter.identity])
    if cache.get(key) is None:
        batch_size = _CPU_BATCH_SIZE if hardware.device.type == "cpu" else _GPU_BATCH_SIZE
        starts = range(0, count, batch_size)
        label_maps = (
            labels
            for start in track_progress(starts, "Labelling frames", len(starts))
            for labels in _segment_frames(
                packed.frames[rows[start : start + batch_size]], segmenter, hardware
            )
        )
        cache.put_rows(key, label_maps, count, packed.frames.shape[1:3])
    return FrameLabels(rows, cache.require_array(key))


@torch.inference_mode()
def _segment_frames(frames: np.ndarray, segmenter: Segmenter, hardware: Hardware) -> np.ndarray:
    masks = segmenter(to_image_tensor(frames).to(hardware.device))["masks"]
    return masks.argmax(1).byte().cpu().numpy()

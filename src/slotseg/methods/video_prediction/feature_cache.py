"""The frozen VGG16's features of each training frame, computed once and stored as bf16."""

import math

import numpy as np
import torch

from slotseg.core.hardware import Hardware
from slotseg.core.progress import track_progress
from slotseg.core.types import to_image_tensor
from slotseg.io.cache import ArrayCache, hash_value
from slotseg.methods.video_prediction.dataset import PackedClips
from slotseg.methods.video_prediction.perceptual import FeatureGrids, Perception

_BATCH_SIZE = 32


class VggFeatureCache:
    """Fills the disk cache when it is created, unless the features are there.

    Args:
        perception: Extracts the features.
        packed: The frames.
        hardware: The device and precision of the extraction.
    """

    def __init__(self, perception: Perception, packed: PackedClips, hardware: Hardware) -> None:
        self._perception = perception.to(hardware.device)
        self._hardware = hardware
        self._shapes = [tuple(grid.shape[1:]) for grid in self._extract_features(packed.frames[:1])]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        cache = ArrayCache(f"{perception.vgg.digest}-{hardware.precision}-{hardware.device.type}")
        clips = [(span.start, span.stop, span.digest) for span in packed.spans]
        key = hash_value([clips, len(packed.frames), perception.input_size, self._shapes])
        if cache.get(key) is None:
            starts = range(0, len(packed.frames), _BATCH_SIZE)
            rows = (
                row
                for start in track_progress(starts, "Extracting features", len(starts))
                for row in self._serialize_features(packed.frames[start : start + _BATCH_SIZE])
            )
            row_bytes = torch.bfloat16.itemsize * sum(self._sizes)
            cache.put_rows(key, rows, len(packed.frames), (row_bytes,))
        self._rows = cache.require_array(key)

    def read_features(self, rows: np.ndarray) -> FeatureGrids:
        """Returns the fp32 features of the packed frames at `rows`, which is flattened."""
        values = torch.from_numpy(self._rows[rows.ravel()]).view(torch.bfloat16)
        layers = zip(values.split(self._sizes, 1), self._shapes, strict=True)
        return [layer.float().unflatten(1, shape) for layer, shape in layers]

    def _extract_features(self, frames: np.ndarray) -> FeatureGrids:
        images = to_image_tensor(frames).to(self._hardware.device)
        with self._hardware.autocast():
            return self._perception.extract_features(images)

    def _serialize_features(self, frames: np.ndarray) -> np.ndarray:
        values = torch.cat([grid.flatten(1) for grid in self._extract_features(frames)], 1)
        return values.bfloat16().view(torch.uint8).cpu().numpy()

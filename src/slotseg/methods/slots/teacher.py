"""A slot run's frozen teacher, and the disk cache of its layers."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotseg.backbones.vit import VitBackbone
from slotseg.core.concurrency import prefetch
from slotseg.core.distributed import processes
from slotseg.core.hardware import Hardware
from slotseg.core.progress import track_progress
from slotseg.core.types import Pixels, to_image_tensor
from slotseg.io.cache import ArrayCache, hash_array
from slotseg.io.images import resize_image
from slotseg.methods.slots.mae import Mae
from slotseg.methods.slots.projection import PcaProjection
from slotseg.runs.run import Run

if TYPE_CHECKING:
    from slotseg.methods.slots.config import SlotsConfig


class TeacherInput(NamedTuple):
    """An image at the teacher's input size."""

    key: str
    """The digest of `pixels`."""
    pixels: Pixels
    """Shape (height, width, 3)."""


class FeatureReader:
    """Computes the teacher's layers, or reads them from the cache.

    Args:
        teacher: The frozen ViT.
    """

    def __init__(self, teacher: VitBackbone) -> None:
        self.teacher = teacher
        self._cache = ArrayCache(teacher.identity)

    def resize_to_input(self, pixels: Pixels) -> Pixels:
        """Resizes an image (height, width, 3) to the teacher's number of patches."""
        return resize_image(pixels, *self.teacher.compute_input_size(*pixels.shape[:2]))

    def prepare_input(self, pixels: Pixels) -> TeacherInput:
        """Resizes and hashes an image (height, width, 3). It can run on a decoding thread."""
        resized = self.resize_to_input(pixels)
        return TeacherInput(hash_array(resized), resized)

    def read_layers(self, image: TeacherInput) -> Tensor:
        """Returns fp16 layers (rows, columns, layers, channels), from the cache if possible.

        The teacher sees one image at a time, since rounding in a batch depends on the batch.
        """
        cached = self._cache.get(image.key)
        if cached is not None:
            return torch.from_numpy(np.array(cached))
        return self.teacher(to_image_tensor(image.pixels[None]))[0].half()

    def read_batch_layers(self, images: Sequence[Pixels]) -> Tensor:
        """Returns layers (batch, rows, columns, layers, channels) of images at the input size.

        A GPU needs whole batches to be fast, and computes faster than it could read the cache.
        """
        if self.teacher.device.type != "cpu":
            return self.teacher(to_image_tensor(np.stack(images)))
        inputs = (TeacherInput(hash_array(pixels), pixels) for pixels in images)
        return torch.stack([self.read_layers(image) for image in inputs])

    def cache_layers(self, images: Iterable[Pixels], count: int) -> list[str]:
        """Caches the layers of about `count` images, and returns their keys."""
        return processes.gather(lambda: self._cache_shard(images, count))[0]

    def read_cached_layers(self, keys: list[str]) -> Iterator[Tensor]:
        """Yields the layers (rows, columns, layers, channels) that `cache_layers` stored."""
        return (torch.from_numpy(np.array(self._cache.require_array(key))) for key in keys)

    def _cache_shard(self, images: Iterable[Pixels], count: int) -> list[str]:
        keys: list[str] = []
        inputs = prefetch(map(self.prepare_input, images))
        for image in track_progress(inputs, "Reading features", count):
            keys.append(image.key)
            is_in_shard = len(keys) % processes.world_size == processes.rank
            if is_in_shard and self._cache.get(image.key) is None:
                layers = self.read_layers(image).cpu().numpy()
                self._cache.put(image.key, layers, count - len(keys))
        return keys


def open_feature_reader(config: "SlotsConfig", run: Run, hardware: Hardware) -> FeatureReader:
    """Loads a run's teacher: a pretrained ViT, or the run's own finished MAE stage.

    Raises:
        SlotsegError: If the weights cannot be loaded, or differ from those the run was trained on.
    """
    teacher_config = config.model.teacher
    if teacher_config.kind == "mae":
        build_mae = partial(Mae, config.training.mae.model, config.prior_image_size)
        mae = run.get_stage("mae").load_model(build_mae)
        teacher = VitBackbone(mae.vit, teacher_config, hardware)
    else:
        teacher = teacher_config.build(hardware)
    run.require_backbone(teacher)
    return FeatureReader(teacher)


def build_projection(config: "SlotsConfig", reader: FeatureReader) -> PcaProjection:
    """Builds an unfitted projection of the layers of `reader`'s teacher."""
    return config.model.basis.build(reader.teacher.layers, reader.teacher.width)


def load_projection(config: "SlotsConfig", run: Run, reader: FeatureReader) -> PcaProjection:
    """Loads the fitted projection of `run` onto the teacher's device."""
    projection = run.get_stage("basis").load_model(partial(build_projection, config, reader))
    return projection.to(reader.teacher.device)

"""The teacher's projected features of the training images, served in batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slotseg.core.concurrency import map_in_threads
from slotseg.core.distributed import processes
from slotseg.core.progress import track_progress
from slotseg.core.randomness import create_generator
from slotseg.core.types import TeacherGrid, compute_grid_positions, to_image_tensor
from slotseg.io.cache import ArrayCache, hash_array, hash_value
from slotseg.methods.slots.projection import PcaProjection, ProjectionConfig
from slotseg.methods.slots.teacher import FeatureReader

_FIT_POINT_COUNT = 30_000
_GPU_BATCH_SIZE = 64
_MAX_GPU_MEMORY_FRACTION = 0.25


class Features(nn.Module, ABC):
    """Batches are made in two steps: `load_batch` in a loader, and `to_grid` on the device."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load_batch(self, indices: list[int], grid_size: int | None, rng: torch.Generator) -> Any:
        """Returns CPU tensors for `to_grid`.

        Args:
            indices: The images.
            grid_size: The size to which the grids of images of different shapes are subsampled.
            rng: Jitters that subsampling.
        """

    def to_grid(self, batch: Any) -> TeacherGrid:
        """Returns the features of a result of `load_batch` that was copied to the device."""
        return batch

    def read_grid(
        self, indices: list[int], grid_size: int | None, rng: torch.Generator, device: torch.device
    ) -> TeacherGrid:
        """Runs `load_batch` and `to_grid`, outside the training loop."""
        batch = self.load_batch(indices, grid_size, rng)
        if isinstance(batch, Tensor):
            return self.to_grid(batch.to(device))
        return self.to_grid(TeacherGrid(*(part.to(device) for part in batch)))


class VariableSizeFeatures(Features):
    """Features of images that keep their aspect ratio, held in memory.

    Args:
        reader: Has cached the layers.
        keys: The cache key of each image.
        projection: The fitted projection, on the CPU.
    """

    def __init__(self, reader: FeatureReader, keys: list[str], projection: PcaProjection) -> None:
        super().__init__()
        self._grids = []
        for layers in reader.read_cached_layers(keys):
            features, appearance, positions = projection(layers[None])
            self._grids.append(TeacherGrid(features[0].half(), appearance[0].half(), positions[0]))

    def __len__(self) -> int:
        return len(self._grids)

    def load_batch(
        self, indices: list[int], grid_size: int | None, rng: torch.Generator
    ) -> TeacherGrid:
        """Returns `grid_size` by `grid_size` patches of each image; see `Features.load_batch`."""
        assert grid_size is not None
        grids = [_subsample_grid(self._grids[index], grid_size, rng) for index in indices]
        return TeacherGrid(*(torch.stack(parts).float() for parts in zip(*grids, strict=True)))


class PackedFeatures(Features):
    """Features of square images in one cached array, which stays on a GPU if it fits.

    Args:
        reader: Computes the layers.
        images: Shape (count, size, size, 3).
        projection: The fitted projection, on the teacher's device.
        config: The settings of `projection`.
    """

    def __init__(
        self,
        reader: FeatureReader,
        images: np.ndarray,
        projection: PcaProjection,
        config: ProjectionConfig,
    ) -> None:
        super().__init__()
        self._widths = [projection.channels, projection.appearance_channels]
        teacher = reader.teacher
        tensors = [tensor.cpu().numpy() for tensor in projection.state_dict().values()]
        key = hash_value([teacher.config.patches, config, *map(hash_array, [images, *tensors])])
        cache = ArrayCache(teacher.identity)

        def fill_cache() -> None:
            if cache.get(key) is not None:
                return
            grid_size = teacher.compute_input_size(1, 1)[0] // teacher.patch_size
            # The cache streams rows of bytes, and a feature has two bytes a channel.
            row_shape = grid_size, grid_size, 2 * sum(self._widths)
            rows = _compute_feature_rows(reader, images, projection)
            rows = track_progress(rows, "Reading features", len(images))
            cache.put_rows(key, rows, len(images), row_shape)

        processes.run_on_main(fill_cache)
        self._array = cache.require_array(key).view(np.float16)
        self._resident: Tensor | None = None
        if teacher.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(teacher.device)
            if self._array.nbytes < _MAX_GPU_MEMORY_FRACTION * free_bytes:
                self._resident = torch.from_numpy(np.array(self._array)).to(teacher.device)

    def __len__(self) -> int:
        return len(self._array)

    def load_batch(self, indices: list[int], grid_size: int | None, rng: torch.Generator) -> Tensor:
        """Returns the images' whole grids, or only `indices` if the grids are on the GPU."""
        if self._resident is not None:
            return torch.tensor(indices)
        return torch.from_numpy(self._array[indices])

    def to_grid(self, batch: Tensor) -> TeacherGrid:
        """Returns fp16 features of shape (batch, size, size, channels)."""
        rows = batch if self._resident is None else self._resident[batch]
        features, appearance = rows.split(self._widths, -1)
        return TeacherGrid(features, appearance, compute_grid_positions(features))


class LiveFeatures(Features):
    """Features that are computed for each batch, for data sets too large to cache.

    Args:
        reader: Holds the teacher.
        images: Shape (count, size, size, 3).
        projection: The fitted projection, on the teacher's device.
    """

    def __init__(
        self, reader: FeatureReader, images: np.ndarray, projection: PcaProjection
    ) -> None:
        super().__init__()
        self._reader = reader
        self._teacher = reader.teacher
        self._images = images
        self._projection = projection

    def __len__(self) -> int:
        return len(self._images)

    def load_batch(self, indices: list[int], grid_size: int | None, rng: torch.Generator) -> Tensor:
        """Returns uint8 images (batch, 3, size, size) at the teacher's input size."""
        resized = [self._reader.resize_to_input(self._images[index]) for index in indices]
        return to_image_tensor(np.stack(resized))

    def to_grid(self, batch: Tensor) -> TeacherGrid:
        """Runs the teacher and the projection."""
        with torch.autocast(batch.device.type, enabled=False):
            return self._projection(self._teacher(batch))


def fit_projection(projection: PcaProjection, layers: Iterable[Tensor], image_count: int) -> None:
    """Fits `projection` to random patches.

    Args:
        projection: The projection, on the CPU.
        layers: For each image, layers of shape (rows, columns, layers, channels).
        image_count: The length of `layers`.
    """
    rng = create_generator("basis")
    points_per_image = -(-_FIT_POINT_COUNT // image_count)
    samples = []
    for image_layers in layers:
        patches = image_layers.flatten(0, 1).cpu()
        samples.append(patches[torch.randperm(len(patches), generator=rng)[:points_per_image]])
    projection.fit(samples)


def _compute_feature_rows(
    reader: FeatureReader, images: np.ndarray, projection: PcaProjection
) -> Iterator[np.ndarray]:
    device = reader.teacher.device
    if device.type == "cpu":
        batches = batched(map(reader.resize_to_input, images), 1)
    else:
        resized = map_in_threads(reader.resize_to_input, images, lambda pixels: pixels.nbytes)
        batches = batched(resized, _GPU_BATCH_SIZE)
    for batch in batches:
        features, appearance, _ = projection(reader.read_batch_layers(batch).to(device))
        yield from torch.cat([features, appearance], -1).half().cpu().numpy()


def _subsample_grid(grid: TeacherGrid, size: int, rng: torch.Generator) -> TeacherGrid:
    """Takes one random patch from each cell of a `size` by `size` partition."""
    height, width, _ = grid.features.shape
    y, x = (torch.arange(size) + torch.rand(2, size, size, generator=rng)) / size
    rows = (y.T * height).long().clamp_max(height - 1)
    columns = (x * width).long().clamp_max(width - 1)
    return TeacherGrid(*(part[rows, columns] for part in grid))

"""Plans the tiled passes over an image: whether to zoom in, how far, and where."""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.types import Pixels
from slotseg.io.images import resize_image
from slotseg.io.sources import subsample_indices
from slotseg.methods.instance.head import CELLS_PER_PATCH, AuxiliaryOutputs
from slotseg.methods.instance.nms import MAX_SIZE_RATIO, SlotMasks

LARGE_IMAGE_SIZE = 700
"""The geometric mean of the sides, in pixels, from which an image counts as large."""
# A level is worth a pass if its patch stride is this many times finer than the last one's.
_MIN_LEVEL_RATIO = 1.3
_MAX_LEVEL_RATIO = 4.5
_NESTED_DIAMETER_PATCHES = 3.2
_NESTED_TILE_SIZE = 14
_NESTED_OVERLAP = 5
_SURVEY_GRID_SIZE = 64
_PROBE_COUNT = 2
_PROBE_CANDIDATE_COUNT = 16
_MIN_PROBE_CONTRAST = 1.0


class TileLevel(Config):
    """One fixed test-time scale of the `best` quality."""

    scale: float = Field(ge=1, le=8)
    """The resolution, relative to a view of `teacher.patches` patches."""
    min_small_probability: float = Field(0, ge=0, le=1)
    """A tile is skipped unless a patch in it is this likely to touch small objects."""


class ScaleConfig(Config):
    """How the scales and tiles of the tiled passes are chosen."""

    size: float | None = Field(None, ge=3)
    """Selects objects of about this diameter in pixels. By default, those of any size."""
    typical_diameter: float | None = Field(None, gt=0)
    """In pixels. Every image gets a tiled pass at this scale. `finetune` and `discover` set it."""
    levels: tuple[TileLevel, ...] = (
        TileLevel(scale=2.7, min_small_probability=0.01),
        TileLevel(scale=4, min_small_probability=0.1),
    )
    """The tiled passes that the `best` quality adds to every image."""
    target_diameter: float = Field(2.2, ge=0.5, le=8)
    """The diameter in patches to which small objects are scaled."""
    small_threshold: float = Field(0.55, gt=0, le=1)
    """Patches from this small-object probability on decide the scale of the next level."""
    tile_threshold: float = Field(0.15, ge=0, le=1)
    """Patches from this small-object probability on decide the tiles of the next level."""
    small_to_large_ratio: float = Field(0.3, ge=0)
    """The number of small-object patches that a level needs per patch of a large object."""
    trigger_threshold: float = Field(0.8, gt=0, le=1)
    """Patches from this small-object probability on count towards `min_trigger_patches`."""
    min_trigger_patches: tuple[int, int] = (3, 13)
    """The patch counts above which a global pass that found objects triggers tiled passes.

    The count rises from the first value to the second with the area of large objects.
    """
    subject_threshold: float = Field(0.88, ge=0, le=1)
    """A large image in whose global pass no object reaches this confidence gets a tiled pass."""
    min_refinement_ratio: float = Field(1.6, ge=1)
    """After a tiled pass, small objects get another only if it is this many times finer."""
    max_patches: PositiveInt = 6500
    """The budget of one level for an image of up to a megapixel. `best` has four times as much."""
    max_upscale: float = Field(4, ge=1, le=14)
    """The largest factor by which an image is enlarged. With `size`, it is doubled."""
    tile_size: int = Field(26, ge=12, le=48, multiple_of=2)
    """The longest side of a tile, in patches."""
    tile_overlap: int = Field(3, ge=1, le=6)
    """The overlap of adjacent tiles, in patches."""


class Tile(NamedTuple):
    """A region of an image, and the patch grid to which it is resized."""

    box: tuple[int, int, int, int]
    """Left, top, right and bottom in image pixels."""
    grid_size: tuple[int, int]
    """The number of rows and columns of patches."""

    @property
    def stride(self) -> float:
        """The side of a patch, in image pixels."""
        left, top, right, bottom = self.box
        return math.sqrt((right - left) * (bottom - top) / math.prod(self.grid_size))

    def crop_array(self, array: np.ndarray) -> np.ndarray:
        """Returns the tile's view of an array of shape (height, width, ...)."""
        left, top, right, bottom = self.box
        return array[top:bottom, left:right]


class ScaleEstimate(NamedTuple):
    """What the planner needs to know of one forward pass."""

    tile: Tile
    auxiliary: AuxiliaryOutputs | None
    patch_slots: Tensor
    """The high-confidence object that each patch lies on, or 0; of shape (patches,)."""
    max_confidence: float = 1
    """That of the best object, or 0 without any."""

    @classmethod
    def from_slots(cls, tile: Tile, slots: SlotMasks, confidence_threshold: float) -> Self:
        """Summarises the `slots` of `tile`, counting objects from `confidence_threshold` on."""
        centers = slice(CELLS_PER_PATCH // 2, None, CELLS_PER_PATCH)
        logits = slots.logits[slots.list_confident_slots(confidence_threshold), centers, centers]
        return cls(
            tile,
            slots.auxiliary,
            logits.max(0).indices.flatten(),
            max(slots.confidences[1:].tolist(), default=0),
        )

    @property
    def is_foreground(self) -> Tensor:
        """Whether each patch lies on a high-confidence object; of shape (patches,)."""
        return self.patch_slots > 0

    @property
    def small_probabilities(self) -> Tensor:
        """The probability that each patch touches small objects; of shape (patches,)."""
        assert self.auxiliary is not None
        return self.auxiliary.small_logits.sigmoid()

    def list_patch_boxes(self, patch_mask: Tensor) -> np.ndarray:
        """Returns the left, top, right and bottom in pixels of each patch in `patch_mask`."""
        (left, top, right, bottom), (row_count, column_count) = self.tile
        rows, columns = np.divmod(np.flatnonzero(patch_mask.numpy()), column_count)
        patch_width, patch_height = (right - left) / column_count, (bottom - top) / row_count
        x, y = left + columns * patch_width, top + rows * patch_height
        return np.stack([x, y, x + patch_width, y + patch_height], 1)

    @property
    def large_patch_count(self) -> float:
        """The expected number of patches that lie on large objects."""
        return float((self.is_foreground * (1 - self.small_probabilities)).sum())


type TilePlan = Generator[list[Tile], list[ScaleEstimate]]
"""Yields the tiles to run next, and is sent their scale estimates."""


class TilePlanner:
    """Chooses the levels of one image. A level's stride is the side of a patch in image pixels.

    Args:
        pixels: The image, of shape (height, width, 3).
        config: The thresholds and budgets.
        patch_size: The side of a patch in the backbone's input.

    Attributes:
        levels: The estimates of each level so far, the global pass first. Probes are not levels.
        is_triggered: Whether the image's content or the user called for tiled passes.
    """

    def __init__(self, pixels: Pixels, config: ScaleConfig, patch_size: int) -> None:
        self.levels: list[list[ScaleEstimate]] = []
        self.is_triggered = False
        self._pixels = pixels
        self._config = config
        self._patch_size = patch_size
        self._min_stride = patch_size / config.max_upscale
        self._image_size = math.sqrt(pixels.shape[0] * pixels.shape[1])

    def plan_passes(
        self,
        grid_size: tuple[int, int],
        fixed_levels: Sequence[TileLevel],
        base_patch_count: int,
        budget_factor: int,
    ) -> TilePlan:
        """Yields the global pass, then the fixed levels, then adaptive levels.

        With `size`, the levels for that diameter follow the global pass instead.

        Args:
            grid_size: The patch grid of the global pass.
            fixed_levels: The levels that are run whether or not they are triggered.
            base_patch_count: The number of patches in the whole image at a scale of 1.
            budget_factor: Multiplies `max_patches`.
        """
        height, width = self._pixels.shape[:2]
        stride = self._image_size / math.sqrt(math.prod(grid_size))
        self.levels.append((yield [Tile((0, 0, width, height), grid_size)]))
        if self._config.size:
            yield from self._plan_levels_for_size(stride, self._config.size)
            return
        has_auxiliary = self.levels[0][0].auxiliary is not None
        self.is_triggered = has_auxiliary and self._has_small_objects()
        if diameter := self._config.typical_diameter:
            next_stride = max(self._min_stride, diameter / self._config.target_diameter)
            if next_stride * _MIN_LEVEL_RATIO <= stride:
                self.is_triggered, stride = True, next_stride
                self.levels.append((yield self._list_tiles(stride)))
        for level in fixed_levels:
            patch_count = base_patch_count * level.scale**2
            next_stride = max(self._min_stride, self._image_size / math.sqrt(patch_count))
            if next_stride * _MIN_LEVEL_RATIO > stride:
                continue
            threshold = level.min_small_probability if has_auxiliary else 0
            if tiles := self._select_tiles(next_stride, threshold):
                self.levels.append((yield tiles))
                stride = next_stride
        if has_auxiliary:
            yield from self._plan_adaptive_levels(stride, budget_factor)

    def _plan_levels_for_size(self, stride: float, diameter: float) -> TilePlan:
        self.is_triggered = True
        next_stride = max(self._min_stride / 2, diameter / self._config.target_diameter)
        if next_stride * _MIN_LEVEL_RATIO <= stride:
            self.levels.append((yield self._list_tiles(next_stride)))
        if tiles := self._select_nested_tiles(diameter):
            self.levels.append((yield tiles))

    def _select_nested_tiles(self, diameter: float) -> list[Tile]:
        """Covers the objects that are much larger than `diameter` with small tiles.

        In a tile that shows a whole plate, the model may take what lies on it for its texture.
        """
        (estimate,) = self.levels[0]
        areas = estimate.patch_slots.bincount()[estimate.patch_slots] * estimate.tile.stride**2
        is_large = estimate.is_foreground & (areas > math.pi * (MAX_SIZE_RATIO * diameter / 2) ** 2)
        stride = diameter / _NESTED_DIAMETER_PATCHES
        if stride < self._min_stride or not is_large.any():
            return []
        patch_boxes = estimate.list_patch_boxes(is_large)
        tiles = split_into_tiles(self._pixels.shape, stride, _NESTED_TILE_SIZE, _NESTED_OVERLAP)
        return [tile for tile in tiles if find_overlaps(patch_boxes, tile.box).any()]

    def _plan_adaptive_levels(self, stride: float, budget_factor: int) -> TilePlan:
        config = self._config
        # A large image can hold more small objects, so its budget grows faster than its area.
        budget = budget_factor * config.max_patches * max(1, self._image_size / 1000) ** 4
        min_stride = max(self._min_stride, self._image_size / math.sqrt(budget))
        if self._image_size > 1500:
            min_stride = max(min_stride, self._patch_size / 2)
        estimates = [estimate for level in self.levels for estimate in level]
        if not (self.is_triggered or any(estimate.is_foreground.any() for estimate in estimates)):
            stride = yield from self._probe_tiles(stride)
        if not self.is_triggered:
            stride = yield from self._search_without_subject(stride, min_stride)
        if not self.is_triggered and any(estimate.is_foreground.any() for estimate in estimates):
            return
        while diameter := self._estimate_small_diameter(self.levels[-1]):
            next_stride = max(
                min_stride, stride / _MAX_LEVEL_RATIO, stride * diameter / config.target_diameter
            )
            min_ratio = config.min_refinement_ratio if self.levels[1:] else _MIN_LEVEL_RATIO
            if next_stride * min_ratio > stride:
                return
            stride = next_stride
            self.levels.append((yield self._select_tiles(stride, config.tile_threshold)))

    def _search_without_subject(
        self, stride: float, min_stride: float
    ) -> Generator[list[Tile], list[ScaleEstimate], float]:
        """Adds a level to a large image in whose global pass no object is convincing.

        Such an image is a survey rather than a photo of something, so its objects may be small.

        Returns:
            The stride of the level that was added, or `stride` if none was.
        """
        next_stride = max(min_stride, self._patch_size, self._image_size / _SURVEY_GRID_SIZE)
        has_subject = self.levels[0][0].max_confidence >= self._config.subject_threshold
        is_large = self._image_size >= LARGE_IMAGE_SIZE
        if has_subject or not is_large or next_stride * _MIN_LEVEL_RATIO > stride:
            return stride
        tiles = self._list_tiles(next_stride)
        tiles = [tile for tile in tiles if self._measure_contrast(tile) > _MIN_PROBE_CONTRAST]
        if not tiles:
            return stride
        self.is_triggered = True
        self.levels.append((yield tiles))
        return next_stride

    def _has_small_objects(self) -> bool:
        (estimate,), config = self.levels[0], self._config
        if estimate.is_foreground.any():
            lower_bound, upper_bound = config.min_trigger_patches
            large_count = estimate.large_patch_count
            threshold = min(lower_bound + large_count, upper_bound)
            threshold += config.small_to_large_ratio * large_count
            if int((estimate.small_probabilities >= config.trigger_threshold).sum()) <= threshold:
                return False
        return bool(self._estimate_small_diameter(self.levels[0]))

    def _probe_tiles(self, stride: float) -> Generator[list[Tile], list[ScaleEstimate], float]:
        """Samples high-contrast tiles for objects that vanished when a large image was shrunk.

        Returns:
            The stride of the level that was added, or `stride` if none was.
        """
        next_stride = stride
        while (next_stride := next_stride / 4) >= self._patch_size:
            tiles = self._list_tiles(next_stride)
            contrasts = {
                tiles[index]: self._measure_contrast(tiles[index])
                for index in subsample_indices(len(tiles), _PROBE_CANDIDATE_COUNT)
            }
            probes = [tile for tile in contrasts if contrasts[tile] > _MIN_PROBE_CONTRAST]
            probes.sort(key=lambda tile: -contrasts[tile])
            if probes and self._estimate_small_diameter((yield probes[:_PROBE_COUNT])):
                self.is_triggered = True
                self.levels.append((yield tiles))
                return next_stride
        return stride

    def _measure_contrast(self, tile: Tile) -> float:
        row_count, column_count = tile.grid_size
        thumbnail = resize_image(tile.crop_array(self._pixels), 8 * row_count, 8 * column_count)
        return float(np.abs(np.diff(thumbnail.mean(2))).max())

    def _estimate_small_diameter(self, estimates: list[ScaleEstimate]) -> float | None:
        """Returns the small objects' diameter in patches, or None if they are too few."""
        parts, large_count = [], 0.0
        for estimate in estimates:
            assert estimate.auxiliary is not None
            is_small = estimate.small_probabilities >= self._config.small_threshold
            parts.append(estimate.auxiliary.log_diameters[is_small])
            large_count += estimate.large_patch_count
        log_diameters = torch.cat(parts)
        if len(log_diameters) <= self._config.small_to_large_ratio * large_count:
            return None
        return float(log_diameters.quantile(0.3).exp())

    def _select_tiles(self, stride: float, threshold: float) -> list[Tile]:
        """Returns the tiles where the last level's small-object probability reaches `threshold`."""
        tiles = self._list_tiles(stride)
        if not threshold:
            return tiles
        patch_boxes = np.concatenate(
            [
                estimate.list_patch_boxes(estimate.small_probabilities >= threshold)
                for estimate in self.levels[-1]
            ]
        )
        return [tile for tile in tiles if find_overlaps(patch_boxes, tile.box).any()]

    def _list_tiles(self, stride: float) -> list[Tile]:
        config = self._config
        return split_into_tiles(self._pixels.shape, stride, config.tile_size, config.tile_overlap)


def split_into_tiles(
    shape: Sequence[int], stride: float, tile_size: int, overlap: int
) -> list[Tile]:
    """Covers an image with overlapping tiles of equal size, in row-major order.

    Args:
        shape: The image's height and width.
        stride: The side of a patch in image pixels.
        tile_size: The longest side of a tile, in patches.
        overlap: The overlap of adjacent tiles, in patches.
    """
    row_count, y_ranges = _split_axis(shape[0], stride, tile_size, overlap)
    column_count, x_ranges = _split_axis(shape[1], stride, tile_size, overlap)
    return [
        Tile((left, top, right, bottom), (row_count, column_count))
        for top, bottom in y_ranges
        for left, right in x_ranges
    ]


def _split_axis(
    length: int, stride: float, tile_size: int, overlap: int
) -> tuple[int, list[tuple[int, int]]]:
    """Returns the number of patches along a tile, and each tile's start and end in pixels."""
    total_patches = length / stride
    tile_count = max(1, math.ceil((total_patches - overlap) / (tile_size - overlap)))
    tile_patches = (total_patches - overlap) / tile_count + overlap
    extent = min(length, math.ceil(tile_patches * stride))
    starts = np.linspace(0, length - extent, tile_count).round().astype(int).tolist()
    # Rounding to even counts leaves fewer distinct shapes, and so fuller batches.
    return max(4, 2 * round(tile_patches / 2)), [(start, start + extent) for start in starts]


def find_overlaps(boxes: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """Returns which rows of `boxes` (count, 4) intersect `box`; all as left, top, right, bottom."""
    return (boxes[:, :2] < box[2:]).all(1) & (boxes[:, 2:] > box[:2]).all(1)

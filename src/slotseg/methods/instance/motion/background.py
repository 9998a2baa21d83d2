"""The background model of a fixed camera, and background subtraction."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from slotseg.core.types import Labels, Pixels, to_image_tensor
from slotseg.io.images import resize_image
from slotseg.tracking.registration import (
    compute_max_shift,
    estimate_gain_and_offset,
    make_thumbnail,
    register_images,
)

# Differences are in grey levels.
_WEAK_DIFFERENCE = 14
_STRONG_DIFFERENCE = 30
_MIN_SHADOW_RATIO = 0.68
_MAX_SHADOW_TINT = 0.06
_MAX_SHIFT_FRACTION = 0.08
_MAX_CHANGED_FRACTION = 0.25
_MAX_LOG_ASPECT_ERROR = 0.02
_NEGLIGIBLE_SHIFT_PIXELS = 0.2
_SAMPLE_STRIDE = 5
_MIN_BLOB_AREA = 12
_EDGE_TOLERANCE = 0.2


class Alignment(NamedTuple):
    """The geometric and photometric transform from a background to a frame."""

    matrix: np.ndarray
    """An affine transform of shape (3, 3), in coordinates from -1 to 1."""
    gain: np.ndarray
    """For each channel."""
    offset: np.ndarray
    """For each channel."""
    changed_fraction: float
    """Of the frame, after alignment. It is 1 if the transform is implausible."""

    @property
    def is_valid(self) -> bool:
        """Whether the frame shows the background's scene."""
        return self.changed_fraction <= _MAX_CHANGED_FRACTION


class Background:
    """The empty scene of a fixed camera.

    Args:
        pixels: Of shape (height, width, 3). Frames that are passed to its methods have this shape.
    """

    def __init__(self, pixels: Pixels) -> None:
        self.pixels = pixels
        self._thumbnail = make_thumbnail(pixels)

    def estimate_alignment(self, frame: Pixels) -> Alignment:
        """Estimates the camera shake and the change of illumination in `frame`."""
        matrix = register_images(self._thumbnail, make_thumbnail(frame))
        sample = np.s_[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
        reference, observed = self.pixels[sample], warp_array(frame, matrix)[sample]
        gain, offset = np.array(
            [estimate_gain_and_offset(reference[..., i], observed[..., i]) for i in range(3)]
        ).T
        if compute_max_shift(matrix) > _MAX_SHIFT_FRACTION or not (abs(np.log(gain)) < 1).all():
            return Alignment(matrix, gain, offset, 1)
        errors = np.abs((observed - offset) / gain - reference).max(2)
        # A low-contrast scene differs little from any other, so it gets a lower tolerance.
        contrast = reference.std((0, 1)).max()
        tolerance = np.clip(contrast / 2, _WEAK_DIFFERENCE / 2, _STRONG_DIFFERENCE)
        return Alignment(matrix, gain, offset, float(np.mean(errors > tolerance)))

    def render_aligned(self, alignment: Alignment) -> Pixels:
        """Returns the background in the position and illumination of the frame of `alignment`."""
        warped_pixels = warp_array(self.pixels, np.linalg.inv(alignment.matrix))
        return _apply_gain(warped_pixels, alignment.gain, alignment.offset)

    def subtract_from(self, stabilized_frame: Pixels) -> Labels:
        """Labels the blobs where `stabilized_frame` differs by more than a shadow would."""
        observed, reference = _to_planes(stabilized_frame) + 8, _to_planes(self.pixels) + 8
        difference, ratios = np.abs(observed - reference).max(0), observed / reference
        min_ratio, max_ratio = ratios.min(0), ratios.max(0)
        noise = 3 * float(np.median(difference[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]))
        difference -= self._edge_tolerance
        is_darker = (min_ratio > _MIN_SHADOW_RATIO) & (max_ratio < 1)
        difference[is_darker & (max_ratio - min_ratio < _MAX_SHADOW_TINT)] = 0
        is_strong = difference > _STRONG_DIFFERENCE + noise
        local_mean = ndimage.uniform_filter(difference.clip(0, _STRONG_DIFFERENCE + noise), 3)
        is_changed = is_strong | (local_mean > _WEAK_DIFFERENCE + noise)
        is_solid = ndimage.binary_closing(is_changed, np.ones((3, 3)))
        blobs, count = ndimage.label(is_solid | is_strong, np.ones((3, 3)))
        areas = np.bincount(blobs[is_solid], minlength=count + 1)
        strong_areas = np.bincount(blobs[is_strong], minlength=count + 1)
        is_kept = (areas >= _MIN_BLOB_AREA) & (4 * strong_areas >= areas)
        return (is_kept * is_kept.cumsum()).astype(np.int16)[blobs]

    @cached_property
    def _edge_tolerance(self) -> np.ndarray:
        """At an edge, a subpixel shift makes a large difference."""
        gradients = ndimage.morphological_gradient(_to_planes(self.pixels), (1, 3, 3))
        return _EDGE_TOLERANCE * gradients.max(0)


class Scene:
    """A background, with the resolution at which its objects are detected.

    Args:
        background: At the resolution of the sampled frames.
        working_size: The height and width of the detector's input.
    """

    def __init__(self, background: Background, working_size: tuple[int, int]) -> None:
        self.background = background
        self.working_size = working_size
        self.working_background = Background(resize_image(background.pixels, *working_size))

    def match_frame(self, pixels: Pixels) -> tuple[Pixels, Alignment] | None:
        """Returns `pixels` at `working_size` with its alignment, or None for another scene."""
        height, width = self.working_size
        aspect_error = abs(np.log(height * pixels.shape[1] / (width * pixels.shape[0])))
        if aspect_error >= _MAX_LOG_ASPECT_ERROR:
            return None
        frame = resize_image(pixels, height, width)
        alignment = self.working_background.estimate_alignment(frame)
        return (frame, alignment) if alignment.is_valid else None


def stabilize_frame(frame: Pixels, alignment: Alignment) -> Pixels:
    """Returns `frame` in the position and illumination of the background of `alignment`."""
    warped_frame = warp_array(frame, alignment.matrix)
    return _apply_gain(warped_frame, 1 / alignment.gain, -alignment.offset / alignment.gain)


def estimate_background(frames: Sequence[Pixels]) -> Background | None:
    """Returns the median of the stabilised `frames`, or None if the camera moves."""
    initial = Background(_compute_median(frames))
    stabilized = [stabilize_frame(frame, initial.estimate_alignment(frame)) for frame in frames]
    background = Background(_compute_median(stabilized))
    valid_fraction = np.mean([background.estimate_alignment(frame).is_valid for frame in frames])
    return background if valid_fraction > 0.75 else None


def warp_array(values: np.ndarray, matrix: np.ndarray, mode: str = "bilinear") -> np.ndarray:
    """Samples `values` (height, width, channels) where the affine `matrix` maps each pixel.

    `mode` is an interpolation mode of `torch.nn.functional.grid_sample`.
    """
    if compute_max_shift(matrix) * max(values.shape) < _NEGLIGIBLE_SHIFT_PIXELS:
        return values
    planes = to_image_tensor(values[None]).float()
    grid = F.affine_grid(torch.tensor(matrix[None, :2]).float(), list(planes.shape), False)
    warped_planes = F.grid_sample(planes, grid, mode, "border", align_corners=False)
    return warped_planes[0].permute(1, 2, 0).round().numpy().astype(values.dtype, order="C")


def _to_planes(pixels: Pixels) -> np.ndarray:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


def _apply_gain(pixels: Pixels, gain: np.ndarray, offset: np.ndarray) -> Pixels:
    tables = (np.arange(256) * gain[:, None] + offset[:, None]).round().clip(0, 255)
    return np.dstack([table[pixels[..., i]] for i, table in enumerate(tables.astype(np.uint8))])


def _compute_median(frames: Sequence[Pixels]) -> Pixels:
    return torch.from_numpy(np.stack(frames, -1)).median(-1).values.numpy()

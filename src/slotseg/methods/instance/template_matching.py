"""Finds rotated and scaled copies of an object by normalised cross-correlation (NCC)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import next_fast_len
from torch import Tensor

from slotseg.core.segmentation import Box
from slotseg.core.types import Pixels

TEMPLATE_SIZE = 48
"""The side of a template, in its own pixels."""
# The template's side relative to the object's longest, which leaves room to rotate and enlarge it.
_CONTEXT = 1.9
_MIN_STRIDE = 0.3
_ANGLE_COUNT = 24
_SCALES = (0.8, 1.0, 1.25)
_RING_WIDTH = 2
_PEAK_RADIUS = 4
_MIN_VARIANCE = 1e-5


def compute_template_stride(box_size: Sequence[float]) -> float:
    """Returns the side in image pixels of a template's pixel, for an object of `box_size`."""
    return max(_MIN_STRIDE, _CONTEXT * max(box_size) / TEMPLATE_SIZE)


def extract_template(pixels: Pixels, box: Box, mask: np.ndarray, stride: float) -> np.ndarray:
    """Resamples the square around an object.

    Args:
        pixels: The image, of shape (height, width, 3).
        box: The object's left, top, width and height.
        mask: Booleans that fill `box`.
        stride: The result of `compute_template_stride`.

    Returns:
        Its grey levels and its mask, as uint8 of shape (2, TEMPLATE_SIZE, TEMPLATE_SIZE).
    """
    left, top, width, height = box
    side = round(stride * TEMPLATE_SIZE)
    x, y = (side - width) // 2, (side - height) // 2
    rows = np.arange(top - y, top - y + side).clip(0, len(pixels) - 1)
    columns = np.arange(left - x, left - x + side).clip(0, pixels.shape[1] - 1)
    gray = Image.fromarray(pixels[np.ix_(rows, columns)]).convert("L")
    alpha = Image.new("L", gray.size)
    alpha.paste(Image.fromarray(mask * np.uint8(255)), (x, y))
    size = TEMPLATE_SIZE, TEMPLATE_SIZE
    return np.stack([layer.resize(size, Image.Resampling.BILINEAR) for layer in (gray, alpha)])


class CorrelationMap(NamedTuple):
    """The best NCC at each position of an image, over all poses of a template."""

    scores: Tensor
    """From -1 to 1, of shape (rows, columns)."""
    pose_indices: Tensor
    """Of the same shape."""
    pixel_size: tuple[float, float]
    """The width and height of a position, in image pixels."""
    origin: tuple[int, int]
    """The x and y of the first position's corner, in image pixels."""

    def get_score(self, box: Box) -> float:
        """Returns the highest score around the centre of `box` (left, top, width, height)."""
        center = np.add(box[:2], np.divide(box[2:], 2))
        column, row = ((center - self.origin) / self.pixel_size).astype(int).tolist()
        row, column = min(row, len(self.scores) - 1), min(column, self.scores.shape[1] - 1)
        return float(self.scores[max(0, row - 1) : row + 2, max(0, column - 1) : column + 2].max())


class TemplateMatcher:
    """Correlates grey levels and edge strengths, over an object and a ring around it.

    Args:
        template: The result of `extract_template`.
        stride: The result of `compute_template_stride`.
    """

    def __init__(self, template: np.ndarray, stride: float) -> None:
        self._stride = stride
        layers = torch.tensor(template) / 255
        poses = _render_poses(torch.cat([_compute_channels(layers[0]), layers[1:]]))
        channels, self._masks = poses[:, :-1], poses[:, -1]
        weights = F.max_pool2d(poses[:, -1:], 2 * _RING_WIDTH + 1, 1, _RING_WIDTH) + 1e-9
        self._weights = weights / weights.sum((2, 3), True)
        centered = channels - (self._weights * channels).sum((2, 3), True)
        variances = (self._weights * centered.square()).sum((2, 3), True)
        self._kernels = self._weights * centered / (variances + _MIN_VARIANCE).sqrt()

    def correlate_region(self, pixels: Pixels, region: Sequence[int]) -> CorrelationMap:
        """Matches every pose throughout `region` (left, top, right, bottom) of the RGB `pixels`."""
        left, top, right, bottom = region
        height, width = bottom - top, right - left
        rows, columns = (max(1, round(length / self._stride)) for length in (height, width))
        gray = Image.fromarray(pixels[top:bottom, left:right]).convert("L")
        gray = gray.resize((columns, rows), Image.Resampling.BILINEAR)
        channels = _compute_channels(torch.from_numpy(np.array(gray)) / 255)
        channels = F.pad(channels, (TEMPLATE_SIZE // 2,) * 4, mode="replicate")
        channels = channels - channels.mean((1, 2), True)
        size = [next_fast_len(length, real=True) for length in channels.shape[1:]]
        spectra = torch.fft.rfft2(torch.cat([channels, channels.square()]), size)

        def correlate(image_spectra: Tensor, kernels: Tensor) -> Tensor:
            products = image_spectra * torch.fft.rfft2(kernels, size).conj()
            return torch.fft.irfft2(products, size)[:, :rows, :columns]

        pose_scores = []
        for kernels, weights in zip(self._kernels, self._weights, strict=True):
            means, mean_squares = correlate(spectra, weights).chunk(2)
            stds = ((mean_squares - means.square()).relu() + _MIN_VARIANCE).sqrt()
            pose_scores.append((correlate(spectra[:2], kernels) / stds).mean(0))
        scores, pose_indices = torch.stack(pose_scores).max(0)
        return CorrelationMap(scores, pose_indices, (width / columns, height / rows), (left, top))

    def iterate_matches(
        self, correlation: CorrelationMap, min_score: float
    ) -> Iterator[tuple[Box, np.ndarray]]:
        """Yields the template's mask at each peak of `correlation` from `min_score` on, best first.

        Each mask comes with its box, which may extend beyond the image.
        """
        scores, (pixel_width, pixel_height) = correlation.scores, correlation.pixel_size
        maxima = F.max_pool2d(scores[None], 2 * _PEAK_RADIUS + 1, 1, _PEAK_RADIUS)[0]
        is_peak = (scores == maxima) & (scores >= min_score)
        order = scores[is_peak].argsort(descending=True, stable=True)
        side = max(1, round(TEMPLATE_SIZE * self._stride))
        for row, column in is_peak.nonzero()[order].tolist():
            alpha = Image.fromarray(self._masks[correlation.pose_indices[row, column]].numpy())
            mask = np.asarray(alpha.resize((side, side), Image.Resampling.BILINEAR)) > 0.5
            left = correlation.origin[0] + round(column * pixel_width - side / 2)
            top = correlation.origin[1] + round(row * pixel_height - side / 2)
            yield (left, top, side, side), mask


def _compute_channels(gray: Tensor) -> Tensor:
    """Stacks `gray` (rows, columns) and its gradient's magnitude, which ignores the polarity."""
    padded = F.pad(gray[None], (1, 1, 1, 1), mode="replicate")[0]
    slopes = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    return torch.stack([gray, torch.hypot(*slopes)])


def _render_poses(layers: Tensor) -> Tensor:
    """Returns `layers` (channels, size, size) at each angle and scale, along a new first axis."""
    matrices = []
    for scale in _SCALES:
        for index in range(_ANGLE_COUNT):
            angle = math.tau * index / _ANGLE_COUNT
            cosine, sine = math.cos(angle) / scale, math.sin(angle) / scale
            matrices.append([[cosine, -sine, 0], [sine, cosine, 0]])
    batch = layers.expand(len(matrices), -1, -1, -1)
    grid = F.affine_grid(torch.tensor(matrices), list(batch.shape), align_corners=False)
    return F.grid_sample(batch, grid, padding_mode="border", align_corners=False)

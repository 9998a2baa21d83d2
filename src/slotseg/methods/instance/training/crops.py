"""Augmented crops of an annotated image, at the scales at which its objects will be segmented."""

import math

import numpy as np
from PIL import Image

from slotseg.core.regions import find_object_windows
from slotseg.core.types import Labels, Pixels
from slotseg.methods.instance.training.object_scale import compute_diameter
from slotseg.synthetic.instances.noise import sample_log_uniform

_GLOBAL_PROBABILITY = 0.2
_UNIFORM_PROBABILITY = 0.3
_ROTATION_PROBABILITY = 0.75
_SCALE_JITTER = 1.45
_ASPECT_JITTER = 1.15
# An anchor object lies within this fraction of the crop's side from its centre.
_MAX_ANCHOR_OFFSET = 0.35
_GAMMA_JITTER = 1.4
_GAIN_JITTER = 1.25
_CHANNEL_GAIN_JITTER = 1.08
_DESATURATION_PROBABILITY = 0.25


class CropSampler:
    """Draws square crops of one image. A stride is the side of a patch in image pixels.

    Args:
        pixels: The image, of shape (height, width, 3).
        labels: Its labels, of shape (height, width): 0 for the background, or `IGNORED`.
        stride_range: The finest stride of a tiled pass, and the stride of the global pass.
        target_diameter: The diameter in patches to which tiled passes scale small objects.
        typical_diameters: Diameters in pixels of the whole data set's objects. They decide the
            scale of crops that are not centred on an object.
    """

    def __init__(
        self,
        pixels: Pixels,
        labels: Labels,
        stride_range: tuple[float, float],
        target_diameter: float,
        typical_diameters: np.ndarray,
    ) -> None:
        self._pyramid = [Image.fromarray(pixels)]
        self._labels = Image.fromarray(labels.astype(np.int32))
        self._stride_range = stride_range
        self._target_diameter = target_diameter
        self._typical_diameters = typical_diameters
        self._centers, self._diameters = [], []
        for label, window in find_object_windows(labels).items():
            self._centers.append([(axis.start + axis.stop) / 2 for axis in window[::-1]])
            self._diameters.append(compute_diameter((labels[window] == label).sum()))

    def sample_crop(
        self, grid_size: int, patch_size: int, rng: np.random.Generator
    ) -> tuple[Pixels, Labels]:
        """Returns the pixels and labels of `grid_size` x `grid_size` patches of `patch_size`."""
        image_size = np.array(self._labels.size, float)
        stride, anchor = self._sample_anchor(rng)
        extent = grid_size * stride * _sample_factor(rng, _SCALE_JITTER)
        axes = extent * _sample_orientation(rng, can_rotate_freely=1.5 * extent < image_size.min())
        # The crop shrinks and moves until it lies inside the image.
        axes *= min(1, *image_size / np.abs(axes).sum(1))
        margin = np.abs(axes).sum(1) / 2
        center = anchor + axes @ rng.uniform(-_MAX_ANCHOR_OFFSET, _MAX_ANCHOR_OFFSET, 2)
        center = center.clip(margin, image_size - margin)
        size = grid_size * patch_size
        matrix = np.column_stack([axes / size, center - axes.sum(1) / 2])

        level = max(0, round(math.log2(np.linalg.norm(matrix[:, 0]))))
        image = self._get_pyramid_level(level).transform(
            (size, size),
            Image.Transform.AFFINE,
            (matrix / 2**level).ravel().tolist(),
            Image.Resampling.BILINEAR,
        )
        labels = self._labels.transform(image.size, Image.Transform.AFFINE, matrix.ravel().tolist())
        return _jitter_colors(image, rng), np.asarray(labels)

    def _sample_anchor(self, rng: np.random.Generator) -> tuple[float, np.ndarray]:
        """Returns a stride, and a position (x, y) that the crop will contain."""
        min_stride, global_stride = self._stride_range
        draw, position = rng.random(), rng.random(2) * self._labels.size
        if draw < _GLOBAL_PROBABILITY:
            return global_stride, position
        if self._centers and draw > _GLOBAL_PROBABILITY + _UNIFORM_PROBABILITY:
            index = rng.integers(len(self._centers))
            diameter, position = self._diameters[index], np.array(self._centers[index])
        else:
            diameter = rng.choice(self._typical_diameters)
        return min(global_stride, max(min_stride, diameter / self._target_diameter)), position

    def _get_pyramid_level(self, level: int) -> Image.Image:
        """Returns the image shrunk by `2**level`, since an affine transform has no antialiasing."""
        while len(self._pyramid) <= level:
            self._pyramid.append(self._pyramid[-1].reduce(2))
        return self._pyramid[level]


def _sample_factor(rng: np.random.Generator, max_factor: float) -> float:
    return sample_log_uniform(rng, 1 / max_factor, max_factor)


def _sample_orientation(rng: np.random.Generator, can_rotate_freely: bool) -> np.ndarray:
    """Returns a 2 x 2 matrix that mirrors, stretches and rotates, and preserves areas."""
    angle = 0.0
    if rng.random() < _ROTATION_PROBABILITY:
        angle = rng.uniform(0, 2 * np.pi) if can_rotate_freely else rng.integers(4) * np.pi / 2
    stretch = math.sqrt(_sample_factor(rng, _ASPECT_JITTER))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return rotation * [rng.choice([-1, 1]) * stretch, 1 / stretch]


def _jitter_colors(image: Image.Image, rng: np.random.Generator) -> Pixels:
    if rng.random() < _DESATURATION_PROBABILITY:
        image = Image.blend(image, image.convert("L").convert("RGB"), rng.random())
    levels = np.linspace(0, 1, 256) ** _sample_factor(rng, _GAMMA_JITTER)
    levels *= 255 * _sample_factor(rng, _GAIN_JITTER)
    tables = [levels * _sample_factor(rng, _CHANNEL_GAIN_JITTER) for _ in range(3)]
    return np.asarray(image.point(np.concatenate(tables).clip(0, 255).round().astype(int).tolist()))

"""Training crops for the detector, with copy-paste, occlusion and illumination augmentation."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from slotseg.core.types import IGNORED, Labels, Pixels
from slotseg.methods.instance.motion.dataset import MotionDataset

_CROP_SIZE = 96
_CENTERED_PROBABILITY = 0.6
_ADJACENT_PROBABILITY = 0.6
_MAX_PASTED_OBJECTS = 5
# A stationary object is in both the frame and the background; a ghost only in the background.
_STATIONARY_PROBABILITY = 0.12
_GHOST_PROBABILITY = 0.3
_OCCLUSION_PROBABILITY = 0.25
_MIN_VISIBLE_FRACTION = 0.15


class MotionCrop(NamedTuple):
    """A square of a frame, with the same square of its background and labels."""

    frame: Pixels
    background: Pixels
    labels: Labels
    amodal_masks: dict[int, np.ndarray]
    """Each label's mask before anything occluded it."""


class _Sprite(NamedTuple):
    corner: np.ndarray
    pixels: Pixels
    alpha: np.ndarray


class MotionCropSampler:
    """Draws augmented crops.

    Args:
        dataset: The pseudo-labelled frames.
    """

    def __init__(self, dataset: MotionDataset) -> None:
        self._frames = dataset.frames
        self._observations = dataset.observations
        self._backgrounds = [scene.working_background.pixels for scene in dataset.scenes]

    def sample_crop(self, index: int, rng: np.random.Generator) -> MotionCrop:
        """Returns a crop from the frame of observation `index`, usually around that object."""
        observation = self._observations[index]
        scene_index, pixels, frame_labels = self._frames[observation.frame_index]
        shape = np.array(frame_labels.shape)
        center = np.array([(axis.start + axis.stop) / 2 for axis in observation.window])
        if rng.random() > _CENTERED_PROBABILITY:
            center = rng.random(2) * shape
        start = np.minimum(center - _CROP_SIZE * rng.uniform(0.2, 0.8, 2), shape - _CROP_SIZE)
        coordinates = start.clip(0).astype(int) + np.arange(_CROP_SIZE)[:, None]
        rows, columns = np.minimum(coordinates, shape - 1).T
        window = np.ix_(rows, columns[:: rng.choice([-1, 1])])
        labels = frame_labels[window]
        masks = {label: labels == label for label in np.unique(labels[labels > 0]).tolist()}
        crop = MotionCrop(pixels[window], self._backgrounds[scene_index][window], labels, masks)
        empty_scene = crop.background.copy()
        self._paste_objects(crop, rng)
        for _ in range(rng.binomial(len(masks), _OCCLUSION_PROBABILITY)):
            _add_occluder(crop, empty_scene, rng)
        for label, amodal_mask in masks.items():
            visible_mask = labels == label
            if np.count_nonzero(visible_mask) < _MIN_VISIBLE_FRACTION * amodal_mask.sum():
                labels[visible_mask] = IGNORED
        return _jitter_crop(crop, rng)

    def _paste_objects(self, crop: MotionCrop, rng: np.random.Generator) -> None:
        sprites: list[_Sprite] = []
        for _ in range(rng.integers(_MAX_PASTED_OBJECTS + 1)):
            pixels, alpha = self._sample_object(rng)
            corner = rng.uniform(0, 1, 2) * _CROP_SIZE - np.divide(alpha.shape, 2)
            if sprites and rng.random() < _ADJACENT_PROBABILITY:
                offset = np.array([rng.normal(0, 0.3), rng.choice([-1, 1]) * rng.uniform(0.3, 1)])
                corner = sprites[-1].corner + offset * alpha.shape
            sprites.append(_Sprite(corner.astype(int), pixels, alpha))
        if rng.random() < _GHOST_PROBABILITY:
            ghost_corner = rng.integers(-10, _CROP_SIZE, 2)
            _blend_into(crop.background, ghost_corner, *self._sample_object(rng))
        # An object whose lower edge is lower in the frame is nearer to the camera.
        sprites.sort(key=lambda sprite: sprite.corner[0] + len(sprite.alpha))
        first_label = max(crop.amodal_masks, default=0) + 1
        for label, (corner, pixels, alpha) in enumerate(sprites, first_label):
            _blend_into(crop.frame, corner, pixels, alpha)
            _blend_into(crop.labels, corner, np.full(alpha.shape, label), alpha > 0.5)
            if (mask := crop.labels == label).any():
                crop.amodal_masks[label] = mask
            if rng.random() < _STATIONARY_PROBABILITY:
                _blend_into(crop.background, corner, pixels, alpha)

    def _sample_object(self, rng: np.random.Generator) -> tuple[Pixels, np.ndarray]:
        """Returns a rescaled and tinted observation, with its alpha from 0 to 1."""
        observation = self._observations[rng.integers(len(self._observations))]
        pixels, mask = observation.crop_object(self._frames)
        scales = np.exp(rng.uniform(-0.25, 0.2) + rng.normal(0, 0.04, 2))
        width, height = np.maximum(2, np.rint(scales * mask.shape[::-1]).astype(int)).tolist()
        tinted = pixels * np.exp(rng.normal(0, 0.08, 3) + rng.normal(0, 0.15))
        image = Image.fromarray(np.dstack([tinted.clip(0, 255), 255 * mask]).astype(np.uint8))
        rgba = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        rgba = rgba[:, :: rng.choice([-1, 1])]
        return rgba[..., :3], rgba[..., 3] / np.float32(255)


def _blend_into(
    canvas: np.ndarray, corner: np.ndarray, values: np.ndarray, alpha: np.ndarray
) -> None:
    start, end = corner.clip(0, _CROP_SIZE), (corner + alpha.shape).clip(0, _CROP_SIZE)
    if (end > start).all():
        target = tuple(map(slice, start, end))
        source = tuple(map(slice, start - corner, end - corner))
        weights = alpha[source][..., None] if canvas.ndim == 3 else alpha[source]
        canvas[target] = weights * values[source] + (1 - weights) * canvas[target]


def _add_occluder(crop: MotionCrop, empty_scene: Pixels, rng: np.random.Generator) -> None:
    """Draws a static bar in front of one object, in both the frame and the background."""
    points = np.argwhere(crop.amodal_masks[int(rng.choice(list(crop.amodal_masks)))])
    extent = np.ptp(points, axis=0) + 1
    fractions = np.array([rng.uniform(0.25, 0.7), rng.uniform(0.8, 2)])
    size = extent * (fractions if rng.random() < extent[0] / extent.sum() else fractions[::-1])
    corner = points.mean(0) + extent * rng.normal(0, 0.1, 2) - size / 2
    window = tuple(map(slice, *np.array([corner, corner + size]).clip(0).astype(int)))
    texture = empty_scene if rng.random() < 0.3 else empty_scene[::-1] / 2 + rng.uniform(0, 127, 3)
    crop.frame[window] = crop.background[window] = texture[window]
    crop.labels[window] = 0


def _jitter_crop(crop: MotionCrop, rng: np.random.Generator) -> MotionCrop:
    """Simulates errors in the background's alignment and illumination."""
    background = crop.background.astype(np.float32)
    for axis, shift in enumerate(rng.normal(0, 0.35, 2).clip(-1, 1).tolist()):
        background += abs(shift) * (np.roll(background, 1 if shift > 0 else -1, axis) - background)
    local_gains = np.exp(rng.normal(0, rng.uniform(0, 0.12), (3, 3)), dtype=np.float32)
    size = _CROP_SIZE, _CROP_SIZE
    gain_map = Image.fromarray(local_gains).resize(size, Image.Resampling.BICUBIC)
    background *= np.asarray(gain_map)[..., None]
    gain = np.exp(rng.normal(0, 0.04, 3) + rng.uniform(-0.4, 0.15), dtype=np.float32)
    return crop._replace(
        frame=(crop.frame * gain).clip(0, 255).astype(np.uint8),
        background=(background * gain).clip(0, 255).astype(np.uint8),
    )

"""Copy-paste augmentation, mosaics and synthetic instances.

A pasted object has an exact mask however rough its pseudo-label is, and two similar objects that
are pasted side by side are known to be two. That gives supervision which pseudo-labels lack.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from slotseg.core.regions import find_object_windows
from slotseg.core.types import Labels, Pixels
from slotseg.methods.instance.training.examples import TrainingExample
from slotseg.synthetic.instances.clutter import generate_assemblies
from slotseg.synthetic.instances.degradation import degrade_image
from slotseg.synthetic.instances.layouts import sample_layout
from slotseg.synthetic.instances.noise import sample_log_uniform
from slotseg.synthetic.instances.render import (
    CutoutSampler,
    composite_instances,
    generate_instances,
)
from slotseg.synthetic.instances.sprites import Sprite
from slotseg.synthetic.instances.terrain import generate_terrain_instances
from slotseg.synthetic.instances.translucent import generate_translucent_crowd

_MOSAIC_PROBABILITY = 0.25
_CROWD_PROBABILITY = 0.1
_PASTE_PROBABILITY = 0.75
_ADJACENT_PROBABILITY = 0.55
_SAME_IMAGE_THRESHOLD = 0.8
_DEGRADATION_PROBABILITY = 0.25
_GRAYSCALE_PROBABILITY = 0.3
_MAX_PASTED_OBJECTS = 5
_MAX_CROWD_OBJECTS = 60
_CROWD_RADIUS_RANGE = 4, 30
_PASTED_SIZE_RANGE = 0.12, 0.7
_MAX_PASTE_UPSCALE = 2.0
_MIN_AREA_FRACTION = 0.002
_MIN_BOX_FILL = 0.3
_MIN_CROP_FRACTION = 0.35
_NEIGHBOR_COUNT = 12
_TERRAIN_PROBABILITY = 0.25
_TRANSLUCENT_PROBABILITY = 0.26
_ROW_PROBABILITY = 0.17
_MIN_UPRIGHT_ASPECT_RATIO = 2
_ROW_HEIGHT_RANGE = 0.2, 0.65
_MAX_ROW_OBJECTS = 9
_MAX_STUFF_ATTEMPTS = 40
_MAX_STUFF_OBJECT_FRACTION = 0.02

type _ImagePair = tuple[Image.Image, Image.Image]
"""An image, and its labels or its alpha mask."""


class _Cutout(NamedTuple):
    example_index: int
    label: int
    box: tuple[int, int, int, int]

    @property
    def is_upright(self) -> bool:
        left, top, right, bottom = self.box
        return bottom - top >= _MIN_UPRIGHT_ASPECT_RATIO * (right - left)


class CopyPasteSampler:
    """Draws augmented square images from labelled examples.

    Args:
        examples: The images to crop, and to take pasted objects from.
        synthetic_fraction: The probability of drawing synthetic instances instead.
        hard_fraction: The fraction of those that are terrain, translucent, rows or assemblies.
    """

    def __init__(
        self,
        examples: Sequence[TrainingExample],
        synthetic_fraction: float = 0,
        hard_fraction: float = 0,
    ) -> None:
        self._examples = examples
        self._synthetic_fraction = synthetic_fraction
        self._hard_fraction = hard_fraction
        self._cutouts = [
            cutout
            for index, example in enumerate(examples)
            for cutout in _list_cutouts(index, example)
        ]
        embeddings = [examples[index].paste_embeddings[label] for index, label, _ in self._cutouts]
        self._neighbors = _find_nearest_neighbors(embeddings)
        self._cutouts_by_example = defaultdict(list)
        for index, cutout in enumerate(self._cutouts):
            self._cutouts_by_example[cutout.example_index].append(index)
        self._upright_cutouts = [cutout for cutout in self._cutouts if cutout.is_upright]

    def sample_image(
        self, index: int, size: int, rng: np.random.Generator
    ) -> tuple[Pixels, Labels]:
        """Returns pixels (size, size, 3) and labels (size, size), based on example `index`."""
        if (draw := rng.random()) < self._synthetic_fraction:
            sample_sprites = self._sample_sprites if self._cutouts else None
            if draw < self._synthetic_fraction * self._hard_fraction:
                return self._generate_hard_image(size, sample_sprites, rng)
            return generate_instances(rng, size, self._sample_texture, sample_sprites)
        if rng.random() < _MOSAIC_PROBABILITY:
            image, labels = self._sample_mosaic(index, size, rng)
        else:
            image, labels = _sample_crop(self._examples[index], size, size, _MIN_CROP_FRACTION, rng)
            if self._cutouts and rng.random() < _CROWD_PROBABILITY:
                radius = sample_log_uniform(rng, *_CROWD_RADIUS_RANGE)
                layout = sample_layout(rng, size, radius)[:_MAX_CROWD_OBJECTS]
                sprites = self._sample_sprites(4, rng)
                composite_instances(
                    rng, image, labels, sprites, layout, is_upright=True, is_flat=False
                )
            elif self._cutouts and rng.random() < _PASTE_PROBABILITY:
                self._paste_objects(index, image, labels, rng)
        if rng.random() < _DEGRADATION_PROBABILITY:
            image = degrade_image(rng, image, size / 12, rng.random() < _GRAYSCALE_PROBABILITY)
        return np.asarray(image), np.asarray(labels)

    def _generate_hard_image(
        self, size: int, sample_sprites: CutoutSampler | None, rng: np.random.Generator
    ) -> tuple[Pixels, Labels]:
        selector = rng.random()
        if selector < _TERRAIN_PROBABILITY:
            return generate_terrain_instances(rng, size, self._sample_stuff_texture)
        if selector < _TERRAIN_PROBABILITY + _TRANSLUCENT_PROBABILITY:
            return generate_translucent_crowd(rng, size)
        if selector > 1 - _ROW_PROBABILITY and self._upright_cutouts:
            return self._generate_row(size, rng)
        return generate_assemblies(rng, size, self._sample_stuff_texture, sample_sprites)

    def _generate_row(self, size: int, rng: np.random.Generator) -> tuple[Pixels, Labels]:
        """Pastes upright objects, such as pedestrians, beside and in front of each other."""
        image, labels = self._sample_stuff_texture(size, rng), Image.new("I", (size, size))
        count = int(rng.integers(3, _MAX_ROW_OBJECTS + 1))
        typical_height = size * sample_log_uniform(rng, *_ROW_HEIGHT_RANGE)
        horizon, x = size * rng.uniform(0.15, 0.6), size * rng.random()
        # The shortest is the farthest, so it is pasted first.
        for label, height in enumerate(np.sort(typical_height * rng.lognormal(0, 0.15, count)), 1):
            cutout = self._upright_cutouts[int(rng.integers(len(self._upright_cutouts)))]
            sprite, alpha = self._render_cutout(cutout, height, size, rng)
            if rng.random() < _ADJACENT_PROBABILITY:
                x += rng.choice([-1, 1]) * rng.uniform(0.35, 1) * sprite.width
            else:
                x = size * rng.random()
            corner = int(x - sprite.width / 2), int(horizon - 0.2 * sprite.height)
            _paste_cutout(image, labels, (sprite, alpha), corner, label)
        if rng.random() < 2 * _DEGRADATION_PROBABILITY:
            image = degrade_image(rng, image, size / 20, rng.random() < _GRAYSCALE_PROBABILITY)
        return np.asarray(image), np.asarray(labels)

    def _sample_stuff_texture(self, size: int, rng: np.random.Generator) -> Image.Image:
        """Returns a crop that is nearly free of objects, since those would become negatives."""
        for _ in range(_MAX_STUFF_ATTEMPTS):
            example = self._examples[int(rng.integers(len(self._examples)))]
            height, width = example.labels.shape
            side = max(1, round(min(height, width) * rng.uniform(0.25, 0.8)))
            top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
            window = np.s_[top : top + side, left : left + side]
            if np.count_nonzero(example.labels[window]) <= _MAX_STUFF_OBJECT_FRACTION * side**2:
                break
        image = Image.fromarray(np.rot90(example.pixels[window], rng.integers(4)))
        return image.resize((size, size), Image.Resampling.BILINEAR)

    def _sample_texture(self, size: int, rng: np.random.Generator) -> Image.Image:
        example = self._examples[int(rng.integers(len(self._examples)))]
        return _sample_crop(example, size, size, 0.1, rng)[0]

    def _sample_sprites(self, count: int, rng: np.random.Generator) -> list[Sprite]:
        """Returns `count` cutouts, which usually are all neighbours of one cutout."""
        indices = rng.integers(len(self._cutouts), size=count if rng.random() < 0.4 else 1)
        return [
            Sprite(*self._sample_neighbor(int(index), 128, 224, rng))
            for index in np.resize(indices, count)
        ]

    def _sample_mosaic(self, index: int, size: int, rng: np.random.Generator) -> _ImagePair:
        """Tiles four downscaled images, which shows small objects in their real context."""
        image, labels = Image.new("RGB", (size, size)), np.zeros((size, size), np.int32)
        x, y = (rng.uniform(0.35, 0.65, 2) * size).astype(int).tolist()
        for top, bottom in (0, y), (y, size):
            for left, right in (0, x), (x, size):
                example = self._examples[index]
                crop, label_image = _sample_crop(example, right - left, bottom - top, 0.9, rng)
                image.paste(crop, (left, top))
                crop_labels, offset = np.asarray(label_image), int(labels.max(initial=0))
                labels[top:bottom, left:right] = crop_labels + (crop_labels > 0) * offset
                index = int(rng.integers(len(self._examples)))
        return image, Image.fromarray(labels)

    def _paste_objects(
        self, index: int, image: Image.Image, labels: Image.Image, rng: np.random.Generator
    ) -> None:
        own_cutouts = self._cutouts_by_example.get(index)
        cutout_index, object_size, center, previous_width = 0, 0.0, np.zeros(2), 0
        first_label = int(np.asarray(labels).max(initial=0)) + 1
        for label in range(first_label, first_label + rng.integers(_MAX_PASTED_OBJECTS) + 1):
            draw = rng.random()
            if previous_width and draw < _ADJACENT_PROBABILITY:
                object_size *= np.exp(rng.uniform(-0.25, 0.25))
                offset = rng.uniform(0.5, 1) * previous_width, rng.normal(0, 0.15) * object_size
                center = center + rng.choice([-1, 1]) * np.array(offset)
            else:
                is_own = draw < _SAME_IMAGE_THRESHOLD
                choices = own_cutouts if own_cutouts and is_own else len(self._cutouts)
                cutout_index = int(rng.choice(choices))
                object_size = image.width * np.exp(rng.uniform(*np.log(_PASTED_SIZE_RANGE)))
                center = image.width * rng.uniform(0.1, 0.9, 2)
            sprite, alpha = self._sample_neighbor(cutout_index, object_size, image.width, rng)
            corner = int(center[0] - sprite.width / 2), int(center[1] - sprite.height / 2)
            _paste_cutout(image, labels, (sprite, alpha), corner, label)
            previous_width = sprite.width

    def _sample_neighbor(
        self, cutout_index: int, object_size: float, image_size: int, rng: np.random.Generator
    ) -> _ImagePair:
        """Returns a cutout whose embedding is near that of cutout `cutout_index`."""
        cutout = self._cutouts[rng.choice(self._neighbors[cutout_index])]
        return self._render_cutout(cutout, object_size, image_size, rng)

    def _render_cutout(
        self, cutout: _Cutout, object_size: float, image_size: int, rng: np.random.Generator
    ) -> _ImagePair:
        """Returns the colours and alpha of `cutout`, with a longer side of up to `object_size`."""
        pixels, labels, _ = self._examples[cutout.example_index]
        left, top, right, bottom = cutout.box
        extent = np.array([right - left, bottom - top])
        scale = min(object_size / extent.max(), _MAX_PASTE_UPSCALE * image_size / min(labels.shape))
        width, height = np.rint(extent * scale).clip(2).astype(int).tolist()
        sprite = Image.fromarray(pixels[top:bottom, left:right]).resize((width, height))
        alpha = Image.fromarray((labels[top:bottom, left:right] == cutout.label) * np.uint8(255))
        return _flip_randomly(sprite, alpha.resize(sprite.size, Image.Resampling.BILINEAR), rng)


def _paste_cutout(
    image: Image.Image, labels: Image.Image, cutout: _ImagePair, corner: tuple[int, int], label: int
) -> None:
    colors, alpha = cutout
    image.paste(colors, corner, alpha)
    labels.paste(label, corner, alpha.convert("1", dither=Image.Dither.NONE))


def _find_nearest_neighbors(embeddings: list[np.ndarray]) -> list[list[int]]:
    if not embeddings:
        return []
    matrix = torch.tensor(np.array(embeddings))
    count = min(_NEIGHBOR_COUNT, len(matrix))
    return [
        indices
        for chunk in matrix.split(1024)
        for indices in (chunk @ matrix.T).topk(count).indices.tolist()
    ]


def _list_cutouts(example_index: int, example: TrainingExample) -> list[_Cutout]:
    """Returns the objects that are complete and solid enough to be pasted elsewhere."""
    (height, width), cutouts = example.labels.shape, []
    for label, window in find_object_windows(example.labels).items():
        if label not in example.paste_embeddings:
            continue
        (rows, columns), mask = window, example.labels[window] == label
        box = columns.start, rows.start, columns.stop, rows.stop
        touched_side_count = np.count_nonzero(np.equal(box, (0, 0, width, height)))
        is_large = mask.sum() > _MIN_AREA_FRACTION * height * width
        if is_large and mask.mean() > _MIN_BOX_FILL and touched_side_count <= 1:
            cutouts.append(_Cutout(example_index, label, box))
    return cutouts


def _sample_crop(
    example: TrainingExample, width: int, height: int, min_fraction: float, rng: np.random.Generator
) -> _ImagePair:
    """Returns a random resized crop of `example`, which may be mirrored."""
    image_height, image_width = example.labels.shape
    aspect_ratio = width / height * np.exp(rng.uniform(-0.15, 0.15))
    max_width = min(image_width, image_height * aspect_ratio)
    crop_width = max_width * min(1, rng.uniform(min_fraction, 1.2))
    crop_height = min(image_height, crop_width / aspect_ratio)
    left = rng.random() * (image_width - crop_width)
    top = rng.random() * (image_height - crop_height)
    box = left, top, min(image_width, left + crop_width), min(image_height, top + crop_height)
    image = Image.fromarray(example.pixels).resize((width, height), Image.Resampling.BILINEAR, box)
    labels = Image.fromarray(example.labels).resize(image.size, Image.Resampling.NEAREST, box)
    return _flip_randomly(image, labels, rng)


def _flip_randomly(image: Image.Image, labels: Image.Image, rng: np.random.Generator) -> _ImagePair:
    if rng.random() >= 0.5:
        return image, labels
    flip = Image.Transpose.FLIP_LEFT_RIGHT
    return image.transpose(flip), labels.transpose(flip)

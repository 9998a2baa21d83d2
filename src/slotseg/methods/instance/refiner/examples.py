"""The refiner's training objects: generated images with exact masks, and the head's errors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.utils._pytree import tree_map_only

from slotseg.core.progress import track_progress
from slotseg.core.segmentation import Box, compute_box, crop_to_box
from slotseg.core.types import Labels, Pixels, resize_labels, to_image_tensor
from slotseg.io.images import resize_image
from slotseg.methods.instance.head import PatchProposals
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.nms import GroupingConfig, ViewProposals, select_objects
from slotseg.methods.instance.prompt_decoding import decode_box
from slotseg.synthetic.instances.clutter import generate_assemblies, generate_cluttered_instances
from slotseg.synthetic.instances.defocused import generate_defocused_instances
from slotseg.synthetic.instances.noise import sample_log_uniform
from slotseg.synthetic.instances.render import generate_instances
from slotseg.synthetic.instances.sprites import Sprite
from slotseg.synthetic.instances.terrain import generate_terrain_instances
from slotseg.synthetic.instances.translucent import (
    generate_translucent_crowd,
    generate_translucent_instances,
)

_IMAGE_SIZE = 192
_GRID_SIZE = 12
_MIN_ASSEMBLY_SCALE = 0.5
_MAX_OBJECTS_PER_IMAGE = 5
_MIN_AREA = 50
_MIN_RELATIVE_AREA = 0.3
_MIN_MATCH_IOU = 0.45
_MIN_PROMPT_PATCHES = 2
_MIN_CUTOUT_CONFIDENCE = 0.7
_MIN_CUTOUT_AREA = 1200
_CUTOUT_EROSION = 2


class RefinerExample(NamedTuple):
    """One object. The head's masks are uint8 of the image's height and width, up to 255."""

    pixels: Pixels
    labels: Labels
    label: int
    box: Box
    head_mask: np.ndarray | None = None
    """What the head segments without a prompt, if that matches the object."""
    prompted_mask: np.ndarray | None = None
    """Its probabilities for the object's box as the prompt."""


class PhotoSampler:
    """Draws textures and pseudo-labelled objects from unlabelled photos.

    Args:
        photos: RGB arrays of shape (height, width, 3).
        cutouts: The objects that `extract_cutouts` found in them.
    """

    def __init__(self, photos: Sequence[Pixels], cutouts: Sequence[Sprite]) -> None:
        self._photos = photos
        self._cutouts = cutouts

    def sample_texture(self, size: int, rng: Generator) -> Image.Image:
        """Returns a random square of a photo, resized to `size` pixels."""
        photo = self._photos[int(rng.integers(len(self._photos)))]
        side = max(1, round(min(photo.shape[:2]) * sample_log_uniform(rng, 0.15, 1)))
        top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
        region = Image.fromarray(photo[top : top + side, left : left + side])
        return region.resize((size, size), Image.Resampling.BILINEAR)

    def sample_cutouts(self, count: int, rng: Generator) -> list[Sprite]:
        """Returns `count` random cutouts."""
        return [self._cutouts[int(index)] for index in rng.integers(len(self._cutouts), size=count)]

    def generate_image(self, rng: Generator) -> tuple[Pixels, Labels]:
        """Returns the pixels and labels of an image from one of the generators."""
        sample_texture = self.sample_texture
        sample_cutouts = self.sample_cutouts if self._cutouts else None

        def generate_small_assemblies(rng: Generator, size: int) -> tuple[Pixels, Labels]:
            pixels, labels = generate_assemblies(rng, size, sample_texture, sample_cutouts)
            size = round(size * rng.uniform(_MIN_ASSEMBLY_SCALE, 1))
            return resize_image(pixels, size, size), resize_labels(labels, size, size)

        generate_clutter = partial(
            generate_cluttered_instances,
            sample_texture=sample_texture,
            sample_cutouts=sample_cutouts,
        )
        probabilities: dict[Callable[[Generator, int], tuple[Pixels, Labels]], float] = {
            generate_clutter: 0.3,
            generate_small_assemblies: 0.24,
            partial(generate_instances, sample_texture=sample_texture): 0.16,
            generate_defocused_instances: 0.16,
            generate_translucent_instances: 0.06,
            generate_translucent_crowd: 0.04,
            partial(generate_terrain_instances, sample_texture=sample_texture): 0.04,
        }
        index = rng.choice(len(probabilities), p=list(probabilities.values()))
        return list(probabilities)[index](rng, _IMAGE_SIZE)


def extract_cutouts(model: InstanceModel, photos: Sequence[Pixels]) -> list[Sprite]:
    """Cuts out the large, confident objects that `model` finds in `photos`.

    Their masks are eroded, so that no background is pasted as part of an object.
    """
    cutouts = []
    for photo in track_progress(photos, "Labelling", len(photos)):
        labels = _predict_labels(_propose_masks(model, photo), photo.shape, _MIN_CUTOUT_CONFIDENCE)
        for label in np.unique(labels[labels > 0]):
            mask = ndimage.binary_erosion(labels == label, iterations=_CUTOUT_EROSION)
            if mask.sum() >= _MIN_CUTOUT_AREA:
                box = compute_box(mask)
                alpha = crop_to_box(ndimage.gaussian_filter(mask * np.uint8(255), 0.6), box)
                colors = Image.fromarray(crop_to_box(photo, box))
                cutouts.append(Sprite(colors, Image.fromarray(alpha)))
    return cutouts


def list_examples(pixels: Pixels, labels: Labels, rng: Generator) -> list[RefinerExample]:
    """Returns a few random objects of the image `pixels`, of those in `labels` that are large."""
    labels = labels.astype(np.int16)
    areas = np.bincount(labels.ravel())[1:]
    # Objects far below the typical area are mostly slivers of occluded ones.
    min_area = max(_MIN_AREA, _MIN_RELATIVE_AREA * np.quantile(areas, 0.75)) if len(areas) else 0
    candidates = np.flatnonzero(areas >= min_area) + 1
    return [
        RefinerExample(pixels, labels, label, compute_box(labels == label))
        for label in rng.permutation(candidates)[:_MAX_OBJECTS_PER_IMAGE].tolist()
    ]


@torch.inference_mode()
def add_head_masks(model: InstanceModel, examples: list[RefinerExample]) -> list[RefinerExample]:
    """Adds the masks that `model` predicts to `examples`, which are of one image."""
    if not examples:
        return examples
    pixels = examples[0].pixels
    stride = len(pixels) / _GRID_SIZE
    if all(max(example.box[2:]) < _MIN_PROMPT_PATCHES * stride for example in examples):
        return examples
    proposals = _propose_masks(model, pixels)
    predicted_labels = _predict_labels(proposals, pixels.shape, GroupingConfig().confidence)
    results = []
    for example in examples:
        target = example.labels == example.label
        label = np.bincount(predicted_labels[target]).argmax()
        mask = predicted_labels == label
        if label and (mask & target).sum() >= _MIN_MATCH_IOU * (mask | target).sum():
            example = example._replace(head_mask=mask * np.uint8(255))
        left, top, width, height = example.box
        if max(width, height) >= _MIN_PROMPT_PATCHES * stride:
            patch_box = torch.tensor([left, top, left + width, top + height]) / stride
            logits = _resize_logits(decode_box(proposals, patch_box).logits[None], pixels.shape)
            example = example._replace(prompted_mask=(255 * logits[0].sigmoid()).byte().numpy())
        results.append(example)
    return results


@torch.inference_mode()
def _propose_masks(model: InstanceModel, pixels: Pixels) -> PatchProposals:
    size = _GRID_SIZE * model.backbone.patch_size
    proposals = model.propose_masks(to_image_tensor(resize_image(pixels, size, size)[None]))
    return tree_map_only(Tensor, Tensor.cpu, proposals)


@torch.inference_mode()
def _predict_labels(proposals: PatchProposals, shape: Sequence[int], confidence: float) -> Labels:
    grouping = GroupingConfig(confidence=confidence)
    slots = select_objects([ViewProposals(proposals, False)], grouping).select_image(0)
    return _resize_logits(slots.logits.softmax(0), shape).max(0).indices.numpy()


def _resize_logits(logits: Tensor, shape: Sequence[int]) -> Tensor:
    return F.interpolate(logits[None], tuple(shape[:2]), mode="bilinear")[0]

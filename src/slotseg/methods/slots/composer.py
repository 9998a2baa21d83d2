"""Generates images from the slots of other images."""

import numpy as np
import torch
from torch import Tensor

from slotseg.core.errors import SlotsegError
from slotseg.core.randomness import create_generator
from slotseg.layers.blocks import denormalize_pixels
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.slots.decoders.base import ImageDecoder
from slotseg.methods.slots.segmenter import SlotSegmenter

_BATCH_SIZE = 8


def require_image_decoder(segmenter: Segmenter) -> ImageDecoder:
    """Returns the decoder of `segmenter`.

    Raises:
        SlotsegError: If the run has no decoder that generates images.
    """
    decoder = segmenter.model.decoder if isinstance(segmenter, SlotSegmenter) else None
    if not isinstance(decoder, ImageDecoder):
        raise SlotsegError(
            f"{segmenter.run.directory} has no decoder that generates images. Use slots-scenes, "
            "or train a recipe such as scenes/predictive-prior."
        )
    return decoder


class Composer:
    """Renders selections of the slots of some images. Results are uint8 (count, size, size, 3).

    Args:
        segmenter: A slot model with an image decoder.
        images: The source images at the model's size, of shape (count, size, size, 3).

    Raises:
        SlotsegError: If the model has no decoder that generates images.
    """

    def __init__(self, segmenter: SlotSegmenter, images: np.ndarray) -> None:
        self._decoder = require_image_decoder(segmenter)
        self._slots = segmenter.encode_array(images)
        self._image_count, self._slot_count = self._slots.vectors.shape[:2]

    def render_reconstructions(self) -> np.ndarray:
        """Renders each source image from its own slots."""
        image_indices = torch.arange(self._image_count)[:, None]
        return self._render_selection(image_indices, torch.arange(self._slot_count)[None])

    def render_mixtures(self, count: int, seed: int) -> np.ndarray:
        """Renders `count` images whose slot k is slot k of a random source, chosen by `seed`.

        Keeping each slot's index keeps one background slot in each image.
        """
        generator = create_generator(seed, "mix")
        shape = count, self._slot_count
        image_indices = torch.randint(self._image_count, shape, generator=generator)
        return self._render_selection(image_indices, torch.arange(self._slot_count)[None])

    def render_edit(
        self, image_index: int, slot_index: int, replacement: tuple[int, int] | None
    ) -> np.ndarray:
        """Renders one image (size, size, 3) without one of its slots.

        Args:
            image_index: The source image.
            slot_index: The slot to remove.
            replacement: The image index and slot index of a slot to add instead.
        """
        selection = [(image_index, slot) for slot in range(self._slot_count) if slot != slot_index]
        if replacement is not None:
            selection.append(replacement)
        image_indices, slot_indices = torch.tensor(selection).T
        return self._render_selection(image_indices[None], slot_indices[None])[0]

    @torch.no_grad()
    def _render_selection(self, image_indices: Tensor, slot_indices: Tensor) -> np.ndarray:
        image_indices, slot_indices = torch.broadcast_tensors(image_indices, slot_indices)
        images = []
        batches = image_indices.split(_BATCH_SIZE), slot_indices.split(_BATCH_SIZE)
        for index in zip(*batches, strict=True):
            pixels, _ = self._decoder.render_slots(self._slots.select(*index))
            images.append(denormalize_pixels(pixels).cpu())
        return torch.cat(images).permute(0, 2, 3, 1).contiguous().numpy()

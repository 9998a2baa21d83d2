"""Scores reconstructions and compositions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotseg.backbones.vit import VitConfig
from slotseg.core.errors import SlotsegError
from slotseg.core.progress import log_message, track_progress
from slotseg.core.types import to_image_tensor
from slotseg.evaluation.generation import compute_frechet_distance
from slotseg.layers.blocks import normalize_pixels
from slotseg.layers.lpips import Lpips
from slotseg.methods.slots.composer import Composer
from slotseg.methods.slots.segmenter import SlotSegmenter

MAX_IMAGES = 5000
_BATCH_SIZE = 8
_EXTRACTOR = VitConfig(name="vit_small_patch14_dinov2.lvd142m", patches=256, layers=("tokens",))


class GenerationScores(NamedTuple):
    """The scores of the paper's Table 2."""

    mse: float
    """The mean squared error of reconstructions, on values from 0 to 255."""
    lpips: float
    """The mean LPIPS distance of reconstructions."""
    frechet_dinov2: float | None
    """The distance between the images and as many compositions. It needs two images or more."""
    images: int
    """The number of images."""


@torch.no_grad()
def score_generation(segmenter: SlotSegmenter, images: np.ndarray) -> GenerationScores | None:
    """Scores a model's decoder on images (count, size, size, 3) at the model's size.

    Returns:
        The scores, or None after a message if a network that they need cannot be downloaded.
    """
    hardware = segmenter.hardware
    try:
        lpips = Lpips(segmenter.config.training.lpips).to(hardware.device)
        extractor = _EXTRACTOR.build(hardware)
    except SlotsegError as error:
        log_message(f"Reconstructions and compositions are not scored. {error}")
        return None
    composer = Composer(segmenter, images)
    reconstructions = composer.render_reconstructions()
    mixtures = composer.render_mixtures(len(images), seed=0)

    def load_batch(array: np.ndarray, start: int) -> Tensor:
        return to_image_tensor(array[start : start + _BATCH_SIZE]).to(hardware.device)

    errors, distances, image_embeddings, mixture_embeddings = [], [], [], []
    starts = range(0, len(images), _BATCH_SIZE)
    for start in track_progress(starts, "Scoring images", len(starts)):
        original = load_batch(images, start)
        reconstruction = load_batch(reconstructions, start)
        errors.append((original.float() - reconstruction).square().mean((1, 2, 3)))
        with hardware.autocast():
            distances.append(lpips(normalize_pixels(original), normalize_pixels(reconstruction)))
        image_embeddings.append(extractor.embed_images(original).cpu())
        mixture_embeddings.append(extractor.embed_images(load_batch(mixtures, start)).cpu())
    frechet_distance = None
    if len(images) > 1:
        frechet_distance = compute_frechet_distance(
            torch.cat(image_embeddings).numpy(), torch.cat(mixture_embeddings).numpy()
        )
    mse = float(torch.cat(errors).mean())
    return GenerationScores(mse, float(torch.cat(distances).mean()), frechet_distance, len(images))

"""The stage that trains a slot model."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.types import Batch, Images, to_image_tensor
from slotseg.layers.blocks import normalize_pixels
from slotseg.layers.lpips import Lpips
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.encoders.vit import VitEncoderConfig
from slotseg.methods.slots.model import SlotModel, SlotModelOutput
from slotseg.methods.slots.training.features import Features
from slotseg.methods.slots.training.pair_weights import LivePairLoss, ScoredPairs, StoredPairLoss
from slotseg.training.task import Task


class SlotTrainingInputs(NamedTuple):
    """All that the earlier stages pass to the slot model's training. Unused parts are None."""

    images: np.ndarray | None
    """The images at the model's size, of shape (count, size, size, 3)."""
    features: Features | None
    """The teacher's features, if the model itself reads them."""
    latents: Tensor | None
    """The diffusion decoder's targets, of shape (count, 4, size / 8, size / 8)."""
    pair_loss: LivePairLoss | StoredPairLoss | None
    """The prior."""


class _LoadedBatch(NamedTuple):
    images: Images | None
    features: Any
    latents: Tensor | None
    pairs: ScoredPairs | None


class SlotsTask(Task):
    """Minimises the paper's Equation 7: reconstruction, the pair term and the mask term.

    Args:
        config: The run's settings.
        model: The model, with its initial weights.
        inputs: The data and the prior.
    """

    model: SlotModel
    label = "Training slots"

    def __init__(self, config: SlotsConfig, model: SlotModel, inputs: SlotTrainingInputs) -> None:
        super().__init__()
        self._config = config
        self._images, self._features, self._latents, self._pair_loss = inputs
        self.example_count = len(inputs.features or () if inputs.images is None else inputs.images)
        self.model = model
        self.lpips = Lpips(config.training.lpips) if config.training.lpips.weight else None

    def load_batch(self, indices: list[int], generator: torch.Generator) -> _LoadedBatch:
        """Loads the images, features, latents and scored pairs that the losses need."""
        images, features = self._images, self._features
        latents, pair_loss = self._latents, self._pair_loss
        grid_size = self._config.training.grid_size
        batch = _LoadedBatch(
            None if images is None else to_image_tensor(images[indices]),
            None if features is None else features.load_batch(indices, grid_size, generator),
            None if latents is None else latents[indices],
            None if pair_loss is None else pair_loss.load_pairs(indices, generator),
        )
        if self._config.training.mirror:
            return _mirror_examples(batch, torch.rand(len(indices), generator=generator) < 0.5)
        return batch

    def forward(self, loaded: _LoadedBatch, progress: Tensor) -> dict[str, Tensor]:
        """Returns the weighted losses of a batch, by name."""
        features = self._features
        teacher = None if features is None else features.to_grid(loaded.features)
        batch = Batch(loaded.images, teacher, targets=loaded.latents)
        output = self.model(batch, progress)
        losses = {} if output.decoded is None else dict(output.decoded.losses)
        if self.lpips is not None:
            losses["lpips"] = self._compute_lpips_loss(output, batch)
        if self._pair_loss is not None:
            losses["pairs"] = self._compute_pair_loss(output, batch, loaded.pairs, progress)
        if output.branch is not None and output.decoded is not None:
            losses["masks"] = self._compute_mask_loss(output.decoded.masks, output.branch, progress)
        return losses

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        """Returns the configured factor for a pretrained encoder's parameters, and else 1."""
        encoder = self._config.model.encoder
        is_pretrained = isinstance(encoder, VitEncoderConfig) and encoder.pretrained
        if is_pretrained and parameter_name.startswith("encoder."):
            assert isinstance(encoder, VitEncoderConfig)
            return encoder.learning_rate_scale
        return 1.0

    def _compute_lpips_loss(self, output: SlotModelOutput, batch: Batch) -> Tensor:
        assert self.lpips is not None and output.decoded is not None
        assert output.decoded.pixels is not None
        training = self._config.training
        targets = normalize_pixels(batch.images)
        count = max(1, round(training.lpips_fraction * len(targets)))
        distances = self.lpips(output.decoded.pixels[:count], targets[:count])
        return training.lpips.weight * distances.mean()

    def _compute_pair_loss(
        self, output: SlotModelOutput, batch: Batch, pairs: Any, progress: Tensor
    ) -> Tensor:
        assert self._pair_loss is not None
        config = self._config.training.pair_loss
        loss = self._pair_loss.compute_loss(output.get_masks()[config.masks], batch, pairs)
        scale = 1 + (config.final_scale - 1) * (progress >= config.final_from)
        return config.weight * scale * loss

    def _compute_mask_loss(self, masks: Tensor, branch_masks: Tensor, progress: Tensor) -> Tensor:
        config = self._config.model.branch
        assert config is not None
        target = F.interpolate(branch_masks.detach(), masks.shape[2:], mode="bilinear")
        is_active = progress < (config.weight_until or 1)
        return config.weight * is_active * F.l1_loss(masks, target)


def _mirror_examples(batch: _LoadedBatch, is_mirrored: Tensor) -> _LoadedBatch:
    """Mirrors the selected images and the positions of their pairs, in place."""
    assert batch.images is not None
    batch.images[is_mirrored] = batch.images[is_mirrored].flip(3)
    if batch.pairs is not None:
        batch.pairs.positions[is_mirrored, ..., 0] *= -1
    return batch

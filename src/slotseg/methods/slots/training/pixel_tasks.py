"""The two stages that train on pixels alone: the MAE teacher and LSD's autoencoder."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.types import Images, to_image_tensor
from slotseg.layers.blocks import normalize_pixels
from slotseg.methods.slots.decoders.autoencoder import Autoencoder, AutoencoderConfig
from slotseg.methods.slots.mae import Mae, MaeConfig
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task

_KL_WEIGHT = 1e-6
_SCALE_MOMENTUM = 0.05


class MaeStageConfig(Config):
    """The MAE teacher and its training."""

    model: MaeConfig = MaeConfig()
    """The network."""
    train: TrainConfig = TrainConfig(
        steps=100_000, batch_size=256, learning_rate=3e-4, weight_decay=0.05
    )
    """The schedule."""


class _ImageTask(Task):
    def __init__(self, images: np.ndarray) -> None:
        super().__init__()
        self._images = images
        self.example_count = len(images)

    def load_batch(self, indices: list[int], generator: torch.Generator) -> Images:
        return to_image_tensor(self._images[indices])


class MaeTask(_ImageTask):
    """Trains a masked autoencoder.

    Args:
        config: The network.
        images: Shape (count, size, size, 3).
    """

    model: Mae
    label = "Training the MAE"

    def __init__(self, config: MaeConfig, images: np.ndarray) -> None:
        super().__init__(images)
        self.model = Mae(config, images.shape[1])

    def forward(self, batch: Images, progress: Tensor) -> dict[str, Tensor]:
        """Returns the reconstruction loss of images (batch, 3, size, size)."""
        return {"pixels": self.model(batch)}


class AutoencoderTask(_ImageTask):
    """Trains a KL autoencoder, and tracks the scale of its latents.

    Args:
        config: The network.
        images: Shape (count, size, size, 3).
    """

    model: Autoencoder
    label = "Training the VAE"

    def __init__(self, config: AutoencoderConfig, images: np.ndarray) -> None:
        super().__init__(images)
        self.model = Autoencoder(config)

    def forward(self, batch: Images, progress: Tensor) -> dict[str, Tensor]:
        """Returns the reconstruction and KL losses of images (batch, 3, size, size)."""
        pixels = normalize_pixels(batch)
        network = self.model.network
        posterior = network.encode(pixels).latent_dist
        scale = 1 / posterior.mode().detach().float().square().mean().sqrt()
        self.model.scale.lerp_(scale, _SCALE_MOMENTUM)
        reconstruction = network.decode(posterior.sample()).sample.float()
        return {
            "pixels": F.l1_loss(reconstruction, pixels),
            "kl": _KL_WEIGHT * posterior.kl().float().mean(),
        }

"""The KL autoencoder in whose latent space LSD diffuses."""

from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from slotseg.backbones.hub import get_revision, register_download
from slotseg.core.config import Config
from slotseg.core.errors import SlotsegError, summarize_exception
from slotseg.core.extras import import_extra

STRIDE = 8
LATENT_CHANNELS = 4

_LEVEL_COUNT = 4


class AutoencoderConfig(Config):
    """A KL autoencoder of stride 8. The default sizes are those of Stable Diffusion's."""

    name: str | None = "stabilityai/sd-vae-ft-mse"
    """A Hugging Face repository or a directory. With null, one is trained as a stage."""
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (128, 256, 512, 512)
    """The channels at each resolution."""
    layers: PositiveInt = 2
    """The number of residual blocks at each resolution."""
    groups: PositiveInt = 32
    """The number of groups in each GroupNorm."""
    scale: float = Field(0.18215, gt=0)
    """Scales the latents to a variance of about 1. A trained stage measures its own."""

    def load_pretrained_weights(self) -> dict[str, Tensor]:
        """Returns the state dict of the autoencoder `name`.

        Raises:
            SlotsegError: If it cannot be downloaded or read.
        """
        network_class = import_extra("diffusers", "diffusion").AutoencoderKL
        revision = get_revision(str(self.name))
        if revision:
            register_download(str(self.name))
        try:
            network = network_class.from_pretrained(
                self.name, revision=revision, use_safetensors=True, low_cpu_mem_usage=False
            )
        except (OSError, ValueError) as error:
            cause = summarize_exception(error)
            raise SlotsegError(
                f"The autoencoder {self.name} could not be loaded ({cause}). Set "
                "decoder.autoencoder.name to a directory that holds it, or to null to train one."
            ) from None
        return network.state_dict()


class Autoencoder(nn.Module):
    """diffusers' `AutoencoderKL`, with scaled latents and random weights.

    Args:
        config: The sizes.
    """

    scale: Tensor

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.network: Any = import_extra("diffusers", "diffusion").AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * _LEVEL_COUNT,
            up_block_types=["UpDecoderBlock2D"] * _LEVEL_COUNT,
            block_out_channels=config.widths,
            layers_per_block=config.layers,
            norm_num_groups=config.groups,
            latent_channels=LATENT_CHANNELS,
        )
        self.register_buffer("scale", self.network.quant_conv.weight.new_tensor(config.scale))

    def encode(self, pixels: Tensor) -> Tensor:
        """Maps pixels (batch, 3, size, size) in [-1, 1] to latents (batch, 4, size/8, size/8)."""
        return self.network.encode(pixels).latent_dist.mode().float() * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        """Maps latents (batch, 4, size/8, size/8) to pixels (batch, 3, size, size) in [-1, 1]."""
        return self.network.decode(latents / self.scale).sample

"""LSD's decoder: a UNet that denoises an autoencoder's latents, conditioned on the slots."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from slotseg.core.extras import import_extra
from slotseg.core.randomness import create_generator
from slotseg.core.types import Batch, Images, Masks, Slots, compute_cell_centers
from slotseg.layers.blocks import normalize_pixels
from slotseg.layers.positions import FourierPositionEmbedding, encode_positions
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.autoencoder import (
    LATENT_CHANNELS,
    STRIDE,
    Autoencoder,
    AutoencoderConfig,
)
from slotseg.methods.slots.decoders.base import DecoderConfig, DecoderOutput, ImageDecoder

_TIMESTEP_COUNT = 1000
_FIRST_BETA = 0.00085
_LAST_BETA = 0.012
_ATTENTION_HEADS = 4
_INPUT_OCTAVE_COUNT = 3


class DiffusionDecoderConfig(DecoderConfig):
    """A latent diffusion decoder. It needs the `diffusion` extra."""

    kind: Literal["diffusion"] = "diffusion"
    """Selects this decoder."""
    autoencoder: AutoencoderConfig = AutoencoderConfig()
    """The frozen autoencoder."""
    widths: tuple[PositiveInt, ...] = Field((128, 256, 512), min_length=1)
    """The UNet's channels at each resolution."""
    layers: PositiveInt = 2
    """The number of residual blocks at each resolution."""
    groups: PositiveInt = 32
    """The number of groups in each GroupNorm."""
    sampling_steps: int = Field(50, ge=1, le=_TIMESTEP_COUNT)
    """The number of DDIM steps that generate an image."""
    target: Literal["epsilon", "v_prediction"] = "epsilon"
    """What the UNet predicts. At high noise, a small error in epsilon ruins a sample."""
    beta_schedule: Literal["linear", "scaled_linear"] = "linear"
    """The noise schedule."""
    position_encoding: Literal["attention", "input", "none"] = "attention"
    """Adds a position embedding before every attention, or to the input channels."""
    latent_limit: float = Field(4.0, gt=0)
    """Sampling clips the predicted latents to this magnitude."""

    @property
    def stride(self) -> int:
        """The autoencoder's stride."""
        return STRIDE

    def build(self, context: BuildContext) -> "DiffusionDecoder":
        """Builds the decoder for `context.slot_width` and `context.image_size`."""
        return DiffusionDecoder(self, context.slot_width, context.image_size)


class DiffusionDecoder(ImageDecoder):
    """Has no masks of its own, and passes on the slots' attention.

    Args:
        config: The settings.
        slot_width: The width of a slot.
        image_size: The height and width of the output.
    """

    def __init__(self, config: DiffusionDecoderConfig, slot_width: int, image_size: int) -> None:
        super().__init__()
        diffusers = import_extra("diffusers", "diffusion")
        self._config = config
        self._latent_size = image_size // STRIDE
        self.autoencoder = Autoencoder(config.autoencoder).requires_grad_(False)
        input_channels = LATENT_CHANNELS
        if config.position_encoding == "input":
            input_channels += 4 * _INPUT_OCTAVE_COUNT
        self.unet: Any = diffusers.UNet2DConditionModel(
            in_channels=input_channels,
            out_channels=LATENT_CHANNELS,
            down_block_types=["CrossAttnDownBlock2D"] * len(config.widths),
            up_block_types=["CrossAttnUpBlock2D"] * len(config.widths),
            block_out_channels=config.widths,
            layers_per_block=config.layers,
            norm_num_groups=config.groups,
            cross_attention_dim=slot_width,
            attention_head_dim=_ATTENTION_HEADS,
        )
        if config.position_encoding == "attention":
            for module in list(self.unet.modules()):
                if isinstance(module, diffusers.Transformer2DModel):
                    module.position_embedding = FourierPositionEmbedding(module.in_channels)
                    module.register_forward_pre_hook(_add_position_embedding)
        self._scheduler: Any = diffusers.DDIMScheduler(
            num_train_timesteps=_TIMESTEP_COUNT,
            beta_start=_FIRST_BETA,
            beta_end=_LAST_BETA,
            beta_schedule=config.beta_schedule,
            clip_sample_range=config.latent_limit,
            prediction_type=config.target,
        )

    @torch.no_grad()
    def encode_targets(self, images: Images | None) -> Tensor:
        """Returns the latents (batch, 4, size / 8, size / 8) of images (batch, 3, size, size)."""
        return self.autoencoder.encode(normalize_pixels(images))

    def forward(self, slots: Slots, batch: Batch) -> DecoderOutput:
        """Returns the denoising loss on `batch.targets`, or else on the latents of the images."""
        latents = self.encode_targets(batch.images) if batch.targets is None else batch.targets
        noise = torch.randn_like(latents)
        timesteps = torch.randint(_TIMESTEP_COUNT, latents.shape[:1], device=latents.device)
        noisy = self._scheduler.add_noise(latents, noise, timesteps)
        target = noise
        if self._config.target == "v_prediction":
            target = self._scheduler.get_velocity(latents, noise, timesteps)
        loss = F.mse_loss(self._run_unet(noisy, timesteps, slots), target)
        return DecoderOutput(slots.attention, {"noise": loss})

    def render_slots(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Samples pixels (batch, 3, size, size), and returns them with the slots' attention."""
        # One fixed initial noise makes an image a function of its slots. Stored runs depend on the
        # name of this random stream.
        shape = LATENT_CHANNELS, self._latent_size, self._latent_size
        noise = torch.randn(shape, generator=create_generator("sampling"))
        latents = noise.to(slots.vectors.device).expand(len(slots.vectors), -1, -1, -1)
        self._scheduler.set_timesteps(self._config.sampling_steps)
        for timestep in self._scheduler.timesteps:
            prediction = self._run_unet(latents, timestep, slots)
            latents = self._scheduler.step(prediction, timestep, latents).prev_sample
        return self.autoencoder.decode(latents), slots.attention

    def _run_unet(self, latents: Tensor, timesteps: Tensor, slots: Slots) -> Tensor:
        if self._config.position_encoding == "input":
            centers = compute_cell_centers(self._latent_size, self._latent_size, latents.device)
            encoding = encode_positions(centers, _INPUT_OCTAVE_COUNT).permute(2, 0, 1)
            latents = torch.cat([latents, encoding.expand(len(latents), -1, -1, -1)], 1)
        return self.unet(latents, timesteps, slots.vectors).sample.float()


def _add_position_embedding(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    maps, *other_inputs = inputs
    centers = compute_cell_centers(maps.shape[2], maps.shape[3], maps.device)
    embedding = module.get_submodule("position_embedding")(centers).permute(2, 0, 1)
    return maps + embedding, *other_inputs

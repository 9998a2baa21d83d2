"""Stochastic video generation with a learned prior (SVG-LP; Denton and Fergus 2018)."""

from typing import ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from slotseg.backbones.vgg import LAYER_NAMES
from slotseg.core.hardware import disable_autocast
from slotseg.core.types import Clips, Images, Masks, Slots
from slotseg.layers.blocks import denormalize_pixels, normalize_pixels
from slotseg.methods.video_prediction.base import VideoModel, VideoModelConfig
from slotseg.methods.video_prediction.dcgan import (
    LEVEL_COUNT,
    STRIDE,
    FrameEncoder,
    PixelDecoder,
    list_level_widths,
)
from slotseg.methods.video_prediction.flow_decoder import (
    MOTION_DOWNSCALING,
    MOTION_INPUT_CHANNELS,
    MOTION_LEVEL_COUNT,
    FlowDecoder,
    build_motion_inputs,
)
from slotseg.methods.video_prediction.frame_selection import select_frames
from slotseg.methods.video_prediction.perceptual import FeatureGrids, PerceptualConfig

_TRANSLATION_DIM = 2
# The latent has a standard deviation of one at initialization, which is then a quarter of a pixel.
_LATENT_UNITS_PER_PIXEL = 4.0

_LstmState = tuple[Tensor, Tensor] | None


class SvgConfig(VideoModelConfig):
    """SVG-LP, optionally with the perceptual features of the Perceptual Slot Attention paper."""

    stride: ClassVar[int] = STRIDE

    kind: Literal["svg"] = "svg"
    """Selects this model."""
    width: PositiveInt = 32
    """The channel count of the encoder's first level, which each further level doubles."""
    embedding_dim: PositiveInt = 128
    """The length of a frame's embedding (SVG's g)."""
    latent: NonNegativeInt = 10
    """The length of the latent vector (SVG's z). With 0, the model is deterministic."""
    lstm_hidden_dim: PositiveInt = 256
    """The hidden size of the prior, the posterior and the predictor."""
    decoder: Literal["flow", "pixels"] = "flow"
    """`flow` warps the last context frame; `pixels` generates each frame, as published."""
    copies: bool = False
    """Gives the `pixels` decoder a copy gate to the last context frame."""
    feedback: bool = True
    """Whether the model is autoregressive. If not, only the LSTM states advance in the future."""
    error: Literal["mse", "ssim"] = "mse"
    """The reconstruction loss: mean squared error, as published, or SSIM plus L1."""
    kl_weight: float = Field(1e-4, ge=0)
    """The weight of the KL divergence between the posterior and the prior."""
    perception: PerceptualConfig | None = None
    """VGG16 features that are joined to each frame's embedding."""

    @model_validator(mode="after")
    def _validate_decoder(self) -> Self:
        if self.whole_frames:
            raise ValueError("an svg model takes squares only; set whole_frames=null")
        if self.decoder == "flow" and (self.copies or not self.feedback):
            raise ValueError("copies=true and feedback=false need decoder=pixels")
        if self.decoder == "flow" and 0 < self.latent < _TRANSLATION_DIM:
            raise ValueError(f"decoder=flow needs latent=0 or at least {_TRANSLATION_DIM}")
        return self

    @property
    def first_target_time(self) -> int:
        """The index of a window's first frame that is reconstructed in training."""
        return self.context if self.decoder == "flow" else 1

    def build(self) -> "Svg":
        """Returns the untrained model."""
        return Svg(self)


class SvgOutput(NamedTuple):
    """The result of teacher forcing."""

    pixels: Float[Tensor, "batch targets 3 height width"]
    """The reconstruction of the target frames, from 0 to 1."""
    divergence: Float[Tensor, "batch time"]
    """The KL divergence between the posterior and the prior from the second frame on, in nats."""
    slots: list[Slots]
    """The perceptual slots of each layer for all frames, with batch and time on one axis."""


class _Encoding(NamedTuple):
    embeddings: Float[Tensor, "batch time embedding_dim"]
    translations: Float[Tensor, "batch time translation_dim"]
    """The measured motion into each frame, in pixels. The last axis is empty with `pixels`."""
    skips: list[Float[Tensor, "batch time rows columns channels"]]
    slots: list[Slots]


class _LstmHead(nn.Module):
    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int, layer_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_dim, hidden_dim)
        self.output = nn.Linear(hidden_dim, output_dim)
        self.lstm = nn.LSTM(hidden_dim, hidden_dim, layer_count, batch_first=True)

    def forward(self, inputs: Tensor, state: _LstmState = None) -> tuple[Tensor, _LstmState]:
        # cuDNN's LSTM autocasts to fp16, in which the gradients of a mean squared error underflow.
        with disable_autocast(inputs):
            hidden, state = self.lstm(self.embed(inputs), state)
            return self.output(hidden), state


class Svg(VideoModel):
    """An encoder, three LSTMs (prior, posterior and predictor) and a decoder.

    With the flow decoder, the encoder also reads frame differences and optical flow, and the first
    two latent dimensions are the frame's dominant translation: the posterior's mean is an offset
    from the measured translation, and the prior's from that of the frame before.

    Args:
        config: The architecture.
    """

    def __init__(self, config: SvgConfig) -> None:
        super().__init__()
        self.config = config
        self._has_flow = config.decoder == "flow"
        self.is_stochastic = config.latent > 0
        width, embedding_dim, image_size = config.width, config.embedding_dim, config.image_size
        self.decoder: FlowDecoder | PixelDecoder
        if self._has_flow:
            widths = list_level_widths(width, MOTION_LEVEL_COUNT)
            input_size = image_size // MOTION_DOWNSCALING
            self.encoder = FrameEncoder(MOTION_INPUT_CHANNELS, widths, embedding_dim, input_size)
            self.decoder = FlowDecoder(width, embedding_dim, config.latent, image_size)
        else:
            widths = list_level_widths(width, LEVEL_COUNT)
            self.encoder = FrameEncoder(3, widths, embedding_dim, image_size)
            self.decoder = PixelDecoder(width, embedding_dim, image_size, config.copies)
        input_dim = embedding_dim + (_TRANSLATION_DIM if self._has_flow else 0)
        hidden_dim = config.lstm_hidden_dim
        if self.is_stochastic:
            self.prior = _LstmHead(input_dim, hidden_dim, 2 * config.latent, 1)
            self.posterior = _LstmHead(input_dim, hidden_dim, 2 * config.latent, 1)
        self.predictor = _LstmHead(input_dim + config.latent, hidden_dim, embedding_dim, 2)
        self.perception = config.perception.build() if config.perception else None
        if self.perception:
            self.fusion = nn.Linear(embedding_dim + self.perception.output_dim, embedding_dim)

    def forward(
        self,
        clips: Clips,
        grids: FeatureGrids | None = None,
        target_times: Int[Tensor, "batch targets"] | None = None,
        slot_gradient_times: Int[Tensor, "batch frames"] | None = None,
    ) -> SvgOutput:
        """Reconstructs frames all at once by teacher forcing, with latents from the posterior.

        Args:
            clips: Frames of shape (batch, time, 3, height, width).
            grids: The cached VGG16 features of `clips`, or None to compute them.
            target_times: The indices of the frames to reconstruct, none below the config's
                `first_target_time`. By default, all.
            slot_gradient_times: The frames whose slots get a gradient. By default, all.

        Returns:
            The reconstructions, the KL divergence and the slots.
        """
        batch_size, frame_count = clips.shape[:2]
        context = self.config.context
        if target_times is None:
            times = torch.arange(self.config.first_target_time, frame_count, device=clips.device)
            target_times = times.expand(batch_size, -1)
        encoding = self._encode_clips(clips, grids, slot_gradient_times)
        inputs, latents, divergence, _ = self._infer_latents(encoding)
        predicted, _ = self.predictor(torch.cat([inputs, latents], 2))
        translations = self._read_translations(latents, encoding.translations[:, :-1])

        # A frame is decoded from the one before it, but never from a frame after the context.
        first_source_time = self.config.first_target_time - 1
        sources = self._prepare_sources(encoding.skips, clips[:, :context], first_source_time)
        step_indices = target_times - 1 - first_source_time
        source_indices = step_indices.clamp_max(context - 1 - first_source_time)
        pixels = self._decode_frames(
            select_frames(predicted, target_times - 1),
            select_frames(latents, target_times - 1),
            select_frames(translations[:, first_source_time:].cumsum(1), step_indices),
            [select_frames(source, source_indices) for source in sources],
        )
        return SvgOutput(pixels.unflatten(0, (batch_size, -1)), divergence, encoding.slots)

    def predict(
        self, context: Clips, frame_count: int, sample_count: int = 1, noise: Tensor | None = None
    ) -> Clips:
        """Predicts frame by frame, with latents from the prior. See `VideoModel.predict`.

        `noise` replaces the random draws. It holds standard normal values for each frame but the
        first, of shape (sample_count * batch, context + frame_count - 1, latent).
        """
        rows = torch.arange(len(context), device=context.device).repeat(sample_count)
        encoding = self._encode_clips(context)
        last_sources = self._prepare_sources(encoding.skips, context, context.shape[1] - 1)
        sources = [source[rows] for source in last_sources]
        slot_vectors = [
            slots.vectors.unflatten(0, context.shape[:2])[rows, -1] for slots in encoding.slots
        ]
        encoding = _Encoding(encoding.embeddings[rows], encoding.translations[rows], [], [])
        inputs, latents, _, prior_state = self._infer_latents(encoding, noise)
        _, predictor_state = self.predictor(torch.cat([inputs, latents], 2))

        first, frames = context[rows, 0], [context[rows, -1]]
        displacement = torch.zeros_like(encoding.translations[:, -1:])
        for step in range(frame_count):
            if step and self.config.feedback:
                encoding = self._encode_frames(
                    frames[-1][:, None], frames[-2], first, previous_slots=slot_vectors
                )
                slot_vectors = [slots.vectors for slots in encoding.slots]
            translations = encoding.translations[:, -1:]
            inputs = torch.cat([encoding.embeddings[:, -1:], translations], 2)
            if step and not self.config.feedback:
                inputs = torch.zeros_like(inputs)
            latents = inputs[..., :0]
            if self.is_stochastic:
                parameters, prior_state = self.prior(inputs, prior_state)
                prior = self._build_distribution(parameters, translations)
                latents = _sample_latents(prior, noise, context.shape[1] - 1 + step)
            predicted, predictor_state = self.predictor(
                torch.cat([inputs, latents], 2), predictor_state
            )
            displacement = displacement + self._read_translations(latents, translations)
            pixels = self._decode_frames(predicted, latents, displacement, sources)
            frames.append(denormalize_pixels(2 * pixels - 1))
        return torch.stack(frames[1:], 1)

    def compute_slot_masks(self, context: Clips) -> dict[str, Masks]:
        """Computes each VGG16 layer's attention masks. See `VideoModel.compute_slot_masks`."""
        layers = zip(LAYER_NAMES, self._encode_clips(context).slots, strict=False)
        return {
            name: slots.attention.unflatten(0, context.shape[:2])[:, -1] for name, slots in layers
        }

    def _encode_clips(
        self,
        clips: Clips,
        grids: FeatureGrids | None = None,
        slot_gradient_times: Tensor | None = None,
    ) -> _Encoding:
        return self._encode_frames(clips, clips[:, 0], clips[:, 0], grids, slot_gradient_times)

    def _encode_frames(
        self,
        clips: Clips,
        previous: Images,
        first: Images,
        grids: FeatureGrids | None = None,
        slot_gradient_times: Tensor | None = None,
        previous_slots: list[Tensor] | None = None,
    ) -> _Encoding:
        """Encodes `clips`, which follow the frames `previous` in videos that start with `first`."""
        shape, images = clips.shape[:2], clips.flatten(0, 1)
        if self._has_flow:
            inputs, translations = build_motion_inputs(clips, previous, first)
        else:
            inputs = normalize_pixels(images)
            translations = inputs.new_zeros(len(images), 0)
        embeddings, skips = self.encoder(inputs)
        slots: list[Slots] = []
        if self.perception:
            grids = grids or self.perception.extract_features(images)
            summary, slots = self.perception.summarize_features(
                grids, len(clips), previous_slots, slot_gradient_times
            )
            embeddings = self.fusion(torch.cat([embeddings, summary], 1)).tanh()
        return _Encoding(
            embeddings.float().unflatten(0, shape),
            translations.unflatten(0, shape),
            [_to_clip_grids(skip, len(clips)) for skip in skips],
            slots,
        )

    def _infer_latents(
        self, encoding: _Encoding, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, _LstmState]:
        """Returns the predictor's inputs, the posterior's latents, their KL and the prior state."""
        features = torch.cat([encoding.embeddings, encoding.translations], 2)
        inputs = features[:, :-1]
        if not self.config.feedback:
            is_context = torch.arange(inputs.shape[1], device=inputs.device) < self.config.context
            inputs = inputs * is_context[:, None]
        if not self.is_stochastic:
            return inputs, inputs[..., :0], torch.zeros_like(inputs[..., 0]), None
        prior_parameters, prior_state = self.prior(inputs)
        posterior_parameters, _ = self.posterior(features[:, 1:])
        prior = self._build_distribution(prior_parameters, encoding.translations[:, :-1])
        posterior = self._build_distribution(posterior_parameters, encoding.translations[:, 1:])
        latents = _sample_latents(posterior, noise, 0)
        return inputs, latents, kl_divergence(posterior, prior).sum(2), prior_state

    def _build_distribution(self, parameters: Tensor, translations: Tensor) -> Normal:
        mean, log_variance = parameters.chunk(2, -1)
        padding = self.config.latent - translations.shape[-1]
        mean = mean + F.pad(_LATENT_UNITS_PER_PIXEL * translations, (0, padding))
        return Normal(mean, (log_variance / 2).exp(), validate_args=False)

    def _read_translations(self, latents: Tensor, previous_translations: Tensor) -> Tensor:
        """Returns the translation that `latents` hold. Without latents, the motion continues."""
        if not self.is_stochastic:
            return previous_translations
        return latents[..., : previous_translations.shape[-1]] / _LATENT_UNITS_PER_PIXEL

    def _prepare_sources(
        self, skips: list[Tensor], context: Clips, first_time: int
    ) -> list[Tensor]:
        """Returns what the decoder reads of the context frames from `first_time` on."""
        times = slice(first_time, context.shape[1])
        skips = [_to_feature_maps(skip[:, times]) for skip in skips]
        if isinstance(self.decoder, FlowDecoder):
            sources = self.decoder.prepare_source(skips, context)
        else:
            sources = [*self.decoder.project_skips(skips), context[:, times].flatten(0, 1)]
        return [_to_clip_grids(source, len(context)) for source in sources]

    def _decode_frames(
        self, predicted: Tensor, latents: Tensor, displacements: Tensor, sources: list[Tensor]
    ) -> Tensor:
        """Decodes inputs of shape (batch, time, ...) to frames with batch and time on one axis."""
        embeddings, source = predicted.tanh().flatten(0, 1), list(map(_to_feature_maps, sources))
        if not self._has_flow:
            return self.decoder(embeddings, source[:-1], source[-1])
        condition = torch.cat([embeddings, latents.flatten(0, 1) / _LATENT_UNITS_PER_PIXEL], 1)
        return self.decoder(condition, displacements.flatten(0, 1), source)


def _sample_latents(distribution: Normal, noise: Tensor | None, first_step: int) -> Tensor:
    """Samples (batch, time, latent) values. Any `noise` is read from `first_step` on."""
    if noise is None:
        return distribution.rsample()
    steps = noise.narrow(1, first_step, distribution.loc.shape[1])
    return distribution.loc + distribution.scale * steps


def _to_feature_maps(grids: Tensor) -> Tensor:
    """Views (batch, time, rows, columns, channels) as channels-last maps of single frames."""
    return grids.flatten(0, 1).permute(0, 3, 1, 2)


def _to_clip_grids(maps: Tensor, clip_count: int) -> Tensor:
    """The inverse of `_to_feature_maps`."""
    return maps.permute(0, 2, 3, 1).unflatten(0, (clip_count, -1))

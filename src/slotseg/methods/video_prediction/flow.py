"""The model of `quick-video`, which splats the last frame's moving layer along predicted paths."""

from typing import ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from slotseg.core.types import Clips, FeatureGrid, Masks, compute_grid_positions
from slotseg.layers.blocks import build_mlp, build_transformer, denormalize_pixels
from slotseg.layers.slot_attention import SlotAttentionConfig
from slotseg.methods.video_prediction.base import VideoModel, VideoModelConfig
from slotseg.methods.video_prediction.warping import splat_forward

# A trajectory is quadratic in time: it has a velocity and an acceleration.
_TRAJECTORY_TERM_COUNT = 2
_OUTPUT_WEIGHT_SCALE = 0.01


class FlowConfig(VideoModelConfig):
    """A deterministic U-Net that predicts all future frames from the context at once."""

    stride: ClassVar[int] = 8

    kind: Literal["flow"] = "flow"
    """Selects this model."""
    whole_frames: int | None = Field(384 * 288, ge=32 * 32)
    """If set, frames keep their aspect ratio and at most this many pixels; training uses crops."""
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (32, 64, 96)
    """The channel counts at a half, a quarter and an eighth of the resolution."""
    grouping: SlotAttentionConfig | None = None
    """Slots whose pixels share a trajectory. They add nothing measurable."""
    warped_channels: NonNegativeInt = 8
    """The number of feature channels that are warped with the pixels, for the refinement head."""
    difference_gain: float = Field(8.0, gt=0)
    """Scales frame differences, which are small, to the unit scale of the network."""

    def build(self) -> "FlowPredictor":
        """Returns the untrained model."""
        return FlowPredictor(self)


class _Decomposition(NamedTuple):
    """The last context frame, as a static background and a moving foreground."""

    features: Float[Tensor, "batch channels rows columns"]
    background: Float[Tensor, "batch 3 height width"]
    foreground: Float[Tensor, "batch 4 height width"]
    """Alpha, then premultiplied RGB. Composited over the background, it equals the frame."""
    trajectories: Float[Tensor, "batch terms 2 height width"]
    masks: Masks | None


def _build_convolution(input_channels: int, output_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(input_channels, output_channels, 3, stride, 1)


def _initialize_near_zero(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Scales down an output layer, so that the untrained model repeats the last frame."""
    for parameter in layer.parameters():
        parameter.data *= _OUTPUT_WEIGHT_SCALE
    return layer


def _to_channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


class _ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.SiLU(), _build_convolution(width, width), nn.SiLU(), _build_convolution(width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + super().forward(hidden)


class _SlotMotion(nn.Module):
    """Groups the features into slots, lets them interact, and predicts one trajectory for each."""

    def __init__(self, config: SlotAttentionConfig, channel_count: int) -> None:
        super().__init__()
        self.grouping = config.build(channel_count)
        self.interaction = build_transformer(config.width, 1, 1)
        output_dim = channel_count + 2 * _TRAJECTORY_TERM_COUNT
        self.to_updates = _initialize_near_zero(nn.Linear(config.width, output_dim))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Masks]:
        grid = hidden.permute(0, 2, 3, 1)
        slots = self.grouping(FeatureGrid(grid, compute_grid_positions(grid)))
        slot_updates = self.to_updates(self.interaction(slots.vectors))
        updates = torch.einsum("bkhw,bkc->bhwc", slots.attention, slot_updates)
        feature_update, trajectories = updates.permute(0, 3, 1, 2).split(hidden.shape[1], 1)
        return hidden + feature_update, trajectories, slots.attention


class FlowPredictor(VideoModel):
    """Splits the last frame into two layers, moves the foreground, and refines the composite.

    Args:
        config: The architecture.
    """

    is_stochastic = False

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self._config = config
        fine, middle, coarse = config.widths
        self.fine = nn.Sequential(
            nn.Conv2d(3 * config.context, fine, 4, 2, 1), _ResidualBlock(fine)
        )
        self.middle = nn.Sequential(_build_convolution(fine, middle, 2), _ResidualBlock(middle))
        self.coarse = nn.Sequential(
            _build_convolution(middle, coarse, 2),
            _ResidualBlock(coarse),
            nn.Conv2d(coarse, middle, 1),
            nn.Upsample(scale_factor=2),
        )
        self.slots = _SlotMotion(config.grouping, middle) if config.grouping else None
        self.up = nn.Sequential(
            _ResidualBlock(middle), nn.Conv2d(middle, fine, 1), nn.Upsample(scale_factor=2)
        )
        self.merge = _ResidualBlock(fine)
        layer_channels = 4 + 2 * _TRAJECTORY_TERM_COUNT
        self.to_layers = _initialize_near_zero(_build_convolution(fine, 4 * layer_channels))
        self.from_composite = nn.Conv2d(7, fine, 4, 2, 1)
        self.from_time = build_mlp(1, fine, 2 * fine)
        if config.warped_channels:
            self.to_warped_features = nn.Conv2d(fine, config.warped_channels, 1)
            self.from_warped_features = nn.Sequential(
                nn.Conv2d(config.warped_channels + fine, fine, 4, 2, 1),
                _ResidualBlock(fine),
                nn.Conv2d(fine, 4 * fine, 1),
                nn.PixelShuffle(2),
            )
        self.refinement_head = nn.Sequential(
            _ResidualBlock(fine), _initialize_near_zero(_build_convolution(fine, 4 * 3))
        )

    def forward(self, context: Clips, times: Int[Tensor, "batch count"]) -> Tensor:
        """Predicts selected future frames.

        Args:
            context: Frames of shape (batch, context, 3, height, width).
            times: Offsets from the last context frame, from 1, of shape (batch, count).

        Returns:
            Pixels from -1 to 1, of shape (batch, count, 3, height, width).
        """
        layers, time_count = self._decompose_context(context), times.shape[1]
        future, difference_gain = self._config.future, self._config.difference_gain
        last_frame = context[:, -1] / 127.5 - 1
        features, background, foreground, last_frame = (
            maps.repeat_interleave(time_count, 0)
            for maps in (layers.features, layers.background, layers.foreground, last_frame)
        )
        elapsed = times[:, :, None, None, None].float()
        velocity, acceleration = layers.trajectories[:, None].unbind(2)
        flow = (elapsed * (velocity + acceleration * elapsed / future)).flatten(0, 1)
        alpha, colors = splat_forward(foreground, flow).split([1, 3], 1)
        composite = colors / alpha.clamp_min(1) + (1 - alpha).clamp_min(0) * background

        inputs = torch.cat([composite, (composite - last_frame) * difference_gain / 2, alpha], 1)
        modulation = self.from_time(times.reshape(-1, 1) * (4 / future) - 2)
        gain, shift = modulation[..., None, None].chunk(2, 1)
        hidden = self.from_composite(_to_channels_last(inputs))
        hidden = hidden + torch.addcmul(shift, features, 1 + gain)
        if self._config.warped_channels:
            values = self.to_warped_features(layers.features).float()
            values = values.repeat_interleave(time_count, 0) * F.avg_pool2d(foreground[:, :1], 2)
            warped_features = splat_forward(values, F.avg_pool2d(flow / 2, 2).detach())
            inputs = _to_channels_last(torch.cat([warped_features, hidden], 1))
            hidden = hidden + self.from_warped_features(inputs)
        correction = F.pixel_shuffle(self.refinement_head(hidden), 2).float() / difference_gain
        return (composite + correction).unflatten(0, times.shape)

    def predict(self, context: Clips, frame_count: int, sample_count: int = 1) -> Clips:
        """Predicts `future` frames at a time, and feeds them back. See `VideoModel.predict`."""
        future = self._config.future
        times = torch.arange(1, future + 1, device=context.device).expand(len(context), -1)
        frames = context
        for _ in range(0, frame_count, future):
            pixels = self(frames[:, -self._config.context :], times)
            frames = torch.cat([frames, denormalize_pixels(pixels)], 1)
        predicted = frames[:, context.shape[1] :][:, :frame_count]
        return torch.cat([predicted] * sample_count)

    def compute_slot_masks(self, context: Clips) -> dict[str, Masks]:
        """Computes the masks of the motion slots. See `VideoModel.compute_slot_masks`."""
        masks = self._decompose_context(context).masks
        return {} if masks is None else {"motion": masks}

    def _decompose_context(self, context: Clips) -> _Decomposition:
        frames = context / 127.5 - 1
        last_frame = frames[:, -1]
        differences = frames.diff(dim=1).flatten(1, 2) * self._config.difference_gain
        fine = self.fine(_to_channels_last(torch.cat([2 * last_frame, differences], 1)))
        middle = self.middle(fine)
        middle = middle + self.coarse(middle)
        slot_trajectories, masks = last_frame.new_zeros(()), None
        if self.slots:
            middle, coarse_trajectories, masks = self.slots(middle)
            slot_trajectories = F.interpolate(
                coarse_trajectories.float(), scale_factor=4, mode="bilinear"
            )
        features = self.merge(fine + self.up(middle))
        maps = F.pixel_shuffle(self.to_layers(features), 2).float().contiguous()
        alpha = maps[:, :1].sigmoid()
        background = last_frame + maps[:, 1:4]
        foreground = torch.cat([alpha, last_frame - (1 - alpha) * background], 1)
        trajectories = (maps[:, 4:] + slot_trajectories).unflatten(1, (-1, 2))
        return _Decomposition(features, background, foreground, trajectories, masks)

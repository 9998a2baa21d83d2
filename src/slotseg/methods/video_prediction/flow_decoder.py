"""SVG-LP's decoder that moves pixels, and the motion inputs of its encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotseg.core.hardware import disable_autocast
from slotseg.core.types import Clips, Images
from slotseg.methods.video_prediction.dcgan import (
    LEVEL_COUNT,
    STRIDE,
    build_activation,
    build_upsampling_layers,
    list_level_widths,
    unflatten_grid,
)
from slotseg.methods.video_prediction.warping import estimate_motion, warp_backward

MOTION_DOWNSCALING = 2
"""The encoder reads frames that are this many times smaller, which replaces its first level."""
MOTION_LEVEL_COUNT = LEVEL_COUNT - 1
MOTION_INPUT_CHANNELS = 11
"""RGB, its differences from the previous and from the first frame, and optical flow."""

_APPEARANCE_CHANNELS = 9
_DETAIL_WIDTH = 16
# For each of the two layers and each axis: a factor on the displacement, and a residual flow.
_FLOW_CHANNELS = 8
_FLOW_GAIN = 2.0
_OPACITY_GAIN = 4.0
# Small output weights make an untrained decoder give the background almost no flow.
_OUTPUT_WEIGHT_SCALE = 0.05
_CONDITION_UNITS_PER_PIXEL = 0.25
# The standard deviation of the kernel that fills the background, in pixels.
_FILL_DEVIATION = 2.5
_MIN_FILL_WEIGHT = 1e-3


def build_motion_inputs(clips: Clips, previous: Images, first: Images) -> tuple[Tensor, Tensor]:
    """Computes the encoder's inputs, at half the resolution of the frames.

    Args:
        clips: Frames of shape (batch, time, 3, height, width).
        previous: The frame before each clip, of shape (batch, 3, height, width).
        first: The first frame of each clip's video, of the same shape.

    Returns:
        Maps with `MOTION_INPUT_CHANNELS` channels, and the (x, y) translation into each frame in
        pixels of `clips`. Both have batch and time on one axis.
    """
    frames = _downscale_frames(torch.cat([first[:, None], previous[:, None], clips], 1))
    pixels, before = frames[:, 2:], frames[:, 1:-1]
    motion = estimate_motion(before.flatten(0, 1), pixels.flatten(0, 1))
    appearance = _describe_appearance(pixels, before, frames[:, :1]).flatten(0, 1)
    inputs = torch.cat([appearance, 2 * MOTION_DOWNSCALING * motion.flow], 1)
    translations = MOTION_DOWNSCALING * motion.translation
    return inputs.contiguous(memory_format=torch.channels_last), translations


def _downscale_frames(clips: Clips) -> Tensor:
    """Returns the mean of each 2 x 2 block, from 0 to 1."""
    rows = clips[..., ::2, :].short() + clips[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / (4 * 255)


def _describe_appearance(pixels: Tensor, before: Tensor, first: Tensor) -> Tensor:
    # The gains bring the groups of channels to a similar scale.
    return torch.cat([pixels - 0.5, 4 * (pixels - before), 2 * (pixels - first)], -3)


def _fill_background(pixels: Tensor, visibility: Tensor) -> Tensor:
    """Returns the Gaussian mean of the pixels around each pixel, weighted by `visibility`."""
    positions = torch.arange(pixels.shape[-1], device=pixels.device)
    kernel = ((positions[:, None] - positions).square() / (-2 * _FILL_DEVIATION**2)).exp()
    kernel = F.threshold(kernel, _MIN_FILL_WEIGHT, 0.0)
    weights = visibility.square() + _MIN_FILL_WEIGHT
    with disable_autocast(pixels):
        sums = kernel @ torch.cat([pixels * weights, weights], 1) @ kernel
    return sums[:, :3] / sums[:, 3:]


class LayerSplitter(nn.Module):
    """Splits the last context frame into a foreground layer and the background behind it.

    Args:
        widths: The channel count of each encoder level, from coarse to fine.
    """

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        output_widths = [*widths[1:], _DETAIL_WIDTH]
        self.from_hidden = build_upsampling_layers([widths[0], *output_widths])
        self.activations = nn.ModuleList(map(build_activation, output_widths))
        self.to_full_size = nn.ConvTranspose2d(
            _DETAIL_WIDTH, _DETAIL_WIDTH, MOTION_DOWNSCALING, MOTION_DOWNSCALING, bias=False
        )
        self.from_appearance = nn.Conv2d(_APPEARANCE_CHANNELS, _DETAIL_WIDTH, 3, padding=1)
        self.to_logits = nn.Conv2d(_DETAIL_WIDTH, 2, 3, padding=1)

    def forward(self, skips: list[Tensor], context: Clips) -> tuple[Tensor, Tensor]:
        """Splits frames.

        Args:
            skips: The encoder's features of the last context frame, from coarse to fine.
            context: Frames of shape (batch, context, 3, height, width).

        Returns:
            The foreground as premultiplied RGBA, and the background as RGB, both from 0 to 1.
        """
        first, before, last = (context[:, time].contiguous() / 255 for time in (0, -2, -1))
        hidden = skips[0]
        for level, activation in enumerate(self.activations, start=1):
            hidden = self.from_hidden[level - 1](hidden)
            hidden = activation(hidden + skips[level] if level < len(skips) else hidden)
        appearance = _describe_appearance(last, before, first)
        details = self.from_appearance(appearance.contiguous(memory_format=torch.channels_last))
        logits = self.to_logits(F.leaky_relu_(details.add_(self.to_full_size(hidden)), 0.2))
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        opacity, first_frame_gate = (_OPACITY_GAIN * logits).sigmoid().split(1, 1)
        hidden_background = _fill_background(last, 1 - opacity).lerp(first, first_frame_gate)
        return torch.cat([opacity * last, opacity], 1), last.lerp(hidden_background, opacity)


class FlowDecoder(nn.Module):
    """A decoder that warps two layers of the last context frame, and composites them.

    Each layer's flow is a predicted multiple of the latents' displacement, plus a dense residual.

    Args:
        width: The channel count of the encoder's first level.
        embedding_dim: The length of the predicted embedding.
        latent_dim: The length of the latent vector.
        image_size: The height and width of a frame.
    """

    def __init__(self, width: int, embedding_dim: int, latent_dim: int, image_size: int) -> None:
        super().__init__()
        self._grid_size = image_size // STRIDE
        widths = list_level_widths(width, MOTION_LEVEL_COUNT)[::-1]
        condition_dim = embedding_dim + latent_dim + 2
        self.splitter = LayerSplitter(widths)
        self.from_condition = nn.Linear(condition_dim, widths[0] * self._grid_size**2, bias=False)
        self.to_gains = nn.ModuleList(nn.Linear(condition_dim, outputs) for outputs in widths)
        self.activations = nn.ModuleList(map(build_activation, widths))
        self.from_hidden = build_upsampling_layers(widths)
        self.from_skips = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False) for channels in widths
        )
        self.to_flow = nn.Conv2d(widths[-1], _FLOW_CHANNELS, 3, padding=1)
        for parameter in self.to_flow.parameters():
            parameter.data *= _OUTPUT_WEIGHT_SCALE

    def prepare_source(self, skips: list[Tensor], context: Clips) -> list[Tensor]:
        """Computes what `forward` needs of a clip. The arguments are those of `LayerSplitter`."""
        projected = [layer(skip) for layer, skip in zip(self.from_skips, skips, strict=True)]
        return [*projected, *self.splitter(skips, context)]

    def forward(self, condition: Tensor, displacement: Tensor, source: list[Tensor]) -> Tensor:
        """Decodes frames.

        Args:
            condition: The predicted embeddings joined with the latents, of shape (batch, length).
            displacement: The dominant (x, y) motion since the last context frame, in pixels, of
                shape (batch, 2).
            source: The result of `prepare_source` for each frame's clip.

        Returns:
            Pixels from about 0 to 1, of shape (batch, 3, height, width).
        """
        *skips, foreground, background = source
        condition = torch.cat([condition, _CONDITION_UNITS_PER_PIXEL * displacement], 1)
        hidden = unflatten_grid(self.from_condition(condition), self._grid_size)
        for level, skip in enumerate(skips):
            if level:
                hidden = self.from_hidden[level - 1](hidden)
            gain = 1 + self.to_gains[level](condition)[..., None, None]
            hidden = self.activations[level](hidden + skip) * gain
        outputs = self.to_flow(hidden).to(torch.float32, memory_format=torch.contiguous_format)
        factors, residuals = outputs.unflatten(1, (2, 2, 2)).unbind(1)
        displacement = displacement[..., None, None]
        foreground_flow, background_flow = (
            factors * displacement[:, None] + _FLOW_GAIN * residuals
        ).unbind(1)
        foreground = self._warp_layer(foreground, foreground_flow + displacement)
        background = self._warp_layer(background, background_flow)
        return foreground[:, :3] + (1 - foreground[:, 3:]) * background

    def _warp_layer(self, layer: Tensor, flow: Tensor) -> Tensor:
        flow = F.interpolate(flow, layer.shape[2:], mode="bilinear")
        # Bicubic sampling is sharper, but takes five times as long.
        return warp_backward(layer, flow, "bilinear" if self.training else "bicubic")

"""A small U-Net that detects one camera's moving objects, from a frame and its background.

Each pixel votes for its object's centre, as in Panoptic-DeepLab (Cheng et al. 2020).
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import PositiveInt
from scipy.spatial import KDTree
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.types import Images, Labels

OBJECT_SIZE = 20
"""Frames are downscaled until a typical object's area is the square of this many pixels."""
OUTPUT_STRIDE = 2
"""The stride of the centre and offset maps, in pixels."""
_NETWORK_STRIDE = 16
_DIFFERENCE_GAIN = 3
_PEAK_WINDOW = 5
_MAX_VOTE_DISTANCE = 0.8 * OBJECT_SIZE
_MIN_OBJECT_PIXELS = 10


class DetectorConfig(Config):
    """The architecture of `Detector`."""

    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (12, 24, 48, 64)
    """The number of channels at strides 2, 4, 8 and 16."""


class DetectorOutput(NamedTuple):
    """The detector's dense predictions."""

    foreground_logits: Float[Tensor, "batch height width"]
    center_logits: Float[Tensor, "batch rows columns"]
    offsets: Float[Tensor, "batch 2 rows columns"]
    """From each cell to its object's centre, in units of `OBJECT_SIZE`."""


def _build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 2 + stride, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class Detector(nn.Module):
    """The network.

    Args:
        config: Its widths.
    """

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        widths = config.widths
        self.down = nn.ModuleList(_build_conv_block(*pair, 2) for pair in pairwise((7, *widths)))
        self.residuals = nn.ModuleList(_build_conv_block(width, width) for width in widths[1:])
        self.projections = nn.ModuleList(
            nn.Conv2d(coarse_width, fine_width, 1) for fine_width, coarse_width in pairwise(widths)
        )
        self.up = nn.ModuleList(_build_conv_block(width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], OUTPUT_STRIDE**2 + 3, 1)
        self.head.get_parameter("bias").data[: OUTPUT_STRIDE**2 + 1] = -3

    def forward(self, frames: Images, backgrounds: Images) -> DetectorOutput:
        """Runs on `frames` and aligned `backgrounds`, both of shape (batch, 3, height, width)."""
        height, width = frames.shape[2:]
        difference = ((frames.float() - backgrounds) * (_DIFFERENCE_GAIN / 128)).tanh()
        inputs = torch.cat([frames / 128 - 1, difference, difference.abs().amax(1, True)], 1)
        inputs = F.pad(inputs, (0, -width % _NETWORK_STRIDE, 0, -height % _NETWORK_STRIDE))
        skips = [self.down[0](inputs.contiguous(memory_format=torch.channels_last))]
        for down, residual in zip(self.down[1:], self.residuals, strict=True):
            hidden = down(skips[-1])
            skips.append(hidden + residual(hidden))
        hidden = skips.pop()
        for skip, projection, up in list(zip(skips, self.projections, self.up, strict=True))[::-1]:
            hidden = up(skip + F.interpolate(projection(hidden), scale_factor=2))
        foreground, centers, offsets = self.head(hidden).float().split([OUTPUT_STRIDE**2, 1, 2], 1)
        foreground = F.pixel_shuffle(foreground, OUTPUT_STRIDE)[:, 0, :height, :width]
        return DetectorOutput(foreground, centers[:, 0], offsets)


def group_pixels(output: DetectorOutput, min_confidence: float) -> tuple[Labels, np.ndarray]:
    """Assigns each foreground pixel to the centre that it votes for.

    Args:
        output: The predictions for one frame, on the CPU, with a batch axis of 1.
        min_confidence: The probability that a centre needs.

    Returns:
        Labels of shape (height, width), and the confidences of labels 1, 2 and so on.
    """
    confidences = output.center_logits.sigmoid()
    is_peak = confidences == F.max_pool2d(confidences, _PEAK_WINDOW, 1, _PEAK_WINDOW // 2)
    peaks = (is_peak & (confidences >= min_confidence))[0].nonzero().numpy()
    rows, columns = np.nonzero(output.foreground_logits[0].numpy() > 0)
    cells = np.stack([rows, columns], 1) // OUTPUT_STRIDE
    offsets = output.offsets[0].numpy()[:, cells[:, 0], cells[:, 1]].T
    votes = cells + offsets * (OBJECT_SIZE / OUTPUT_STRIDE)
    max_distance = _MAX_VOTE_DISTANCE / OUTPUT_STRIDE
    _, peak_indices = KDTree(peaks).query(votes, distance_upper_bound=max_distance)
    is_kept = np.bincount(peak_indices, minlength=len(peaks) + 1) >= _MIN_OBJECT_PIXELS
    # KDTree gives this index to votes that are near no peak.
    is_kept[-1] = False
    labels = np.zeros(output.foreground_logits.shape[1:], np.int32)
    labels[rows, columns] = (is_kept * is_kept.cumsum())[peak_indices]
    return labels, confidences[0].numpy()[*peaks[is_kept[:-1]].T]

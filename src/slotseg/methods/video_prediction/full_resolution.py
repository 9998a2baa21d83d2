"""Predicts whole frames at their original resolution, with a model whose input is smaller."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.types import Clips, Pixels, to_image_tensor
from slotseg.io.images import compute_bounded_size, resize_image
from slotseg.methods.video_prediction.base import VideoModelConfig
from slotseg.methods.video_prediction.dataset import resize_center_squares

BatchPredictor = Callable[[np.ndarray], Clips]
"""Maps context frames of shape (batch, context, height, width, 3) to one future for each clip."""

# A pixel that changes by this many grey levels keeps none of the last frame's fine detail.
_DETAIL_CHANGE_THRESHOLD = 16
_PADDING = 4
# A pixel that varies by this many grey levels is not denoised at all.
_MAX_NOISE_LEVEL = 10
_TEMPORAL_MEAN_WEIGHT = 0.6


def predict_full_resolution(
    predict: BatchPredictor, context: list[Pixels], config: VideoModelConfig
) -> np.ndarray:
    """Predicts one future for context frames of any size.

    Args:
        predict: Runs the model.
        context: Frames of shape (height, width, 3). Earlier ones are resized to the last.
        config: The model's input geometry.

    Returns:
        uint8 frames of shape (time, height, width, 3).
    """
    height, width = context[-1].shape[:2]
    if config.whole_frames:
        input_size = compute_bounded_size(context[-1], config.whole_frames)
        inputs = np.stack([resize_image(frame, *input_size) for frame in context])
        predicted = _predict_whole_frames(predict, inputs, config.stride)
        last_input = to_image_tensor(inputs[-1])
    else:
        frames = [resize_image(frame, height, width) for frame in context]
        predicted, last_input = _predict_tiles(predict, frames, config.image_size)
    if predicted.shape[2:] == (height, width):
        return predicted.permute(0, 2, 3, 1).numpy()
    last_original = to_image_tensor(context[-1]).float()
    return np.stack(
        [_upsample_frame(frame.float(), last_input.float(), last_original) for frame in predicted]
    )


def _predict_whole_frames(predict: BatchPredictor, context: np.ndarray, stride: int) -> Clips:
    """Averages a plain and a mirrored pass, whose padding absorbs the border artifacts."""
    plain = _predict_padded(predict, context, _PADDING, stride)
    mirrored = _predict_padded(predict, context[:, :, ::-1], 2 * _PADDING - 1, stride).flip(-1)
    predicted = (plain.float() + mirrored) / 2
    # In static regions, the mean of the context frames has less noise than the last one.
    frames = to_image_tensor(context).float()
    mean_frame = frames.mean(0)
    context_variation = (frames - mean_frame).abs().amax((0, 1))
    variation = (predicted - frames[-1]).abs().amax(1).maximum(context_variation)
    static_weight = (1 - F.avg_pool2d(variation, 5, 1, 2) / _MAX_NOISE_LEVEL).clamp_min(0)
    return predicted.lerp(mean_frame, _TEMPORAL_MEAN_WEIGHT * static_weight[:, None]).round().byte()


def _predict_padded(
    predict: BatchPredictor, context: np.ndarray, leading_padding: int, stride: int
) -> Clips:
    height, width = context.shape[1:3]
    padding = [
        (leading_padding, _PADDING + -(size + leading_padding + _PADDING) % stride)
        for size in (height, width)
    ]
    padded = np.pad(context, [(0, 0), *padding, (0, 0)], "edge")
    predicted = predict(padded[None])[0, ..., leading_padding:, leading_padding:]
    return predicted[..., :height, :width].cpu()


def _predict_tiles(
    predict: BatchPredictor, context: list[Pixels], size: int
) -> tuple[Clips, Tensor]:
    """Covers the frame with square tiles. Also returns the last context frame at their scale."""
    height, width = context[0].shape[:2]
    is_portrait = height > width
    short_size, long_size = sorted((height, width))
    tile_count = math.ceil(long_size / short_size)
    starts = np.linspace(0, long_size - short_size, tile_count).round().astype(int)
    tiles = []
    for start in starts:
        extent = slice(start, start + short_size)
        crops = (frame[extent] if is_portrait else frame[:, extent] for frame in context)
        tiles.append(list(resize_center_squares(crops, size)))
    inputs = np.array(tiles)
    outputs = torch.cat([predict(inputs).cpu(), to_image_tensor(inputs[:, -1:])], 1)
    # Each row or column of the result comes from the tile whose centre is nearest.
    positions = np.arange(round(size * long_size / short_size))
    offsets = positions[:, None] - np.rint(starts * (size / short_size))
    tile_indices = np.abs(offsets - (size - 1) / 2).argmin(1)
    line_indices = offsets[positions, tile_indices].clip(0, size - 1).astype(int)
    axis = -2 if is_portrait else -1
    stitched = outputs.movedim(axis, 1)[tile_indices, line_indices].movedim(0, axis)
    return stitched[:-1], stitched[-1]


def _upsample_frame(frame: Tensor, last_input: Tensor, last_original: Tensor) -> Pixels:
    """Upsamples `frame`, and adds the detail of `last_original` where little has changed."""
    change = F.max_pool2d((frame - last_input).abs().amax(0, keepdim=True), 3, 1, 1)
    detail_weight = (1 - change / _DETAIL_CHANGE_THRESHOLD).clamp_min(0)
    maps = torch.cat([frame, last_input, detail_weight])[None]
    upsampled = F.interpolate(maps, last_original.shape[1:], mode="bilinear")[0]
    frame, last_input, detail_weight = upsampled.split(3)
    pixels = frame + detail_weight * (last_original - last_input)
    return pixels.round().clamp(0, 255).byte().permute(1, 2, 0).numpy()

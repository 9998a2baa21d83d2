"""Short sequences of square crops, sampled from whole frames in proportion to their motion."""

import math
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from slotseg.core.concurrency import prefetch
from slotseg.core.progress import track_progress
from slotseg.io.cache import ArrayCache, hash_value
from slotseg.io.images import compute_bounded_size, resize_image
from slotseg.io.sources import subsample_indices
from slotseg.methods.video_prediction.dataset import ClipSpan, PackedClips

_MAX_CROP_COUNT = 1500
_MAX_CROPS_PER_SEGMENT = 24
_MOTION_FRAME_COUNT = 6
# Motion below this quantile counts as noise.
_NOISE_QUANTILE = 0.3
# In grey levels. It gives static regions a nonzero sampling probability.
_MIN_SAMPLING_WEIGHT = 0.3


class _Segment(NamedTuple):
    span: ClipSpan
    frame_indices: range


def pack_crops(spans: list[ClipSpan], size: int, max_pixels: int, length: int) -> PackedClips:
    """Cuts crop sequences into the cache, unless they are there.

    Args:
        spans: The clips.
        size: The height and width of a crop.
        max_pixels: Frames are first downscaled to at most this many pixels.
        length: The frame count of a crop sequence, or fewer if its clip is shorter.

    Returns:
        One span for each crop sequence.
    """
    segments = [
        _Segment(span, range(start, min(start + length, span.length)))
        for span in spans
        for start in range(0, max(1, span.length - length + 1), length)
    ]
    segments = [segments[index] for index in subsample_indices(len(segments), _MAX_CROP_COUNT)]
    crops_per_segment = min(_MAX_CROPS_PER_SEGMENT, _MAX_CROP_COUNT // len(segments))
    crop_spans, row_count = [], 0
    for span, frame_indices in segments:
        for _ in range(crops_per_segment):
            crop_spans.append(span._replace(start=row_count, stop=row_count + len(frame_indices)))
            row_count += len(frame_indices)
    cache = ArrayCache("crops")
    key = hash_value([[span.digest for span in spans], size, max_pixels, length])
    if cache.get(key) is None:
        rng = np.random.default_rng(0)
        segment_frames = prefetch(_read_segments(segments, max_pixels))
        rows = (
            frame
            for frames in track_progress(segment_frames, "Cutting crops", len(segments))
            for crop in _sample_crops(frames, size, crops_per_segment, rng)
            for frame in crop
        )
        cache.put_rows(key, rows, row_count, (size, size, 3))
    return PackedClips(cache.require_array(key), crop_spans)


def _read_segments(segments: list[_Segment], max_pixels: int) -> Iterator[np.ndarray]:
    """Yields the downscaled frames of each segment, and decodes each clip once."""
    for _, group in groupby(segments, lambda segment: segment.span.start):
        clip_segments = list(group)
        frames = clip_segments[0].span.clip.read(
            [index for segment in clip_segments for index in segment.frame_indices]
        )
        for segment in clip_segments:
            first_frame = next(frames)
            height, width = compute_bounded_size(first_frame, max_pixels)
            other_frames = islice(frames, len(segment.frame_indices) - 1)
            yield np.stack(
                [resize_image(pixels, height, width) for pixels in (first_frame, *other_frames)]
            )


def _sample_crops(
    frames: np.ndarray, size: int, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    padding = [(0, max(0, size - length)) for length in frames.shape[1:3]]
    frames = np.pad(frames, [(0, 0), *padding, (0, 0)], "edge")
    sampled_frames = frames[:: math.ceil(len(frames) / _MOTION_FRAME_COUNT)].astype(np.int16)
    motion = np.abs(np.diff(sampled_frames, axis=0)).mean((0, 3))
    motion = ndimage.uniform_filter(motion, size // 2)
    weights = (motion - np.quantile(motion, _NOISE_QUANTILE)).clip(0) + _MIN_SAMPLING_WEIGHT
    for index in rng.choice(weights.size, count, p=weights.ravel() / weights.sum()):
        center = np.array(np.unravel_index(index, weights.shape))
        top, left = (center - size // 2).clip(0, np.subtract(weights.shape, size))
        yield frames[:, top : top + size, left : left + size]

"""Clips at a model's input size, decoded once into one memory-mapped array."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
from PIL import Image

from slotseg.core.concurrency import prefetch
from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.progress import track_progress
from slotseg.core.types import Pixels
from slotseg.io.cache import ArrayCache, hash_array, hash_value
from slotseg.io.entries import ErrorHandler
from slotseg.io.images import crop_center_square, resize_image
from slotseg.io.sources import Clip
from slotseg.methods.leakage import hash_image


class ClipSpan(NamedTuple):
    """The rows of a packed array that hold one clip."""

    start: int
    stop: int
    digest: str
    """A digest of the clip's resized frames."""
    clip: Clip

    @property
    def length(self) -> int:
        """The number of frames."""
        return self.stop - self.start


class PackedClips(NamedTuple):
    """The frames of several clips in one array."""

    frames: np.ndarray
    """uint8 of shape (rows, size, size, 3)."""
    spans: list[ClipSpan]

    def list_window_starts(self, length: int, stride: int) -> np.ndarray:
        """Returns the first row of each window of `length` frames, every `stride` in each clip."""
        starts = [np.arange(span.start, span.stop - length + 1, stride) for span in self.spans]
        return np.concatenate(starts)

    def read_original_windows(self, starts: np.ndarray, length: int) -> Iterator[np.ndarray]:
        """Decodes windows again at their original resolution.

        Args:
            starts: The first row of each window, ascending. The windows must not overlap.
            length: The number of frames in a window.

        Yields:
            Frames of shape (length, height, width, 3), at the size of the window's last frame.
        """
        for span in self.spans:
            first_indices = starts[(starts >= span.start) & (starts < span.stop)] - span.start
            frames = span.clip.read((first_indices[:, None] + np.arange(length)).ravel().tolist())
            for window in batched(frames, length):
                yield np.stack([resize_image(pixels, *window[-1].shape[:2]) for pixels in window])


class ClipDataset(NamedTuple):
    """Packed clips, with what identifies their frames."""

    packed: PackedClips
    frame_digests: np.ndarray
    """For each row, the `hash_image` digest of the frame before cropping and resizing."""

    def list_identifying_digests(self, window_length: int) -> list[str]:
        """Returns frame digests, of which each window that overlaps one of the clips has one."""
        digests: set[str] = set()
        for span in self.packed.spans:
            rows = [*range(span.start, span.stop, window_length), span.stop - 1]
            digests.update(self.frame_digests[rows].tolist())
        return sorted(digests)


def resize_center_squares(frames: Iterable[Pixels], size: int) -> Iterator[Pixels]:
    """Yields the centre square of each frame, resized bilinearly to `size` pixels."""
    for pixels in frames:
        square = Image.fromarray(crop_center_square(pixels))
        yield np.array(square.resize((size, size), Image.Resampling.BILINEAR))


def pack_clips(
    clips: list[Clip], size: int, min_length: int, on_error: ErrorHandler
) -> ClipDataset:
    """Decodes the centre squares of `clips` into the cache, unless they are there.

    Args:
        clips: The clips.
        size: The height and width of a packed frame.
        min_length: The minimum frame count of a clip.
        on_error: Called for each clip that is corrupt or too short. Such clips are left out.

    Raises:
        SlotsegError: No clip is left.
    """
    cache = ArrayCache("clips")
    clip_digests = ([entry.compute_digest() for entry in clip.entries] for clip in clips)
    key = hash_value([size, *clip_digests])
    keys = key, f"{key}-digests", f"{key}-index"
    if any(cache.get(name) is None for name in keys):
        _decode_clips(clips, size, cache, keys)
    frames, frame_digests, index = map(cache.require_array, keys)
    spans, start = [], 0
    for clip, (frame_count, cause) in zip(clips, index.tolist(), strict=True):
        stop = start + int(frame_count)
        try:
            if cause:
                raise UnreadableError(clip.name, cause)
            clip.require_length(min_length)
            spans.append(ClipSpan(start, stop, hash_array(frames[start:stop]), clip))
        except UnreadableError as error:
            on_error(clip.name, error)
        start = stop
    if not spans:
        raise SlotsegError(
            f"No clip is readable and has {min_length} frames. Pass longer clips, or lower the "
            "settings context and future."
        )
    return ClipDataset(PackedClips(frames, spans), frame_digests)


def _decode_clips(
    clips: list[Clip], size: int, cache: ArrayCache, keys: tuple[str, str, str]
) -> None:
    """Caches the frames, their digests, and each clip's decoded frame count and error."""
    frame_digests: list[str] = []
    index: list[tuple[str, str]] = []

    def read_frames() -> Iterator[Pixels]:
        for clip in clips:
            first_row, cause = len(frame_digests), ""
            try:
                for pixels in clip.read(range(clip.length)):
                    frame_digests.append(hash_image(pixels))
                    yield pixels
            except UnreadableError as error:
                cause = error.cause
            index.append((str(len(frame_digests) - first_row), cause))

    frames_key, digests_key, index_key = keys
    max_rows = sum(clip.length for clip in clips)
    squares = prefetch(resize_center_squares(read_frames(), size))
    rows = track_progress(squares, "Reading clips", max_rows)
    cache.put_rows(frames_key, rows, max_rows, (size, size, 3))
    cache.put(digests_key, np.array(frame_digests))
    cache.put(index_key, np.array(index))

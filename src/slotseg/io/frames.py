"""Counts and streams the frames of videos, animations and TIFF stacks."""

import sys
from collections.abc import Container, Generator, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from slotseg.core.errors import UnreadableError
from slotseg.core.types import Pixels
from slotseg.io.decoding import MAX_FRAMES, MAX_PIXELS, check_frame_count, guard_decoding
from slotseg.io.images import IMAGE_SUFFIXES
from slotseg.io.pillow_decoder import DEFAULT_FRAME_RATE as DEFAULT_FRAME_RATE
from slotseg.io.pillow_decoder import (
    decode_animation,
    is_16_bit_png,
    is_animated_png,
    list_animation_pages,
    open_image,
    open_image_header,
)
from slotseg.io.reader import CorruptFrameHandler, Frame, FrameReader, LazyFrame
from slotseg.io.tiff import (
    TIFF_SUFFIXES,
    TimeSeries,
    decode_tiff,
    find_time_series,
    is_tiff,
    open_tiff,
    read_storage_order,
)
from slotseg.io.video_decoder import count_video_frames, decode_video, get_frame_rate, open_video

VIDEO_SUFFIXES = frozenset(
    f".{name}"
    for name in """3g2 3gp asf avi divx dv f4v flv m2t m2ts m2v m4v mj2 mjpeg mkv mov mp4 mpeg mpg
    mts mxf ogv qt ts vob webm wmv y4m""".split()
)
_PNG_SUFFIXES = frozenset({".apng", ".png"})
_MULTIPAGE_SUFFIXES = _PNG_SUFFIXES | TIFF_SUFFIXES | {".avif", ".gif", ".webp"}
_MIN_GIF_FRAME_BYTES = 12


class FileLayout(NamedTuple):
    """What a file holds, as far as its headers tell."""

    frame_count: int | None = None
    """None for a still image."""
    time_series: tuple[TimeSeries, ...] | None = None
    """For a TIFF, the runs of frames along a time axis. The frames of other files all are."""
    notice: str | None = None
    """What the user should know about how the file is read."""


def probe_file(path: Path) -> FileLayout:
    """Reads the headers of an image or video file.

    Raises:
        UnreadableError: If the file is corrupt or past a limit. Most still images are not opened.
    """
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        with guard_decoding(path):
            return FileLayout(count_video_frames(path))
    if suffix not in _MULTIPAGE_SUFFIXES or (suffix in _PNG_SUFFIXES and not is_animated_png(path)):
        return FileLayout()
    with guard_decoding(path):
        return _probe_tiff(path) if is_tiff(path) else _probe_animation(path)


def count_frames(path: Path) -> int | None:
    """Returns the number of frames in a file, or None for a still image.

    Raises:
        UnreadableError: If the file is corrupt or past a limit.
    """
    return probe_file(path).frame_count


def match_frames(path: Path, other_path: Path) -> list[int]:
    """Returns, for each frame of a stack, its index in another stack of the same length.

    Frames are numbered with time varying fastest. So if only one of two files declares a time
    axis, as an image stack beside its masks may, they are matched in their stored order.

    Raises:
        UnreadableError: If a file is corrupt or past a limit.
    """
    layout, other_layout = probe_file(path), probe_file(other_path)
    frame_indices = list(range(layout.frame_count or 1))
    if bool(layout.time_series) == bool(other_layout.time_series):
        return frame_indices
    with guard_decoding(path if layout.time_series else other_path):
        if layout.time_series:
            return sorted(frame_indices, key=read_storage_order(path).__getitem__)
        return read_storage_order(other_path)


def create_file_reader(path: Path) -> FrameReader:
    """Returns a reader of all the frames in an image or video file."""
    return FrameReader(str(path), partial(_decode_file, path))


def read_frames(
    path: Path, frame_indices: Container[int], on_corrupt: CorruptFrameHandler | None = None
) -> Iterator[Frame]:
    """Yields frames in order, as a player shows them.

    Args:
        path: An image or video file.
        frame_indices: Which frames to yield, from 0.
        on_corrupt: If given, it is called with the index of each corrupt frame, which is skipped.

    Raises:
        UnreadableError: If the file cannot be decoded, or a frame is corrupt and there is no
            `on_corrupt`.
    """
    with guard_decoding(path):
        status = path.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    yield from _get_cached_reader(path, version)(frame_indices, on_corrupt)


def format_frame_name(clip_name: str, frame_index: int) -> str:
    """Returns the name of a frame within a file, such as `clip.mp4/000012`."""
    return f"{clip_name}/{frame_index:06}"


def read_frame_rate(path: Path) -> Fraction:
    """Returns a video's average frames a second, or `DEFAULT_FRAME_RATE` for any other file."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return DEFAULT_FRAME_RATE
    with guard_decoding(path), open_video(path) as stream:
        frame_rate = get_frame_rate(stream) or DEFAULT_FRAME_RATE
    return frame_rate.limit_denominator(1001) or frame_rate


class FrameCursor:
    """Reads frames by index, and decodes each only once while the indices increase."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._frame_index = 0
        self._frames: Iterator[Frame] = iter(())

    def read(self, path: Path, frame_index: int) -> Pixels:
        """Returns one frame, as uint8 of shape (height, width, 3).

        Raises:
            UnreadableError: If the file is corrupt, or has no such frame.
        """
        if path != self._path or frame_index <= self._frame_index:
            self._frames = read_frames(path, range(frame_index, sys.maxsize))
        self._path, self._frame_index = path, frame_index
        for frame in self._frames:
            if frame.frame_index == frame_index:
                return frame.pixels
        raise UnreadableError(str(path), f"it ends before frame {frame_index}")


def _probe_tiff(path: Path) -> FileLayout:
    with open_tiff(path) as planes:
        notice = None
        if stack := next((plane.stack for plane in planes if plane.stack.is_downscaled), None):
            notice = (
                f"its full resolution exceeds the limit of {MAX_PIXELS // 10**6} megapixels, so "
                f"the pyramid level of {stack.sizes['X']} x {stack.sizes['Y']} pixels is read"
            )
        if len(planes) == 1:
            return FileLayout(notice=notice)
        return FileLayout(len(planes), tuple(find_time_series(planes)), notice)


def _probe_animation(path: Path) -> FileLayout:
    with open_image(path) as image:
        if image.format == "GIF" and path.stat().st_size > _MIN_GIF_FRAME_BYTES * MAX_FRAMES:
            # Pillow would take many seconds to count the frames of a file that is past the limit.
            with open_video(path) as stream:
                check_frame_count(stream.frames)
        frame_count = len(list_animation_pages(image))
    return FileLayout(frame_count if frame_count > 1 else None)


def _decode_file(path: Path) -> Generator[LazyFrame]:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        yield from decode_video(path)
    elif is_tiff(path):
        yield from decode_tiff(path)
    else:
        with open_image_header(path) as image:
            # Pillow would drop the low bits, and FFmpeg reads animated PNGs too.
            if is_16_bit_png(image) and len(list_animation_pages(image)) > 1:
                yield from decode_video(path)
            else:
                yield from decode_animation(image)


@lru_cache(maxsize=1024)
def _get_cached_reader(path: Path, version: tuple[int, ...]) -> FrameReader:
    """Keeps a clip's intensity ranges, which take a pass over it, for each file `version`."""
    return create_file_reader(path)

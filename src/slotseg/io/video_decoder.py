"""Counts and decodes the frames that a player shows of a video file."""

import struct
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache, partial
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from slotseg.io.decoding import check_frame_count, check_pixel_count
from slotseg.io.images import resize_image
from slotseg.io.pillow_decoder import DEFAULT_FRAME_RATE
from slotseg.io.raw_image import RawImage
from slotseg.io.reader import LazyFrame

_MAX_FRAME_RATE = 1000
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# FFmpeg takes seconds to build the lookup table of a tone mapping, so one reformatter keeps it.
_TONE_MAPPER = VideoReformatter()
_TONE_MAPPER_LOCK = threading.Lock()


class _Packet(NamedTuple):
    pts: int | None
    is_keyframe: bool
    is_discard: bool


class _DisplayTransform(NamedTuple):
    """How a player scales, rotates and mirrors the stored frames."""

    height: int
    width: int
    """With the sample aspect ratio applied, before any rotation."""
    matrix: tuple[int, ...]

    @classmethod
    def from_first_frame(cls, stream: av.VideoStream, frame: av.VideoFrame) -> Self:
        """Returns the transform that gives every frame the displayed size of the first."""
        side_data = frame.side_data.get("DISPLAYMATRIX")
        matrix = struct.unpack("9i", bytes(side_data)) if side_data else (1, 0, 0, 0, 1)
        aspect_ratio = _to_fraction(stream.sample_aspect_ratio) or 1
        width = max(1, round(frame.width * aspect_ratio))
        check_pixel_count(frame.height * width)
        return cls(frame.height, width, matrix)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Transforms an array of shape (height, width, ...). The result may be a view."""
        if values.shape[:2] != (self.height, self.width):
            values = _resize_values(values, self.height, self.width)
        # A stored (x, y) is displayed at (ax + cy, bx + dy).
        a, b, _, c, d = self.matrix[:5]
        if abs(b) > abs(a):
            values, a, d = values.swapaxes(0, 1), c, b
        return values[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


class _MonotonicClock:
    """Converts timestamps to seconds since the first frame, which always increase."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._stream = stream
        self._offset: Fraction | None = None
        self._previous_time: Fraction | None = None

    def compute_time(self, frame: av.VideoFrame, frame_index: int) -> Fraction | None:
        """Returns the time of the next frame, or None if it or the first has no timestamp."""
        timestamp = self._read_timestamp(frame, frame_index)
        if timestamp is not None and frame_index == 0:
            self._offset = -timestamp
        if timestamp is None or self._offset is None:
            return None
        time = timestamp + self._offset
        if self._previous_time is not None and time <= self._previous_time:
            # Concatenated recordings restart their timestamps.
            time = self._previous_time + self._get_duration(frame)
            self._offset = time - timestamp
        self._previous_time = time
        return time

    def _read_timestamp(self, frame: av.VideoFrame, frame_index: int) -> Fraction | None:
        stream = self._stream
        # AVI stores only decoding times, which do not match reordered frames.
        if stream.container.format.name == "avi" and stream.codec_context.has_b_frames:
            frame_rate = get_frame_rate(stream)
            return frame_index / frame_rate if frame_rate else None
        ticks = frame.best_effort_timestamp
        return None if ticks is None else ticks * _to_fraction(stream.time_base)

    def _get_duration(self, frame: av.VideoFrame) -> Fraction:
        duration = max(frame.duration or 0, 0) * _to_fraction(self._stream.time_base)
        return duration or 1 / (get_frame_rate(self._stream) or DEFAULT_FRAME_RATE)


@contextmanager
def open_video(path: Path) -> Iterator[av.VideoStream]:
    """Opens the first video stream that is not cover art.

    Raises:
        OSError: If the file is corrupt, has no such stream, or exceeds the pixel limit.
    """
    # A file object keeps FFmpeg from parsing the name as a URL.
    with path.open("rb") as file:
        try:
            container = av.open(file, "r")
        except OSError as error:
            raise OSError(f"the video is corrupt ({error.strerror})") from None
        with container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover_art]
            if not streams:
                raise OSError("it has no video stream")
            if codec := streams[0].codec_context:
                check_pixel_count(codec.width * codec.height)
            yield streams[0]


def count_video_frames(path: Path) -> int:
    """Counts the displayed frames from the packets, decoding only if the first is in doubt.

    Raises:
        OSError: If the file is truncated, has no frames, or exceeds the frame limit.
    """
    with open_video(path) as stream:
        check_frame_count(stream.frames)
        packets = []
        for packet in _demux_packets(stream):
            if packet.size:
                packets.append(_Packet(packet.pts, packet.is_keyframe, packet.is_discard))
                check_frame_count(len(packets))
        # Only MP4 and MOV index every frame. Their header also counts the trimmed ones.
        if "mp4" in stream.container.format.name:
            file_size, index = path.stat().st_size, stream.index_entries
            stored_count = sum(entry.pos + entry.size <= file_size for entry in index)
            complete_count = min(len(packets), stored_count)
            if complete_count < len(index):
                raise OSError(f"it is truncated at frame {complete_count} of {len(index)}")
    packets = list(dropwhile(lambda packet: not packet.is_keyframe, packets))
    frame_count = sum(not packet.is_discard for packet in packets)
    frame_count -= _count_undecodable_leading_frames(path, packets)
    if not frame_count:
        raise OSError("it has no frames")
    return frame_count


def decode_video(path: Path) -> Generator[LazyFrame]:
    """Yields the displayed frames, all at the size of the first, with increasing times."""

    @cache
    def get_stack() -> range:
        return range(count_video_frames(path))

    with open_video(path) as stream:
        clock = _MonotonicClock(stream)
        for frame_index, frame in enumerate(_decode_displayed_frames(stream)):
            if frame_index == 0:
                transform = _DisplayTransform.from_first_frame(stream, frame)
            load = None if frame.is_corrupt else partial(_load_raw_image, frame, transform)
            yield LazyFrame(load, clock.compute_time(frame, frame_index), get_stack)


def get_frame_rate(stream: av.VideoStream) -> Fraction:
    """Returns the average number of frames a second, or zero if that is unknown."""
    average_rate = _to_fraction(stream.average_rate)
    if 0 < average_rate <= _MAX_FRAME_RATE:
        return average_rate
    # Some formats, such as DV, report their clock rate as the average.
    return _to_fraction(stream.guessed_rate) or average_rate


def _decode_displayed_frames(stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Skips the packets before the first key frame, which cannot be decoded."""
    for packet in dropwhile(lambda packet: not packet.is_keyframe, _demux_packets(stream)):
        yield from packet.decode()


def _load_raw_image(frame: av.VideoFrame, transform: _DisplayTransform) -> RawImage:
    check_pixel_count(frame.width * frame.height)
    if frame.color_trc in _HDR_TRANSFERS:
        values = _tone_map(frame)
    elif _has_sensor_values(frame):
        is_supported = frame.format.name in av.video.frame.supported_np_pix_fmts
        values = frame.to_ndarray(format=None if is_supported else "rgb48le")
    else:
        values = frame.to_ndarray(format="rgb24")
    return RawImage.from_array(transform.apply(values))


def _tone_map(frame: av.VideoFrame) -> np.ndarray:
    """Converts a PQ or HLG frame to 8-bit BT.709, in which HDR reference white is white."""
    with _TONE_MAPPER_LOCK:
        # Worker threads that outlive this call would hang a forked process.
        converted = _TONE_MAPPER.reformat(
            frame,
            format="rgb24",
            dst_color_trc=ColorTrc.BT709,
            dst_color_primaries=ColorPrimaries.BT709,
            threads=1,
        )
    return converted.to_ndarray()


def _has_sensor_values(frame: av.VideoFrame) -> bool:
    """Returns whether a frame is gray or RGB of over 8 bits. YUV is graded for a display."""
    pixel_format = frame.format
    is_yuv = not pixel_format.is_rgb and len(pixel_format.components) > 2
    return not is_yuv and pixel_format.components[0].bits > 8


def _resize_values(values: np.ndarray, height: int, width: int) -> np.ndarray:
    if values.dtype == np.uint8:
        return resize_image(np.ascontiguousarray(values), height, width)
    # Nearest-neighbor sampling keeps a sensor's values.
    rows = ((np.arange(height) + 0.5) * values.shape[0] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * values.shape[1] / width).astype(int)
    return values[rows[:, None], columns]


def _to_fraction(ratio: Any) -> Fraction:
    """Returns zero for a ratio that the file leaves unset."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


def _demux_packets(stream: av.VideoStream) -> Iterator[Any]:
    assert isinstance(stream.container, av.container.InputContainer)
    return stream.container.demux(stream)


def _count_undecodable_leading_frames(path: Path, packets: list[_Packet]) -> int:
    """Counts the frames that precede the first key frame on screen and lack their reference."""
    if not packets or (keyframe_pts := packets[0].pts) is None:
        return 0
    leading = takewhile(lambda packet: packet.pts is None or packet.pts < keyframe_pts, packets[1:])
    leading_pts = [p.pts for p in leading if p.pts is not None and not p.is_discard]
    if not leading_pts:
        return 0
    with open_video(path) as stream:
        first_pts = next((frame.pts for frame in _decode_displayed_frames(stream)), None)
    return 0 if first_pts is None else sum(pts < first_pts for pts in leading_pts)

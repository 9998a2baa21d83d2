"""Writes MP4 files frame by frame, and concatenates them without re-encoding."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Protocol

import av

from slotseg.core.types import Pixels

_DEFAULT_CLOCK_RATE = 90_000
_MAX_CLOCK_RATE = 2_000_000


class _Encoding(NamedTuple):
    codec: str
    pixel_format: str
    options: dict[str, str]


_LOSSLESS_ENCODING = _Encoding("libx264rgb", "rgb24", {"crf": "0", "preset": "veryfast"})
# With reordered frames, a file of variable frame rate would state too short a duration.
_PLAYER_ENCODING = _Encoding("libx264", "yuv420p", {"crf": "24", "preset": "ultrafast", "bf": "0"})


class AddFrame(Protocol):
    """Appends one frame to an open video."""

    def __call__(self, pixels: Pixels, time: Fraction | None = None, /) -> None:
        """Encodes `pixels` at `time` seconds, or by default one frame after the previous one."""


@contextmanager
def open_video_writer(
    path: Path, frame_rate: Fraction, lossless: bool = False, size: tuple[int, int] | None = None
) -> Iterator[AddFrame]:
    """Creates an H.264 video.

    Args:
        path: The MP4 file to write.
        frame_rate: Frames a second, for frames that have no time.
        lossless: Whether to store exact RGB values, which few players can show.
        size: The (width, height) to which all frames are scaled; by default that of the first.

    Yields:
        A function that adds one uint8 frame of shape (height, width, 3).
    """
    encoding = _LOSSLESS_ENCODING if lossless else _PLAYER_ENCODING
    # On this clock, both common timestamps and the frame duration are whole numbers of ticks.
    clock_rate = math.lcm(_DEFAULT_CLOCK_RATE, frame_rate.numerator)
    if clock_rate > _MAX_CLOCK_RATE:
        clock_rate = _DEFAULT_CLOCK_RATE
    frame_duration = max(1, round(clock_rate / frame_rate))
    previous_pts: int | None = None
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream(encoding.codec, frame_rate, dict(encoding.options))
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.time_base = stream.time_base = Fraction(1, clock_rate)

        def add_frame(pixels: Pixels, time: Fraction | None = None) -> None:
            nonlocal previous_pts
            if not encoder.is_open:
                width, height = size or pixels.shape[1::-1]
                if not lossless:
                    # Chroma subsampling needs even sizes.
                    width, height = width + width % 2, height + height % 2
                encoder.width, encoder.height = width, height
                encoder.pix_fmt = encoding.pixel_format
            pts = None if time is None else round(time * clock_rate)
            # The muxer needs increasing timestamps.
            if previous_pts is not None and (pts is None or pts <= previous_pts):
                pts = previous_pts + frame_duration
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = previous_pts = pts or 0
            frame.time_base = encoder.time_base
            frame.duration = frame_duration
            container.mux(stream.encode(frame))

        yield add_frame
        container.mux(stream.encode())


def concatenate_videos(path: Path, parts: list[tuple[Path, float | None]]) -> None:
    """Copies the packets of several videos of one size and frame rate into one file.

    Args:
        path: The MP4 file to write.
        parts: Each video with its start time in seconds. One whose start time is None, or has
            already passed, follows the previous part directly.
    """
    with path.open("wb") as file, av.open(file, "w", "mp4") as output:
        output_stream = None
        last_pts = -1
        end_pts = 0
        for part_path, start_time in parts:
            with part_path.open("rb") as part_file, av.open(part_file, "r") as container:
                stream = container.streams.video[0]
                assert stream.time_base is not None
                output_stream = output_stream or output.add_stream_from_template(stream)
                clock_rate = stream.time_base.denominator
                start_pts = -1 if start_time is None else round(start_time * clock_rate)
                if start_pts <= last_pts:
                    start_pts = end_pts
                for packet in container.demux(stream):
                    if packet.pts is not None:
                        packet.pts = packet.dts = last_pts = start_pts + packet.pts
                        packet.stream = output_stream
                        end_pts = last_pts + (packet.duration or 1)
                        output.mux(packet)

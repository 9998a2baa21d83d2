"""Encodes videos in which the tracked objects are tinted and outlined."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from slotseg.core.drawing import compute_fitted_size, downscale_with_labels, draw_overlay
from slotseg.core.files import write_atomically
from slotseg.core.segmentation import Segmentation
from slotseg.core.types import Pixels
from slotseg.io.video_writer import open_video_writer

_MAX_FRAME_SIZE = 1280

FrameWriter = Callable[[Pixels, Segmentation], None]


@contextmanager
def open_overlay_writer(
    path: Path, frame_rate: Fraction, shape: Sequence[int], start_time: float | None
) -> Iterator[FrameWriter]:
    """Yields a function that appends a frame, given its pixels and its segmentation.

    Args:
        path: The MP4 file, which appears when the block ends.
        frame_rate: Frames a second, for frames without a timestamp.
        shape: The height and width of the input frames.
        start_time: The timestamp of the first frame in seconds, which becomes 0 in the file.
    """
    size = compute_fitted_size((shape[1], shape[0]), _MAX_FRAME_SIZE)
    with (
        write_atomically(path) as partial_path,
        open_video_writer(partial_path, frame_rate, size=size) as write_frame,
    ):

        def write_overlay(pixels: Pixels, result: Segmentation) -> None:
            frame = draw_overlay(*downscale_with_labels(pixels, result.labels, _MAX_FRAME_SIZE))
            if result.time is None:
                write_frame(np.asarray(frame), None)
            else:
                write_frame(np.asarray(frame), Fraction(result.time) - Fraction(start_time or 0))

        yield write_overlay

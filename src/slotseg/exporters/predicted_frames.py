"""Writes predicted frames as PNG files, and an animation of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from slotseg.core.drawing import compute_fitted_size, concatenate_horizontally
from slotseg.core.files import read_json, write_json
from slotseg.core.types import Pixels
from slotseg.io.entries import Entry
from slotseg.io.managed_files import ManagedFiles
from slotseg.io.output_guard import build_overwrite_error, lock_directory_locally
from slotseg.io.ownership import DirectoryLayout

INDEX = "prediction.json"
FRAMES = "frames"
SAMPLES = "samples"
ANIMATION = "animation.gif"
_LAYOUT = DirectoryLayout(
    "predict", (INDEX, FRAMES, SAMPLES, ANIMATION), images=(FRAMES, SAMPLES, ANIMATION)
)

_TARGET_PANEL_SIZE = 256
_MAX_ANIMATION_WIDTH = 1280
_MAX_ANIMATED_SAMPLES = 5
_FRAME_DURATION_MILLISECONDS = 150
_BORDER_WIDTH = 4
_CONTEXT_BORDER_COLOR = "#3b76c4"
_PREDICTION_BORDER_COLOR = "#e0702a"


@contextmanager
def open_prediction_directory(
    directory: Path, inputs: list[Entry], request: str, shape: tuple[int, int], overwrite: bool
) -> Iterator[ManagedFiles]:
    """Locks an output directory, and checks before any work that it can take the prediction.

    Args:
        directory: The output directory.
        inputs: The files of the input clip, which must not be among the outputs.
        request: A digest of everything that the prediction depends on.
        shape: The sample count and the frame count.
        overwrite: Whether a prediction for another `request` may be replaced.

    Yields:
        The directory's managed files, for `write_predicted_frames`.

    Raises:
        SlotsegError: The directory is in use, or writing would replace files that must be kept.
    """
    with lock_directory_locally(directory, _LAYOUT, inputs):
        files = ManagedFiles(directory, _LAYOUT.names)
        files.require_unedited()
        index = read_json(directory / INDEX) if INDEX in files.names else {}
        if files.names and index.get("request") != request and not overwrite:
            raise build_overwrite_error(directory, "predictions for another clip, run or setting")
        files.require_writable([INDEX, ANIMATION, *starmap(_format_frame_path, np.ndindex(shape))])
        yield files


def write_predicted_frames(
    files: ManagedFiles, request: str, context: list[Pixels], futures: np.ndarray
) -> None:
    """Replaces the directory's prediction atomically.

    Args:
        files: The result of `open_prediction_directory`.
        request: The digest that was passed to it.
        context: The context frames, with which the animation starts.
        futures: uint8 frames of shape (samples, time, height, width, 3).
    """
    with files.replace_atomically() as staging_directory:
        names = [ANIMATION]
        for sample_index, frame_index in np.ndindex(futures.shape[:2]):
            names.append(_format_frame_path(sample_index, frame_index))
            path = staging_directory / names[-1]
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(futures[sample_index, frame_index]).save(path)
        _write_animation(staging_directory / ANIMATION, context, futures[:_MAX_ANIMATED_SAMPLES])
        write_json(staging_directory / INDEX, {"files": names, "request": request})


def _format_frame_path(sample_index: int, frame_index: int) -> str:
    if sample_index == 0:
        return f"{FRAMES}/{frame_index}.png"
    return f"{SAMPLES}/{sample_index}/{frame_index}.png"


def _write_animation(path: Path, context: list[Pixels], futures: np.ndarray) -> None:
    sample_count, _, height, width, _ = futures.shape
    scale = max(1, _TARGET_PANEL_SIZE // max(height, width))
    max_size = _MAX_ANIMATION_WIDTH // max(2, sample_count)
    size = compute_fitted_size((scale * width, scale * height), max_size)
    images = [
        _draw_panels([frame] * sample_count, size, _CONTEXT_BORDER_COLOR) for frame in context
    ]
    for samples in futures.swapaxes(0, 1):
        images.append(_draw_panels(list(samples), size, _PREDICTION_BORDER_COLOR))
    images[0].save(
        path, save_all=True, append_images=images[1:], duration=_FRAME_DURATION_MILLISECONDS, loop=0
    )


def _draw_panels(frames: list[Pixels], size: tuple[int, int], border_color: str) -> Image.Image:
    panels = [
        np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX)) for frame in frames
    ]
    return ImageOps.expand(concatenate_horizontally(panels), _BORDER_WIDTH, border_color)

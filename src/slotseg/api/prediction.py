"""Predicts the frames that follow a clip."""

import math
import os
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotseg.api.methods import DefaultVideoMethod
from slotseg.api.options import PathLike, Settings, expand_output_path, resolve_run
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import initialize_thread_pool, select_hardware
from slotseg.core.progress import log_message
from slotseg.core.types import Labels, Pixels
from slotseg.datasets.clips import find_clips, raise_unless_too_short
from slotseg.exporters.predicted_frames import open_prediction_directory, write_predicted_frames
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.entries import Inputs, list_entries, share_intensity_ranges
from slotseg.io.images import resize_image
from slotseg.io.sources import Clip, SourceImage
from slotseg.methods.model_digest import compute_model_digest
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.video_prediction.base import VideoModel
from slotseg.methods.video_prediction.config import MAX_SAMPLE_COUNT, VideoConfig
from slotseg.methods.video_prediction.label_propagation import propagate_labels
from slotseg.pretrained import format_run_name

MAX_FRAME_COUNT = 1000
MAX_RESULT_BYTES = 4_000_000_000
_LABEL_DTYPE = np.dtype(np.int32)


class PredictedFrames(NamedTuple):
    """Sampled futures of one clip.

    Attributes:
        frames: uint8 of shape (samples, time, height, width, 3).
        labels: With `with_masks`, the track id at each pixel, of shape (samples, time, height,
            width), where 0 is the background. Otherwise None.
        context_labels: With `with_masks`, the same for the context frames, of shape (context,
            height, width). Otherwise None.
    """

    frames: np.ndarray
    labels: np.ndarray | None = None
    context_labels: np.ndarray | None = None


class VideoPredictor:
    """A video prediction model that stays in memory. `slotseg.load` returns one for a video run.

    Args:
        run: The directory of a video run, or the name of a packaged one.
        settings: Overrides of the run's settings, by dotted key.
        device: "auto", "cpu" or "cuda".

    Raises:
        SlotsegError: `run` is not a video run, or `settings` do not fit its weights.
    """

    def __init__(self, run: PathLike, settings: Settings = None, device: str = "auto") -> None:
        stored_run = resolve_run(run)
        self._arguments = stored_run.directory.absolute(), settings, device
        self._method = DefaultVideoMethod.open(stored_run, select_hardware(device))
        self._predictor = self._method.load_predictor(settings or {})

    @property
    def origin(self) -> tuple[Path, Settings]:
        """The run directory and the overrides that it was loaded from."""
        return self._arguments[:2]

    @property
    def module(self) -> VideoModel:
        """The network."""
        return self._predictor.model

    @property
    def config(self) -> VideoConfig:
        """The run's settings, with the overrides."""
        return self._predictor.config

    def predict(
        self,
        frames: Inputs,
        frame_count: int | None = None,
        sample_count: int = 1,
        *,
        with_masks: bool = False,
        seed: int = 0,
    ) -> PredictedFrames:
        """Predicts the frames after the last of `frames`, at that frame's size.

        Args:
            frames: A video, a directory of numbered frames, or a list or array of frames. Only
                the last `context` frames are read.
            frame_count: The number of frames to predict. By default, the run's `future`.
            sample_count: The number of futures. Those of a deterministic model are equal.
            with_masks: Whether to track objects through the context frames with the default
                model, and to carry their masks into the predicted frames.
            seed: Decides the samples. A sample does not depend on `sample_count`.

        Returns:
            The frames, and with `with_masks` their label maps.

        Raises:
            SlotsegError: The clip is unreadable or too short, a count is out of range, or the
                result would exceed 4 GB.
        """
        _validate_counts(frame_count=frame_count, sample_count=sample_count)
        initialize_thread_pool()
        model = self.config.model
        context = _read_context(_open_clip(frames), model.context)
        frame_count = frame_count or model.future
        _validate_result_size((sample_count, frame_count), context[-1], with_masks)
        futures = np.empty((sample_count, frame_count, *context[-1].shape), np.uint8)
        for index in range(sample_count):
            if index and not self._predictor.model.is_stochastic:
                futures[index] = futures[0]
            else:
                futures[index] = self._predictor.predict_frames(context, frame_count, seed, index)
        if not with_masks:
            return PredictedFrames(futures)
        context_labels = self._track_objects(context)
        labels = np.empty(futures.shape[:-1], _LABEL_DTYPE)
        for index, future in enumerate(futures):
            labels[index] = propagate_labels(context[-1], context_labels[-1], future)
        return PredictedFrames(futures, labels, context_labels)

    def __repr__(self) -> str:
        return f"<slotseg.VideoPredictor {format_run_name(self._method.run.directory)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the run's path and the options; unpickling loads the run again."""
        return type(self), self._arguments

    @cached_property
    def _segmenter(self) -> Segmenter:
        return self._method.load_default_segmenter()

    def _track_objects(self, context: list[Pixels]) -> Labels:
        clip, size = Clip("context", "context", []), context[-1].shape[:2]
        images = (
            SourceImage(str(index), str(index), resize_image(frame, *size), clip=clip)
            for index, frame in enumerate(context)
        )
        label_maps = [result.labels for _, result in self._segmenter.segment(images)]
        return np.stack(label_maps).astype(_LABEL_DTYPE)


def predict(
    run: PathLike,
    clip: Inputs,
    out: PathLike | None = None,
    *,
    frames: int | None = None,
    samples: int = 1,
    seed: int = 0,
    overwrite: bool = False,
    settings: Settings = None,
    device: str = "auto",
) -> np.ndarray:
    """Predicts the frames after the last of `clip`, and optionally writes them.

    Args:
        run: The directory of a video run, or the name of a packaged one.
        clip: A video, a directory of numbered frames, or a list or array of frames.
        out: A directory for the frames and an animation of them.
        frames: The number of frames to predict. By default, the run's `future`.
        samples: The number of futures. A deterministic model gives one.
        seed: Decides the samples.
        overwrite: Whether to replace predictions in `out` for another clip, run or setting.
        settings: Overrides of the run's settings, by dotted key.
        device: "auto", "cpu" or "cuda".

    Returns:
        uint8 frames of shape (samples, frames, height, width, 3), at the clip's size.

    Raises:
        SlotsegError: `run` is not a video run, the clip is unreadable or too short, a count is out
            of range, the result would exceed 4 GB, or `out` holds other files.
    """
    _validate_counts(frames=frames, samples=samples)
    input_clip = _open_clip(clip)
    predictor = VideoPredictor(run, settings, device)
    model = predictor.config.model
    context = _read_context(input_clip, model.context)
    if samples > 1 and not predictor.module.is_stochastic:
        log_message("This model is deterministic, so it predicts one future instead of several.")
        samples = 1
    shape = samples, frames or model.future
    _validate_result_size(shape, context[-1], with_masks=False)
    context_digests = [hash_array(frame) for frame in context]
    model_digest = compute_model_digest(resolve_run(run))
    request = hash_value([model_digest, model, context_digests, shape, seed])
    with ExitStack() as stack:
        files = None
        if out is not None:
            files = stack.enter_context(
                open_prediction_directory(
                    expand_output_path(out), input_clip.entries, request, shape, overwrite
                )
            )
        futures = predictor.predict(context, frames, samples, seed=seed).frames
        if files:
            write_predicted_frames(files, request, context, futures)
    return futures


def _validate_counts(**counts: int | None) -> None:
    """Checks a frame count and a sample count, which are passed under the caller's names."""
    limits = MAX_FRAME_COUNT, MAX_SAMPLE_COUNT
    for (name, count), limit in zip(counts.items(), limits, strict=True):
        if count is not None and not (isinstance(count, int | np.integer) and 1 <= count <= limit):
            raise SlotsegError(
                f"{format_option(name)} must be an integer from 1 to {limit}, not {count!r}."
            )


def _validate_result_size(shape: tuple[int, int], frame: Pixels, with_masks: bool) -> None:
    height, width, pixel_bytes = frame.shape
    if with_masks:
        pixel_bytes += _LABEL_DTYPE.itemsize
    byte_count = math.prod(shape) * height * width * pixel_bytes
    if byte_count > MAX_RESULT_BYTES:
        raise SlotsegError(
            f"{shape[0]} samples of {shape[1]} frames would take {byte_count / 1e9:.1f} GB, and "
            f"the limit is {MAX_RESULT_BYTES / 1e9:g} GB. Request fewer samples or frames."
        )


def _open_clip(inputs: Inputs) -> Clip:
    if not isinstance(inputs, str | os.PathLike):
        entries = list_entries(inputs, raise_unless_too_short, {})
        return Clip("The clip", "", share_intensity_ranges(entries))
    clips = find_clips(inputs, raise_unless_too_short)
    if len(clips) > 1:
        raise SlotsegError(f"{inputs} holds {len(clips)} clips. Give one, such as {clips[0].name}.")
    return clips[0]


def _read_context(clip: Clip, frame_count: int) -> list[Pixels]:
    clip.require_length(frame_count)
    return list(clip.read(range(clip.length - frame_count, clip.length)))

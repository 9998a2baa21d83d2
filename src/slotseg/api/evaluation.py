"""`slotseg.eval`: scores a run, a loaded model, a callable or stored predictions."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slotseg.api.methods import open_method
from slotseg.api.model import Model
from slotseg.api.options import (
    PathLike,
    Settings,
    expand_output_path,
    resolve_overrides,
    resolve_run,
)
from slotseg.api.prediction import VideoPredictor
from slotseg.core.config import merge_overrides
from slotseg.core.distributed import launch_processes, processes
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import select_hardware
from slotseg.core.types import Pixels
from slotseg.datasets.mot import find_mot_sequences
from slotseg.evaluation.masks import SlotScores
from slotseg.evaluation.predictions import score_callable, score_prediction_files
from slotseg.evaluation.tracks import TrackScores
from slotseg.io.listing import require_path
from slotseg.methods.base import EvalOptions, MaskMethod, Method
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.track_scores import score_tracking
from slotseg.methods.video_prediction.scoring import VideoScores
from slotseg.methods.vqa.method import AnswerScores
from slotseg.pipeline.options import set_moving_filter

Scores = SlotScores | AnswerScores | VideoScores | TrackScores

_SLICE_PATTERN = re.compile(r"(-?\d+)?:(-?\d+)?(?::(\d+)?)?")


def eval(
    run: PathLike | Model | VideoPredictor | Callable[[Pixels], Any],
    data: PathLike,
    *,
    protocol: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    include_training: bool = False,
    max_detections: int | None = None,
    slots: int | None = None,
    quality: str | None = None,
    conf: float | None = None,
    size: float | None = None,
    moving: bool | None = None,
    samples: int | None = None,
    plot: PathLike | None = None,
    settings: Settings = None,
    device: str = "auto",
    devices: int | None = None,
) -> Scores:
    """Scores masks, tracks, answers or predicted frames against the ground truth in `data`.

    Images that a run was trained on are left out, and counted in `excluded_images`.

    Args:
        run: A run directory, a packaged model's name or a loaded model. Or any method's
            predictions: a directory of label maps, a COCO file, or a callable that maps a uint8
            array of shape (height, width, 3) to an integer label map or a `Segmentation`.
        data: An annotated data set, MOTChallenge sequences, or clips for a video run.
        protocol: How images are cropped and masks compared. By default, the data set's own.
        split: The split's name. By default, the validation split, else the test split.
        subset: A Python slice of the split's images or clips, such as "1::2".
        include_training: Whether to score training images too. `split="train"` implies it.
        max_detections: How many masks of each image the coco protocol scores. By default, 100.
        slots: As in `segment`.
        quality: As in `segment`.
        conf: As in `segment`.
        size: As in `segment`.
        moving: As in `segment`, for MOTChallenge sequences.
        samples: For a video run, the N of best-of-N.
        plot: For a video run, a PNG or SVG file for the curves.
        settings: Overrides of the run's settings, by dotted key.
        device: `auto`, `cpu` or `cuda`.
        devices: How many processes share the work.

    Returns:
        A named tuple of the task's metrics.

    Raises:
        SlotsegError: If the annotations are invalid, a prediction is missing or has the wrong
            shape, an option does not apply, or every image was trained on.
    """
    options = EvalOptions(
        settings={},
        split=split,
        protocol=protocol,
        slots=slots,
        samples=samples,
        plot=plot is not None,
        include_training=include_training,
        subset=_parse_subset(subset),
        max_detections=_check_max_detections(max_detections),
    )
    if isinstance(run, VideoPredictor):
        run, loaded_settings = run.origin
        settings = {**(loaded_settings or {}), **(settings or {})}
    stored_run = resolve_run(run) if isinstance(run, str | os.PathLike) else None
    path = require_path(data)
    if stored_run is None or not (stored_run.is_started or stored_run.is_finished):
        reason = "applies only when `run` is a run directory or a packaged model"
        _reject_options(reason, slots=slots, quality=quality, conf=conf, size=size, moving=moving)
        _reject_options(reason, samples=samples, plot=plot, settings=settings or None)
        _reject_options(reason, devices=devices)
        return _evaluate_predictor(stored_run.directory if stored_run else run, path, options)
    chart_path = None
    if plot is not None:
        # Importing matplotlib would add a tenth to the start of every other evaluation.
        from slotseg.reporting import plots

        chart_path = plots.validate_chart_path(expand_output_path(plot))
    with launch_processes(device, devices) as hardware:
        method = open_method(stored_run, hardware)
        changes = resolve_overrides(method.config, settings, quality=quality, conf=conf, size=size)
        options = options._replace(settings=changes)
        if isinstance(method, MaskMethod):
            _reject_options("is for video runs", samples=samples, plot=plot)
            return _evaluate_masks(method, path, options, moving)
        _reject_options("is not for video runs", moving=moving or None)
        scores = method.evaluate(path, options)
        if chart_path and processes.is_main_process:
            name = stored_run.directory.resolve().name
            plots.save_chart(chart_path, plots.plot_prediction_curves({name: scores._asdict()}))
    return scores


def _evaluate_predictor(predictor: object, path: Path, options: EvalOptions) -> Scores:
    if isinstance(predictor, Model):
        segmenter = predictor.segmenter
        method: Method[Any] = open_method(segmenter.run, select_hardware("cpu"))
        assert isinstance(method, MaskMethod)
        return _evaluate_masks(method, path, options, None, segmenter)
    if isinstance(predictor, Path):
        return score_prediction_files(predictor, options.open_dataset(path))
    if callable(predictor):
        return score_callable(predictor, options.open_dataset(path))
    raise SlotsegError(
        f"`run` has the type {type(predictor).__name__}. Pass a path, the name of a packaged "
        "model, a loaded model or a callable."
    )


def _evaluate_masks(
    method: MaskMethod[Any],
    path: Path,
    options: EvalOptions,
    moving: bool | None,
    segmenter: Segmenter | None = None,
) -> Scores:
    sequences = find_mot_sequences(path, options.split)
    if not sequences:
        _reject_options("is for MOTChallenge sequences", moving=moving or None)
        return method.evaluate(path, options, segmenter)
    _reject_options(
        "is not for MOTChallenge sequences",
        protocol=options.protocol,
        max_detections=options.max_detections,
    )
    if not sequences[options.subset]:
        raise SlotsegError(f"{format_option('subset')} selects none of the sequences in {path}.")
    if segmenter is None:
        overrides = merge_overrides(options.settings, {"grouping.slots": options.slots})
        segmenter = method.load(overrides)
        set_moving_filter(segmenter, moving)
    return score_tracking(segmenter, sequences[options.subset], path, options.scores_training_data)


def _reject_options(reason: str, **options: object) -> None:
    """Raises a `SlotsegError` with `reason` for the first of `options` that is not None."""
    for name, value in options.items():
        if value is not None:
            raise SlotsegError(f"{format_option(name, value)} {reason}. Omit it.")


def _parse_subset(subset: str | None) -> slice:
    if subset is None:
        return slice(None)
    match = _SLICE_PATTERN.fullmatch(str(subset))
    if not match or (match[3] and int(match[3]) == 0):
        raise SlotsegError(
            f"{format_option('subset', subset)} is not a slice with a positive step, such as 1::2 "
            "or :100."
        )
    return slice(*(None if bound is None else int(bound) for bound in match.groups()))


def _check_max_detections(max_detections: int | None) -> int | None:
    if max_detections is not None and (not isinstance(max_detections, int) or max_detections < 1):
        option = format_option("max_detections", max_detections)
        raise SlotsegError(f"{option} is not a positive integer.")
    return max_detections

"""`segment` and `discover`: from input images to masks."""

import os
from typing import Any

from slotseg.api.methods import METHODS, load_recipe, open_method
from slotseg.api.options import (
    Channels,
    PathLike,
    Settings,
    expand_output_path,
    resolve_overrides,
    resolve_run,
)
from slotseg.api.prompting import Examples, resolve_examples
from slotseg.core.config import merge_overrides
from slotseg.core.distributed import launch_processes, processes
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import Hardware
from slotseg.core.progress import log_message
from slotseg.io.entries import Inputs
from slotseg.io.ownership import DefaultDirectory
from slotseg.io.sources import Source
from slotseg.methods.class_models import save_cluster_model
from slotseg.methods.instance.training.shared_scale import SCALE_CHOICE
from slotseg.methods.model_digest import MOTION_STAGE
from slotseg.methods.training_data import TrainingData
from slotseg.pipeline.job import Job, run_in_memory, run_job
from slotseg.pipeline.options import MOVING_RECORD, JobOptions, open_source, set_moving_filter
from slotseg.pipeline.output_directory import (
    DISCOVER_LAYOUT,
    SEGMENT_LAYOUT,
    OutputRequest,
    open_output_directory,
)
from slotseg.pipeline.results import Results
from slotseg.postprocess.class_assignment import ClusterModel
from slotseg.pretrained import DEFAULT_MODEL
from slotseg.reporting.job_report import JobReport
from slotseg.runs.run import Run, RunMismatchError


def segment(
    images: Inputs,
    out: PathLike | None = None,
    *,
    model: PathLike | None = None,
    slots: int | None = None,
    quality: str | None = None,
    conf: float | None = None,
    size: float | None = None,
    examples: Examples = None,
    kinds: int | None = None,
    channels: Channels = None,
    pixel_size: float | None = None,
    yolo: bool = False,
    polygons: bool = False,
    track: bool | None = None,
    moving: bool | None = None,
    overwrite: bool = False,
    settings: Settings = None,
    device: str = "auto",
    devices: int | None = None,
) -> Results:
    """Segments images and videos. Repeating a call resumes it, and segments only new inputs.

    A model option of None keeps the run's own value.

    Args:
        images: A directory, an image or video file, a PIL image, an array, or a list of these.
        out: The output directory. None writes no files.
        model: A run directory, or the name of a packaged model. The default is `shipped`.
        slots: A fixed number of segments, including the background.
        quality: `fast` or `best`.
        conf: The confidence threshold, from 0 to 1.
        size: Selects objects of about this diameter in pixels.
        examples: Pairs of an image and a tight box (left, top, width, height) around an object in
            it. Only objects of similar appearance and size are then found.
        kinds: The number of clusters to fit in place of the run's classes.
        channels: The channel or channels that the model sees, numbered from 1. By default all.
        pixel_size: The size of a pixel in micrometers. By default it is read from each file.
        yolo: Whether to also write a YOLO segmentation data set.
        polygons: Whether COCO masks are polygons instead of run lengths.
        track: Whether to track objects. None tracks videos, and True also numbered images.
        moving: Whether to keep only the objects of a clip that move at some time.
        overwrite: Whether to replace results of other inputs or settings in `out`.
        settings: Overrides of the run's settings, by dotted key.
        device: `auto`, `cpu` or `cuda`.
        devices: The number of processes that share the work.

    Returns:
        One `Segmentation` for each readable image or frame.

    Raises:
        SlotsegError: If an option is invalid, no input can be read, or writing to `out` would
            destroy files or earlier results.
    """
    if yolo and out is None:
        raise SlotsegError(f"{format_option('yolo')} writes files. Give {format_option('out')}.")
    options = JobOptions.parse(
        {
            "kinds": kinds,
            "track": track,
            "polygons": polygons,
            "channels": channels,
            "pixel_size": pixel_size,
        }
    )
    source = open_source(images, options, moving)
    run = resolve_run(DEFAULT_MODEL if model is None else model)
    with launch_processes(device, devices) as hardware:
        method = open_method(run, hardware)
        overrides = resolve_overrides(
            method.config, settings, slots=slots, quality=quality, conf=conf, size=size
        )
        overrides = resolve_examples(method, overrides, examples, options)
        job = Job(set_moving_filter(method.load(overrides), moving), hardware, source, options)
        if out is None:
            return run_in_memory(job)
        path = out if isinstance(out, DefaultDirectory) else expand_output_path(out)
        request = OutputRequest(SEGMENT_LAYOUT, source, yolo, overwrite, job.settings)
        with processes.enter_on_main(open_output_directory(path, request)) as directory:
            return run_job(job, directory, JobReport(job))


def discover(
    images: Inputs,
    out: PathLike,
    *,
    slots: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    recipe: PathLike = "adapt",
    quality: str | None = None,
    conf: float | None = None,
    size: float | None = None,
    kinds: int | None = None,
    channels: Channels = None,
    pixel_size: float | None = None,
    yolo: bool = False,
    polygons: bool = False,
    track: bool | None = None,
    moving: bool | None = None,
    overwrite: bool = False,
    settings: Settings = None,
    device: str = "auto",
    devices: int | None = None,
) -> Results:
    """Fits a run to unlabelled images or video, then segments them as `segment` does.

    Repeating a call resumes it. A call that changes only inference settings reuses the weights.

    Args:
        images: A directory, an image or video file, a PIL image, an array, or a list of these.
        out: The output directory, which becomes a run as well.
        slots: A fixed number of segments, including the background.
        minutes: The time budget for training steps. `adapt` takes none on still images.
        seed: The seed of every random choice.
        recipe: `adapt` keeps the shipped weights. It chooses one scale for still images, and
            trains a detector on a fixed camera's video. `quick` trains the Predictive Prior on
            `images` alone.
        quality: `fast` or `best`.
        conf: The confidence threshold, from 0 to 1.
        size: Selects objects of about this diameter in pixels.
        kinds: The number of clusters. None selects it automatically.
        channels: The channel or channels that the model sees, numbered from 1. By default all.
        pixel_size: The size of a pixel in micrometers. By default it is read from each file.
        yolo: Whether to also write a YOLO segmentation data set.
        polygons: Whether COCO masks are polygons instead of run lengths.
        track: Whether to track objects. None tracks videos, and True also numbered images.
        moving: Whether to keep only the objects of a clip that move. It becomes the run's default.
        overwrite: Whether to replace a run of other images or training settings in `out`.
        settings: Overrides of the recipe's settings, by dotted key.
        device: `auto`, `cpu` or `cuda`.
        devices: The number of processes that share the work.

    Returns:
        One `Segmentation` for each readable image or frame.

    Raises:
        SlotsegError: If an option is invalid, no input can be read, or writing to `out` would
            destroy files or another run.
    """
    options = JobOptions.parse(
        {
            "kinds": kinds,
            "track": track,
            "polygons": polygons,
            "channels": channels,
            "pixel_size": pixel_size,
        }
    )
    config = load_recipe(os.fspath(recipe))
    overrides = resolve_overrides(
        config, settings, slots=slots, quality=quality, conf=conf, size=size
    )
    config = config.apply_overrides(merge_overrides(overrides, {"minutes": minutes, "seed": seed}))
    source = open_source(images, options, moving)
    run = Run(expand_output_path(out))
    request = OutputRequest(DISCOVER_LAYOUT, source, yolo, overwrite)
    with (
        launch_processes(device, devices) as hardware,
        processes.enter_on_main(open_output_directory(run.directory, request)) as directory,
    ):
        _train_run(run, config, source, hardware, overwrite)
        run.save_record(MOVING_RECORD, bool(moving))
        scale_note = describe_scale_choice(run)
        if scale_note:
            log_message(scale_note)
        segmenter = set_moving_filter(open_method(run, hardware).load({}), moving)
        job = Job(segmenter, hardware, source, options, is_training_data=True)
        results = run_job(job, directory, JobReport(job, scale_note))
        if isinstance(results.class_model, ClusterModel):
            save_cluster_model(run, results.class_model)
        results.has_scene_images = run.get_stage(MOTION_STAGE).is_started
        return results


def _train_run(run: Run, config: Any, source: Source, hardware: Hardware, overwrite: bool) -> None:
    """Trains or resumes `run`. With `overwrite`, a run of other data or settings is replaced."""
    method = METHODS[config.task](run, config, hardware)
    try:
        method.fit(TrainingData(source))
    except RunMismatchError as error:
        if not overwrite:
            raise SlotsegError(
                f"{error} {format_option('overwrite', True)} would train a new model."
            ) from None
        run.delete()
        method.fit(TrainingData(source))


def describe_scale_choice(run: Run) -> str | None:
    """Returns a sentence on the scale that `discover` chose for `run`, if it trained nothing."""
    choice = run.read_record(SCALE_CHOICE)
    return choice.format_summary() if choice else None

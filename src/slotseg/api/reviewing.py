"""`review`: a local server on which a user corrects a job's results, and retrains its model."""

import itertools
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from slotseg.api.finetuning import finetune
from slotseg.api.methods import open_method
from slotseg.api.options import PathLike
from slotseg.api.segmentation import describe_scale_choice
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.files import write_json
from slotseg.core.hardware import Hardware, initialize_thread_pool, select_hardware
from slotseg.core.progress import format_count, log_message
from slotseg.core.rle import encode_rle
from slotseg.core.segmentation import Box, compute_box, crop_to_box
from slotseg.editing.annotation import Point
from slotseg.exporters.layout import ANNOTATIONS
from slotseg.io.listing import require_path
from slotseg.io.ownership import read_layout
from slotseg.methods.instance.prompts import EncodedImage
from slotseg.methods.instance.segmenter import InstanceSegmenter
from slotseg.pipeline.job import Job, run_job
from slotseg.pipeline.job_index import JobCommand, format_model_reference
from slotseg.pipeline.options import JobOptions, set_moving_filter
from slotseg.pipeline.output_directory import (
    DISCOVER_LAYOUT,
    SEGMENT_LAYOUT,
    OutputRequest,
    open_output_directory,
)
from slotseg.pipeline.results import Results
from slotseg.reporting.finished_job import FinishedJob
from slotseg.reporting.job_report import JobReport
from slotseg.reporting.server import LOOPBACK_ADDRESS, create_app, serve_app
from slotseg.reporting.session import ReviewSession, ReviewState
from slotseg.runs.run import Run

_MAX_PORT = 65_535
_EXAMPLES_KEY = "inference.examples"


def review(
    results: PathLike, *, port: int = 8765, minutes: float | None = None, device: str = "auto"
) -> None:
    """Serves the review page of a job on the loopback interface, until interrupted.

    Edits are stored in `edits.sqlite` in `results`, and every later job there exports them.

    Args:
        results: The output directory of `segment` or `discover`.
        port: The TCP port. 0 selects a free one.
        minutes: The time limit of training when the user retrains.
        device: `auto`, `cpu` or `cuda`.

    Raises:
        SlotsegError: If `results` holds no results, their inputs are missing, or `port` is invalid
            or in use.
    """
    if not 0 <= port <= _MAX_PORT:
        raise SlotsegError(f"{format_option('port', port)} must be from 0 to {_MAX_PORT}.")
    app = create_review_app(require_path(results), minutes, device)
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, port))
    except OSError as error:
        raise SlotsegError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another "
            f"{format_option('port')}."
        ) from None
    with listener:
        url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/"
        log_message(f"Open {url} to review {results}. Ctrl-C stops the server.")
        serve_app(app, listener)


def create_review_app(directory: Path, minutes: float | None, device: str) -> Any:
    """Returns the ASGI application of `review` for the output `directory`."""
    prompt_cache = _PromptCache(select_hardware(device))
    session = ReviewSession(directory, partial(_ModelPrompter, prompt_cache))
    tasks = {
        "export": partial(_export_edits, device=device),
        "retrain": partial(_retrain_model, minutes=minutes, device=device),
    }
    return create_app(session, tasks)


class _PromptCache:
    """Keeps the current job's model, and the features of the last prompted image."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.get_segmenter = lru_cache(1)(self._load_segmenter)
        self.get_encoded_image = lru_cache(1)(self._encode_image)

    def _load_segmenter(self, job: FinishedJob) -> InstanceSegmenter:
        command = job.index.command
        run = command.get_run(job.directory)
        segmenter = open_method(run, self._hardware).load(command.overrides)
        if not isinstance(segmenter, InstanceSegmenter):
            raise SlotsegError(f"{run.directory} is no instance model, and takes no prompts.")
        return segmenter

    def _encode_image(self, job: FinishedJob, image_index: int) -> EncodedImage:
        return self.get_segmenter(job).encode_image(job.read_pixels(image_index))


class _ModelPrompter:
    """The `Prompter` of one image. It loads the model on first use."""

    def __init__(self, cache: _PromptCache, job: FinishedJob, image_index: int) -> None:
        self._cache = cache
        self._job = job
        self._image_index = image_index

    def predict_mask(self, prompt: Point | Box) -> np.ndarray:
        points, boxes = ([prompt], []) if len(prompt) == 2 else ([], [prompt])
        (proposal,) = self._get_encoded_image().predict(points=points, boxes=boxes)
        mask = np.zeros(self._job.read_pixels(self._image_index).shape[:2], bool)
        crop_to_box(mask, proposal.box)[:] = proposal.mask
        return mask

    def find_similar(self, boxes: Sequence[Box]) -> Iterator[np.ndarray]:
        examples = list(map(self._get_encoded_image().describe_example, boxes))
        pixels = self._job.read_pixels(self._image_index)
        prediction = self._cache.get_segmenter(self._job).find_similar(pixels, examples)
        return (prediction.slot_map == slot for slot in prediction.list_object_slots())

    def _get_encoded_image(self) -> EncodedImage:
        # Each request may run in another worker thread.
        initialize_thread_pool()
        return self._cache.get_encoded_image(self._job, self._image_index)


def _export_edits(state: ReviewState, device: str) -> str:
    results = _repeat_job(state.job, state.job.index.command, device)
    return f"Exported {results.format_counts()}."


def _retrain_model(state: ReviewState, minutes: float | None, device: str) -> str:
    """Fine-tunes the job's model on the done images, and repeats the job with the new run."""
    job = state.job
    image_count = len(state.list_done_indices())
    if image_count == 0:
        raise SlotsegError("No image is marked as done. Correct at least one, and mark it.")
    command = job.index.command
    parent_run = command.get_run(job.directory)
    candidates = (Run(job.directory / f"retrained-{number}") for number in itertools.count(1))
    run = next(candidate for candidate in candidates if not candidate.is_finished)
    with tempfile.TemporaryDirectory() as data_directory:
        _write_training_set(Path(data_directory), state)
        finetune(
            data_directory,
            run.directory,
            model=parent_run.directory,
            minutes=minutes,
            overwrite=True,
            settings={"has_complete_labels": True},
            device=device,
        )
    # The new run's classes replace any clusters and example objects.
    new_command = command._replace(
        model=format_model_reference(run, job.directory),
        options=command.options | {"kinds": None},
        overrides={key: value for key, value in command.overrides.items() if key != _EXAMPLES_KEY},
    )
    results = _repeat_job(job, new_command, device)
    return (
        f"Trained {run.directory} on {format_count(image_count, 'image')}, and segmented "
        f"{results.format_counts()}."
    )


def _write_training_set(directory: Path, state: ReviewState) -> None:
    """Writes the done images as a COCO data set. One without objects is a negative example."""
    (directory / "images").mkdir()
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (pixels, labels, class_ids) in enumerate(state.iterate_training_images(), 1):
        Image.fromarray(pixels).save(directory / f"images/{image_id}.png", compress_level=1)
        height, width = labels.shape
        images.append(
            {"id": image_id, "file_name": f"{image_id}.png", "width": width, "height": height}
        )
        for object_id, class_id in class_ids.items():
            mask = labels == object_id
            box = compute_box(mask)
            counts = encode_rle(crop_to_box(mask, box), box, labels.shape)
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "bbox": box}
            segmentation = {"size": labels.shape, "counts": counts}
            annotations.append(annotation | {"category_id": class_id, "segmentation": segmentation})
    names = enumerate(state.classes.export_names, 1)
    categories = [{"id": class_id, "name": name} for class_id, name in names]
    content = {"images": images, "categories": categories, "annotations": annotations}
    write_json(directory / ANNOTATIONS, content, None)


def _repeat_job(finished: FinishedJob, command: JobCommand, device: str) -> Results:
    """Runs `command` on the inputs of `finished`, which exports the stored edits."""
    directory = finished.directory
    run = command.get_run(directory)
    options = JobOptions.parse(command.options)
    hardware = select_hardware(device)
    segmenter = set_moving_filter(
        open_method(run, hardware).load(command.overrides), command.moving
    )
    source = finished.open_inputs()
    is_own_run = run.directory.resolve() == directory.resolve()
    job = Job(segmenter, hardware, source, options, is_training_data=is_own_run)
    owner = read_layout(directory)
    is_discover = owner is not None and owner.command == DISCOVER_LAYOUT.command
    layout = DISCOVER_LAYOUT if is_discover else SEGMENT_LAYOUT
    request = OutputRequest(layout, source, yolo=False, overwrite=False)
    report = JobReport(job, describe_scale_choice(run) if is_own_run else None)
    with open_output_directory(directory, request) as output_directory:
        return run_job(job, output_directory, report)

"""Runs the four stages of a segmentation job. Every call that returns masks goes through here."""

import io
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from slotseg.core.config import SECTIONS, flatten_settings
from slotseg.core.distributed import processes
from slotseg.core.hardware import Hardware
from slotseg.core.progress import log_message, track_progress
from slotseg.core.record_log import RecordLog
from slotseg.core.segmentation import Segmentation
from slotseg.editing.decisions import to_percentage
from slotseg.editing.store import EditStore
from slotseg.exporters.tracks import ClipTracks
from slotseg.io.cache import hash_value
from slotseg.io.sources import Source
from slotseg.methods.segmenter import Segmenter
from slotseg.pipeline.cache import ResultCache
from slotseg.pipeline.classify import classify_objects
from slotseg.pipeline.edits import apply_edits
from slotseg.pipeline.export import Exporter, JobOutput
from slotseg.pipeline.infer import Inference, SegmentedImage
from slotseg.pipeline.job_index import (
    INDEX_KEY,
    IndexedImage,
    JobCommand,
    JobIndex,
    format_model_reference,
    format_relative_path,
    summarize_confidences,
)
from slotseg.pipeline.options import OPTION_KEYS, JobOptions
from slotseg.pipeline.output_directory import OutputDirectory
from slotseg.pipeline.plan import WorkItem, group_by_clip, plan_work_items
from slotseg.pipeline.renderer import ProductRequests, Renderer
from slotseg.pipeline.results import MAX_BYTES_IN_MEMORY, Results
from slotseg.pipeline.summary import Summary, diagnose_results, score_results
from slotseg.postprocess.class_assignment import ClusterModel

PIPELINE_VERSION = 2
"""Increment it when the meaning of the result files or the format of the cache changes."""


@dataclass(frozen=True)
class Job:
    """A model, and the inputs to apply it to.

    Attributes:
        segmenter: The model.
        hardware: The device and precision that it runs with.
        source: The inputs.
        options: The options that are not settings of the model.
        is_quiet: Whether to print nothing and to ignore any ground truth.
        is_training_data: Whether the run was trained on these inputs, as in `discover`. The job
            then fits new clusters, and does not exclude training images from its scores.
    """

    segmenter: Segmenter
    hardware: Hardware
    source: Source
    options: JobOptions
    is_quiet: bool = False
    is_training_data: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that the user chose and that changes the results, by setting key."""
        settings = {_remove_section(key): value for key, value in self.segmenter.identity.items()}
        return settings | self.options.get_identity() | {"pipeline_version": PIPELINE_VERSION}

    @property
    def option_settings(self) -> dict[str, Any]:
        """Those of `settings` that the model options of `segment` stand for."""
        settings = self.settings
        return {key: settings[key] for key in OPTION_KEYS.values() if key in settings}

    @property
    def is_instance_model(self) -> bool:
        """Whether the model can be prompted and fine-tuned."""
        return self.settings["task"] == "instance"

    @property
    def min_percentage(self) -> int:
        """The confidence threshold in percent, or 0 if the number of slots is fixed."""
        settings = self.settings
        if settings.get(OPTION_KEYS["slots"]):
            return 0
        return to_percentage(settings.get(OPTION_KEYS["conf"]) or 0)

    def build_command(self, directory: Path) -> JobCommand:
        """Returns the arguments that repeat this job in the output `directory`."""
        run, config = self.segmenter.run, self.segmenter.config
        stored = flatten_settings(run.read_config(type(config)).model_dump(mode="json"))
        current = flatten_settings(config.model_dump(mode="json"))
        return JobCommand(
            inputs=[format_relative_path(path, directory) for path in self.source.input_paths],
            model=format_model_reference(run, directory),
            overrides={key: value for key, value in current.items() if stored.get(key) != value},
            options=self.options.model_dump(mode="json"),
            moving=self.segmenter.moving_only,
        )

    def compute_model_key(self) -> str:
        """Returns a digest of everything but the input that a cached result depends on."""
        return hash_value(
            [
                PIPELINE_VERSION,
                metadata.version("slotseg"),
                self.hardware.device.type,
                self.hardware.precision,
                self.segmenter.identity,
                self.options.read_options,
            ]
        )


class Report(Protocol):
    """The page that is published together with a job's result files."""

    def request_early_products(self, plan: list[WorkItem]) -> ProductRequests:
        """Returns the products to render during inference, while the pixels are in memory."""

    def request_products(self, output: JobOutput) -> ProductRequests:
        """Returns all products that `write_page` reads from the cache."""

    def write_page(
        self, directory: Path, output: JobOutput, summary: Summary, tracks: list[ClipTracks]
    ) -> None:
        """Writes the page into `directory`, which already has the other result files."""


def run_job(job: Job, directory: OutputDirectory | None, report: Report) -> Results:
    """Segments all inputs of `job`, and writes the results into `directory`.

    Args:
        job: The model and the inputs.
        directory: The output directory. None writes nothing.
        report: The page to write into it.

    Returns:
        The results on the main process, and an empty sequence on any other.

    Raises:
        SlotsegError: If no input can be read.
    """
    if directory is None:
        return run_in_memory(job)
    plan = directory.start_job(job.settings, job.compute_model_key())
    cache = directory.cache

    inference = Inference(job.segmenter, job.source, plan, cache, is_exported=True)
    images = _start_inference(job, inference, len(plan))
    if job.segmenter.moving_only:
        # Which objects to draw is unknown until their clip has ended.
        deque(images, maxlen=0)
    else:
        requests = report.request_early_products(plan)
        renderer = Renderer(plan, plan, cache, directory.media, requests, directory.has_yolo)
        renderer.render_images(images)

    model_output = _classify_results(job, inference.finalize_plan(), cache)
    output = apply_edits(model_output, EditStore(directory.path), inference)
    summary = _summarize_job(job, inference, output)
    results = Results(output, summary, directory.path)
    results.class_model = model_output.classes.class_model
    index = _build_index(job, model_output, output, summary, directory.path)
    _export_results(job, inference, output, index, summary, directory, report)
    return results


def run_in_memory(job: Job) -> Results:
    """Runs `job` as `run_job` does, without the export stage."""
    if not processes.is_main_process:
        return _assist_main_process(job)
    with tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY) as file:
        plan, cache, inference = _plan_in_memory(job, RecordLog(file))
        deque(_start_inference(job, inference, len(plan)), maxlen=0)
        output = _classify_results(job, inference.finalize_plan(), cache)
        return Results(output, _summarize_job(job, inference, output), directory=None)


def segment_single_image(job: Job) -> Segmentation:
    """Runs a `job` of one image in memory. The result keeps the pixels, so its file may be deleted.

    Raises:
        SlotsegError: If the image cannot be read.
    """
    _, cache, inference = _plan_in_memory(job, RecordLog(io.BytesIO()))
    images = list(inference.segment_pending())
    output = _classify_results(job, inference.finalize_plan(), cache)
    (result,) = Results(output, Summary(), directory=None)
    return replace(result, load_image=partial(np.asarray, images[0].pixels))


def _plan_in_memory(job: Job, log: RecordLog) -> tuple[list[WorkItem], ResultCache, Inference]:
    # Nothing is reused from an earlier job, so unique names can replace the content digests.
    plan = plan_work_items(job.source, [entry.stem for entry in job.source.entries], model_key="")
    cache = ResultCache(log)
    return plan, cache, Inference(job.segmenter, job.source, plan, cache, is_exported=False)


def _start_inference(job: Job, inference: Inference, item_count: int) -> Iterator[SegmentedImage]:
    """Sends the pending positions to the other processes, and returns the stream of results."""
    positions = processes.broadcast_result(lambda: inference.pending_positions)
    images = inference.segment_pending()
    if job.is_quiet:
        return images
    return track_progress(images, "Segmenting", item_count, item_count - len(positions))


def _assist_main_process(job: Job) -> Results:
    """Segments this process's share of the images, whose results the main process collects."""
    positions: list[int] = processes.broadcast_result(list)
    deque(job.segmenter.segment(job.source.read(positions)), maxlen=0)
    cache = ResultCache(RecordLog(io.BytesIO()))
    output = JobOutput([], [], cache, classify_objects([], cache, None, None))
    return Results(output, Summary(skipped=job.source.skipped), directory=None)


def _classify_results(job: Job, plan: list[WorkItem], cache: ResultCache) -> JobOutput:
    items = [item for item in plan if item.key in cache]
    if not items:
        raise job.source.build_unreadable_error()
    class_model = None if job.is_training_data else job.segmenter.class_model
    previous_index = _read_previous_index(job, cache)
    classes = classify_objects(items, cache, job.options.kinds, class_model, previous_index)
    return JobOutput(plan, items, cache, classes)


def _read_previous_index(job: Job, cache: ResultCache) -> JobIndex | None:
    """Returns the index of the output directory's last job, if its class ids still apply."""
    if INDEX_KEY not in cache:
        return None
    index = JobIndex.from_bytes(cache[INDEX_KEY])
    has_same_model = index.model_digest == job.settings["model"]
    return index if has_same_model and index.command.options["kinds"] == job.options.kinds else None


def _build_index(
    job: Job, model_output: JobOutput, output: JobOutput, summary: Summary, directory: Path
) -> JobIndex:
    """Returns the index of `model_output`, which the stored edits turn into `output`."""
    class_ids, offsets, class_model = model_output.classes
    percentages, image_confidences = summarize_confidences(model_output)
    return JobIndex(
        title=summary.title,
        command=job.build_command(directory),
        model_digest=job.settings["model"],
        is_instance_model=job.is_instance_model,
        min_percentage=job.min_percentage,
        class_names=dict(zip(class_model.class_keys, class_model.names, strict=True)),
        exported_class_keys=output.classes.class_model.class_keys,
        images=[
            IndexedImage(item.name, item.entry.name, item.frame, item.digest, item.key)
            for item in model_output.items
        ],
        offsets=offsets,
        class_ids=class_ids,
        percentages=percentages,
        image_confidences=image_confidences,
        cluster_model=class_model if isinstance(class_model, ClusterModel) else None,
    )


def _summarize_job(job: Job, inference: Inference, output: JobOutput) -> Summary:
    source = job.source
    findings = diagnose_results(job.segmenter, inference, output)
    scores = None
    if not job.is_quiet:
        for finding in findings:
            log_message(f"Check the masks. {finding}")
        if source.directory:
            excluded_run = None if job.is_training_data else job.segmenter.run
            scores = score_results(source.directory, output, excluded_run)
    frames = (item for item in output.plan if item.entry.frame_count)
    return Summary(
        title=source.path.name if source.path else "your images",
        images=len(output.items),
        objects=len(output.classes.class_ids),
        scores=scores,
        has_training_scores=scores is not None and job.is_training_data,
        findings=findings,
        # The order of discovery depends on where the job was resumed.
        skipped=dict(sorted(source.skipped.items())),
        clips=len(group_by_clip(output.items)),
        frames_skipped=sum(item.name in source.skipped for item in frames),
    )


def _export_results(
    job: Job,
    inference: Inference,
    output: JobOutput,
    index: JobIndex,
    summary: Summary,
    directory: OutputDirectory,
    report: Report,
) -> None:
    plan, items, cache, _ = output
    requests = report.request_products(output)
    renderer = Renderer(plan, items, cache, directory.media, requests, directory.has_yolo)
    if missing_items := renderer.list_missing_items():
        images: Iterable[SegmentedImage] = inference.reload_images(missing_items)
        if not job.is_quiet:
            images = track_progress(images, "Drawing", len(missing_items))
        renderer.render_images(images)

    # The index has the keys of the model's results, and `items` those of the edited results.
    keys = chain(
        (item.key for item in items),
        (image.key for image in index.images),
        renderer.iterate_product_keys(),
    )
    records = chain(
        [(INDEX_KEY, index.to_bytes())],
        ((key, cache[key]) for key in keys),
        inference.iterate_resume_records(),
    )
    with directory.publish_results(items, records) as staging_directory:
        exporter = Exporter(staging_directory, output, directory.media)
        exporter.write_label_maps()
        exporter.write_tables()
        exporter.write_overlays(renderer.finish_videos())
        tracks = exporter.write_tracks()
        if directory.has_yolo:
            exporter.write_yolo(directory.split_assigner)
        info = {"model": job.settings["model"], "settings": job.option_settings}
        exporter.write_coco(info, as_polygons=job.options.polygons)
        report.write_page(staging_directory, output, summary, tracks)


def _remove_section(key: str) -> str:
    section, _, remainder = key.partition(".")
    return remainder if section in SECTIONS and remainder else key

"""report.html: the offline page on which a user inspects and reviews a job's results."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from slotseg.core.progress import escape_unprintable, format_count
from slotseg.editing.decisions import to_percentage
from slotseg.exporters.layout import REPORT
from slotseg.exporters.tracks import MAX_SUMMARIZED_CLIPS, ClipTracks
from slotseg.pipeline.export import JobOutput
from slotseg.pipeline.job import Job
from slotseg.pipeline.job_index import compute_mean_confidence
from slotseg.pipeline.options import OPTION_KEYS
from slotseg.pipeline.plan import WorkItem, group_by_clip
from slotseg.pipeline.renderer import ProductRequests
from slotseg.pipeline.summary import Summary
from slotseg.pretrained import is_packaged
from slotseg.reporting.previews import PREVIEW, SCENE, Preview
from slotseg.reporting.rendering import write_page
from slotseg.reporting.review_file import PIXEL_DIGEST, compute_object_key
from slotseg.reporting.sampling import (
    Overview,
    compute_overview,
    compute_typicality,
    sample_work_items,
)
from slotseg.reporting.training_charts import build_training_charts

_MAX_LISTED_SKIPPED = 200
_HIGH_CONFIDENCE_PERCENTAGE = 70
_RELIABLE_FRACTION = 0.8
_REVIEWABLE_FRACTION = 0.4
_FIRST_RUN_NAME = "named"


class _Verdict(NamedTuple):
    headline: str
    reason: str
    is_warning: bool


class _TrackMap(NamedTuple):
    tracks: ClipTracks
    image: bytes
    height: int
    width: int


class JobReport:
    """The `Report` of `segment` and `discover`.

    Args:
        job: The job to report on.
        scale_note: The scale that `discover` chose for its run.
    """

    _overview: Overview
    _requests: ProductRequests

    def __init__(self, job: Job, scale_note: str | None = None) -> None:
        self._job = job
        self._scale_note = scale_note

    def request_early_products(self, plan: list[WorkItem]) -> ProductRequests:
        """Returns the previews of an evenly spaced sample of `plan`."""
        return self._build_requests(plan, sample_work_items(plan, len(plan)))

    def request_products(self, output: JobOutput) -> ProductRequests:
        """Returns the previews of that sample, and of the notable images of `output`."""
        self._overview = compute_overview(output)
        items = sample_work_items(output.items, len(output.plan)) + self._overview.notable_items
        positions = sorted({item.position for item in items})
        self._requests = self._build_requests(
            output.items, [output.plan[index] for index in positions]
        )
        return self._requests

    def write_page(
        self, directory: Path, output: JobOutput, summary: Summary, tracks: list[ClipTracks]
    ) -> None:
        """Writes report.html into `directory`. `request_products` must have been called."""
        job = self._job
        run = job.segmenter.run
        run_name = "adapted" if job.is_training_data else run.directory.resolve().name
        is_user_run = not job.is_training_data and not is_packaged(run.directory)
        settings = {"model": run_name}
        for option, key in OPTION_KEYS.items():
            if key in job.settings:
                settings[option] = job.settings[key] or "automatic"
        track_maps = [
            _TrackMap(
                clip_tracks,
                output.cache[SCENE.get_key(first_frame)],
                *output.cache.read_record(first_frame).metadata["shape"],
            )
            for first_frame, clip_tracks in zip(self._requests[SCENE], tracks, strict=True)
        ]
        write_page(
            directory / REPORT,
            "report.html",
            title=summary.title,
            summary=summary,
            verdict=self._build_verdict(summary),
            settings=settings,
            scale_note=self._scale_note,
            track_maps=track_maps,
            next_run_name=_increment_run_name(run_name) if is_user_run else _FIRST_RUN_NAME,
            page_data=self._build_page_data(output),
            charts=build_training_charts(run),
            skipped=list(summary.skipped.items())[:_MAX_LISTED_SKIPPED],
        )

    def _build_requests(self, items: list[WorkItem], embedded: list[WorkItem]) -> ProductRequests:
        first_frames = [frames[0] for frames in group_by_clip(items).values()]
        return {
            PREVIEW: embedded,
            SCENE: first_frames[:MAX_SUMMARIZED_CLIPS],
            PIXEL_DIGEST: items if self._job.is_instance_model else [],
        }

    def _build_verdict(self, summary: Summary) -> _Verdict:
        if summary.findings or not summary.objects:
            return _Verdict("Check the masks.", "", is_warning=True)
        if not self._job.is_instance_model:
            return _Verdict("The masks show no sign of collapse.", "", is_warning=False)
        histograms, empty_count = self._overview.histograms, self._overview.empty_image_count
        fraction = histograms[:, _HIGH_CONFIDENCE_PERCENTAGE:].sum() / summary.objects
        threshold = _HIGH_CONFIDENCE_PERCENTAGE / 100
        reason = f"{fraction:.0%} of the objects have a confidence of {threshold} or more."
        if empty_count:
            reason += f" No object was found in {format_count(empty_count, 'image')}."
        if fraction >= _RELIABLE_FRACTION:
            return _Verdict("The model is confident of most objects.", reason, is_warning=False)
        if fraction >= _REVIEWABLE_FRACTION:
            return _Verdict("Review these before you train on them.", reason, is_warning=True)
        headline = "The model has low confidence here. Correct a few images, and fine-tune it."
        return _Verdict(headline, reason, is_warning=True)

    def _build_page_data(self, output: JobOutput) -> dict[str, Any]:
        """Returns the JSON that offline_backend.js reads."""
        indices = {item.position: index for index, item in enumerate(output.items)}
        described = [
            _describe_image(output, indices[item.position]) for item in self._requests[PREVIEW]
        ]
        images, previews = zip(*described, strict=True)
        class_model = output.classes.class_model
        histograms = self._overview.histograms.tolist()
        classes = [
            {
                "key": key,
                "name": name,
                "histogram": histogram,
                "example_images": [
                    index for index, image in enumerate(images) if key in image["max_percentages"]
                ],
            }
            for key, name, histogram in zip(
                class_model.class_keys, class_model.names, histograms, strict=True
            )
        ]
        min_percentage = self._job.min_percentage
        return {
            "model_digest": self._job.settings["model"],
            "is_reviewable": self._job.is_instance_model,
            "catalog": {"classes": classes, "images": images, "min_percentage": min_percentage},
            "previews": previews,
        }


def _describe_image(output: JobOutput, index: int) -> tuple[dict[str, Any], Preview]:
    """Returns the catalog entry and the preview of the image at `index`."""
    item = output.items[index]
    class_model = output.classes.class_model
    class_keys = class_model.class_keys
    segments = output.cache.read_record(item).read_segments()
    objects = [segment for segment in segments if not segment.background]
    preview = json.loads(output.cache[PREVIEW.get_key(item)])
    fields_by_id = {fields["id"]: fields for fields in preview["objects"]}
    max_percentages: dict[str, int] = {}
    for segment, class_id in zip(objects, output.classes.get_image_class_ids(index), strict=True):
        class_key = class_keys[class_id - 1]
        percentage = to_percentage(segment.confidence)
        max_percentages[class_key] = max(max_percentages.get(class_key, 0), percentage)
        if segment.id in fields_by_id:
            fields_by_id[segment.id] |= {
                "key": compute_object_key(item.name, segment.box, segment.area),
                "class_key": class_key,
                "typicality": round(compute_typicality(segment, class_id, class_model), 3),
            }
    name = escape_unprintable(item.name)
    entry = {
        "name": name,
        "confidence": round(compute_mean_confidence(segments), 4),
        "max_percentages": max_percentages,
        "revision": "0",
    }
    return entry, preview | {"name": name, "revision": "0"}


def _increment_run_name(run_name: str) -> str:
    """Returns an output name for fine-tuning the run `run_name`, which needs no quoting."""
    match = re.fullmatch(r"(\w[\w.-]*?)(?:-([0-9]+))?", run_name)
    return f"{match[1]}-{int(match[2] or 1) + 1}" if match else _FIRST_RUN_NAME

"""Summarizes a job: counts, warnings, and scores if the input has ground truth."""

from dataclasses import dataclass, field
from pathlib import Path

from slotseg.core.drawing import downscale_with_labels
from slotseg.core.errors import SlotsegError
from slotseg.core.progress import format_count, log_message
from slotseg.core.types import Labels, Pixels
from slotseg.datasets import group_samples_by_path
from slotseg.datasets.base import Sample
from slotseg.evaluation.protocols import PROTOCOLS
from slotseg.evaluation.segmentation import SegmentationScores, average_scores
from slotseg.io.sources import subsample_indices
from slotseg.methods.leakage import exclude_training_images
from slotseg.methods.segmenter import Segmenter
from slotseg.pipeline.export import JobOutput
from slotseg.pipeline.infer import Inference
from slotseg.pipeline.plan import WorkItem
from slotseg.runs.run import Run

_PROTOCOL = PROTOCOLS["whole-image"]
_DIAGNOSIS_IMAGE_COUNT = 24
_DIAGNOSIS_IMAGE_SIZE = 420


@dataclass(frozen=True)
class Summary:
    """The outcome of a job.

    Attributes:
        title: The name of the input file or directory.
        images: The number of images and frames that have a result.
        objects: The number of objects in them.
        scores: The scores against ground truth, if the input has any.
        has_training_scores: Whether `scores` are on the images that `discover` trained on.
        findings: Signs that the masks are wrong, each with a remedy.
        skipped: The cause for each file or frame without a result, by name.
        clips: The number of tracked clips.
        frames_skipped: How many entries of `skipped` are frames.
    """

    title: str = ""
    images: int = 0
    objects: int = 0
    scores: SegmentationScores | None = None
    has_training_scores: bool = False
    findings: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    clips: int = 0
    frames_skipped: int = 0

    def format_counts(self) -> str:
        """Returns a phrase with the numbers of images, objects and skipped inputs."""
        skipped = format_count(len(self.skipped) - self.frames_skipped, "file")
        if self.frames_skipped:
            skipped += f" and {format_count(self.frames_skipped, 'frame')}"
        objects = format_count(self.objects, "object")
        return f"{format_count(self.images, 'image')}: {objects}, {skipped} skipped"


def diagnose_results(segmenter: Segmenter, inference: Inference, output: JobOutput) -> list[str]:
    """Returns the segmenter's warnings about `output`, for which it may reload a few images."""

    def load_samples() -> list[tuple[Pixels, Labels]]:
        indices = subsample_indices(len(output.items), _DIAGNOSIS_IMAGE_COUNT)
        images = inference.reload_images([output.items[index] for index in indices])
        return [
            downscale_with_labels(image.pixels, image.result.labels, _DIAGNOSIS_IMAGE_SIZE)
            for image in images
        ]

    return segmenter.diagnose_results(load_samples, len(output.classes.class_ids))


def score_results(
    input_directory: Path, output: JobOutput, run: Run | None
) -> SegmentationScores | None:
    """Scores the images that have ground truth.

    Args:
        input_directory: The job's input, which may be part of an annotated data set.
        output: The results to score.
        run: The run whose training images are excluded, if any.

    Returns:
        The mean scores. None if no image is left, or if the ground truth is invalid, which is
        logged.
    """
    scores = []
    try:
        for item, sample in _select_scored_items(input_directory, output.items, run):
            labels = output.cache.read_record(item).read_labels()
            ground_truth = sample.read_checked_ground_truth(labels.shape)
            scores.append(_PROTOCOL.score_label_maps(ground_truth, labels))
    except (SlotsegError, OSError) as error:
        log_message(f"The report will have no scores. {error}")
        return None
    return average_scores(scores, _PROTOCOL.name) if any(scores) else None


def _select_scored_items(
    input_directory: Path, items: list[WorkItem], run: Run | None
) -> list[tuple[WorkItem, Sample]]:
    samples_by_path = group_samples_by_path(input_directory)
    pairs = []
    for item in items if samples_by_path else ():
        samples = samples_by_path.get(item.entry.path.resolve(), ()) if item.entry.path else ()
        if item.frame < len(samples):
            pairs.append((item, samples[item.frame]))
    if run is None or not pairs:
        return pairs
    held_out = exclude_training_images([sample for _, sample in pairs], run)
    if excluded_count := len(pairs) - len(held_out):
        excluded = format_count(excluded_count, "image")
        log_message(f"The scores leave out {excluded} that the run was trained on.")
    held_out_groups = {sample.group for sample in held_out}
    return [(item, sample) for item, sample in pairs if sample.group in held_out_groups]

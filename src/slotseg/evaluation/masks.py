"""Scores the masks predicted for a data set, whatever predicted them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple, Self

import numpy as np

from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError, format_command
from slotseg.core.progress import track_progress
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Labels
from slotseg.datasets.base import Annotation, Dataset, Sample
from slotseg.evaluation.coco import (
    CocoImage,
    encode_objects,
    encode_proposals,
    get_object_confidences,
    score_coco,
)
from slotseg.evaluation.detection import MATCH_IOU, ImageMatches, match_segments, score_detections
from slotseg.evaluation.protocols import Protocol, get_protocol
from slotseg.evaluation.segmentation import ContingencyTable, ImageScores, average_scores


class SlotScores(NamedTuple):
    """Mask scores in percent. The first six fields are those of `SegmentationScores`."""

    fg_ari: float
    mbo: float
    miou: float
    segments: float
    images: int
    protocol: str
    mask: str
    """The mask type that the top-level scores describe."""
    by_mask: dict[str, dict[str, Any]]
    """The first six fields for each mask type of the model, with no tracking."""
    generation: dict[str, Any] | None
    """Reconstruction and composition scores, for a model with a pixel decoder."""
    whole_clip: dict[str, Any] | None = None
    """The first six fields for tracked masks, with each clip scored as one image."""
    ap50: float | None = None
    recall: float | None = None
    count_within_one: float | None = None
    precision: float | None = None
    """Like `recall`, of all detections at IoU 0.5."""
    ap: float | None = None
    """This and the next eight need the coco protocol, whose `ap50` also counts proposals."""
    ap75: float | None = None
    ar: float | None = None
    ap_small: float | None = None
    ap_medium: float | None = None
    ap_large: float | None = None
    ar_small: float | None = None
    ar_medium: float | None = None
    ar_large: float | None = None
    excluded_images: int = 0
    """How many images were left out because the run was trained on them."""


class PredictedMasks(NamedTuple):
    """One image's masks, in the coordinates of the protocol's crop."""

    labels: Labels
    confidences: dict[int, float]
    """The confidence of each label that is an object."""
    encode_detections: Callable[[], list[Annotation]]
    """Returns the objects as RLEs, for the coco protocol. Unlike `labels`, they may overlap."""
    encode_proposals: Callable[[], list[Annotation]] = list

    @classmethod
    def from_labels(cls, labels: Labels, confidences: dict[int, float]) -> Self:
        """Returns masks whose detections are exactly the objects of `labels`."""
        return cls(labels, confidences, partial(encode_objects, labels, confidences))

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> Self:
        """Returns the masks of a model's prediction, with its proposals."""
        labels = prediction.slot_map
        masks = cls.from_labels(labels, get_object_confidences(prediction))
        encode = partial(encode_proposals, prediction.proposals, labels.shape)
        return masks._replace(encode_proposals=encode)


class PredictedFrame(NamedTuple):
    """Everything that is needed to score one sample."""

    ground_truth: Labels
    """The labels of the whole image."""
    masks_by_type: dict[str, PredictedMasks]
    track_labels: Labels | None = None
    """For a frame of a clip, a label map whose labels are track ids."""


ClipPredictor = Callable[[Iterable[Sample], bool], Iterator[PredictedFrame]]
"""Predicts the samples in order. If the second argument is true, they form a clip to track."""


class _FrameScores(NamedTuple):
    by_mask: dict[str, ImageScores | None]
    matches: ImageMatches
    coco_image: CocoImage | None


def score_predictor(predict: ClipPredictor, mask_type: str, dataset: Dataset) -> SlotScores:
    """Scores a predictor under `dataset.protocol`. Processes share the images and clips.

    Args:
        predict: The predictor.
        mask_type: The key of `PredictedFrame.masks_by_type` for the top-level scores.
        dataset: The samples to score.

    Raises:
        SlotsegError: If there are no ground-truth masks, or a file is corrupt: skipping it would
            change what the scores mean.
    """
    if dataset.no_masks_reason:
        raise SlotsegError(
            f"{dataset.no_masks_reason} Scoring needs masks or polygons; "
            f"{format_command('finetune')} also takes boxes."
        )
    protocol, samples = get_protocol(dataset.protocol), dataset.samples
    units = groupby(range(len(samples)), lambda index: samples[index].clip or index)
    indices_by_unit = [list(indices) for _, indices in units]
    shard = list(chain.from_iterable(indices_by_unit[processes.rank :: processes.world_size]))
    shard_results = processes.gather(partial(_score_shard, predict, mask_type, dataset, shard))
    frames_by_index = {
        index: frame for shard_frames, _ in shard_results for index, frame in shard_frames.items()
    }
    # Equal confidences rank by image id, as in pycocotools, whatever the process count.
    ranks = [sample.id if isinstance(sample.id, int) else 0 for sample in samples]
    order = sorted(frames_by_index, key=lambda index: (ranks[index], index))
    frames = [frames_by_index[index] for index in order]
    clips = [clip for _, shard_clips in shard_results for clip in shard_clips]
    by_mask = {
        name: average_scores((frame.by_mask[name] for frame in frames), protocol.name)
        for name in frames[0].by_mask
    }
    detection_scores = score_detections([frame.matches for frame in frames])._asdict()
    if coco_images := [frame.coco_image for frame in frames if frame.coco_image]:
        detection_scores |= score_coco(coco_images, dataset.max_detections)
    return SlotScores(
        *by_mask[mask_type],
        mask=mask_type,
        by_mask={name: scores._asdict() for name, scores in by_mask.items()},
        generation=None,
        whole_clip=average_scores(clips, protocol.name)._asdict() if clips else None,
        **detection_scores,
    )


def _score_shard(
    predict: ClipPredictor, mask_type: str, dataset: Dataset, indices: Sequence[int]
) -> tuple[dict[int, _FrameScores], list[ImageScores | None]]:
    protocol = get_protocol(dataset.protocol)
    samples = [dataset.samples[index] for index in indices]
    frames = chain.from_iterable(
        predict(clip_samples, clip is not None and dataset.has_track_ids)
        for clip, clip_samples in groupby(samples, lambda sample: sample.clip)
    )
    scores_by_index = {}
    clip_tables: dict[str | None, ContingencyTable] = defaultdict(ContingencyTable)
    progress = track_progress(frames, "Scoring masks", len(samples))
    for index, sample, frame in zip(indices, samples, progress, strict=True):
        scores_by_index[index] = _score_frame(sample, frame, mask_type, protocol)
        if frame.track_labels is not None:
            label_maps = protocol.align_label_maps(frame.ground_truth, frame.track_labels)
            clip_tables[sample.clip].add_frame(*label_maps)
    clips = [
        table.compute_scores(protocol.miou_includes_background) for table in clip_tables.values()
    ]
    return scores_by_index, clips


def _score_frame(
    sample: Sample, frame: PredictedFrame, mask_type: str, protocol: Protocol
) -> _FrameScores:
    tables = {
        name: ContingencyTable(protocol.align_label_maps(frame.ground_truth, masks.labels))
        for name, masks in frame.masks_by_type.items()
    }
    by_mask = {
        name: table.compute_scores(protocol.miou_includes_background)
        for name, table in tables.items()
    }
    masks = frame.masks_by_type[mask_type]
    if protocol.name == "coco":
        ground_truth = sample.read_annotations() if sample.read_annotations else frame.ground_truth
        image = CocoImage.from_masks(
            ground_truth, masks.encode_detections(), masks.encode_proposals()
        )
        return _FrameScores(by_mask, image.match_detections(), image)
    ignorable = _find_labels_in_boxes(sample, masks.labels, protocol)
    matches = match_segments(tables[mask_type], masks.confidences, ignorable)
    return _FrameScores(by_mask, matches, None)


def _find_labels_in_boxes(sample: Sample, labels: Labels, protocol: Protocol) -> set[int]:
    """Returns the labels that lie mostly inside box-only annotations."""
    if sample.read_box_mask is None:
        return set()
    box_mask, labels = protocol.align_label_maps(sample.read_box_mask(), labels)
    areas = np.bincount(labels.ravel())
    areas_in_boxes = np.bincount(labels[box_mask], minlength=len(areas))
    return set(np.flatnonzero(areas_in_boxes >= MATCH_IOU * areas).tolist())

"""Runs a segmenter over an annotated data set."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from slotseg.core.types import Labels, Pixels
from slotseg.datasets.base import Dataset, Sample
from slotseg.evaluation.masks import PredictedFrame, PredictedMasks, SlotScores, score_predictor
from slotseg.evaluation.protocols import Protocol, get_protocol
from slotseg.io.sources import Clip, SourceImage
from slotseg.methods.segmenter import Segmenter
from slotseg.tracking.tracker import Tracker


def score_masks(segmenter: Segmenter, dataset: Dataset) -> SlotScores:
    """Scores every mask type of `segmenter` under `dataset.protocol`.

    Raises:
        SlotsegError: If there are no ground-truth masks, or a file is corrupt.
    """
    predict = partial(_predict_frames, segmenter, get_protocol(dataset.protocol))
    return score_predictor(predict, segmenter.mask_type, dataset)


def _predict_frames(
    segmenter: Segmenter, protocol: Protocol, samples: Iterable[Sample], is_tracked: bool
) -> Iterator[PredictedFrame]:
    # The segmenter reads ahead, so each ground truth waits here for its prediction.
    pending = deque[tuple[Labels, Pixels]]()

    def read_crop(sample: Sample) -> SourceImage:
        pixels = sample.read_image()
        crop = protocol.crop_array(pixels)
        pending.append((sample.read_checked_ground_truth(pixels.shape), crop))
        clip = Clip(sample.clip, "", []) if sample.clip else None
        return SourceImage(sample.name, "", crop, clip=clip)

    tracker = Tracker()
    outputs = segmenter.predict_mask_types(map(read_crop, samples), {} if is_tracked else None)
    for tracked_prediction, predictions in outputs:
        ground_truth, crop = pending.popleft()
        masks = {
            name: PredictedMasks.from_prediction(prediction.resolve_background())
            for name, prediction in predictions.items()
        }
        track_labels = None
        if is_tracked:
            tracked_prediction = tracked_prediction.resolve_background()
            track_ids = tracker.update_tracks(tracked_prediction, crop)
            track_labels = tracked_prediction.to_segmentation("", track_ids).labels
        yield PredictedFrame(ground_truth, masks, track_labels)

"""Scores the predicted masks of moving objects at t+5, beside the last given masks.

python benchmarks/video_masks.py RUN CLIPS [--window-count 40]

CLIPS is a test split in the output of video_clips.py, or a directory of videos. Where it has no
ground truth, the reference is what the default model tracks in the true frames.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.ndimage import center_of_mass
from scipy.stats import sem
from video_clips import load_clips
from video_runs import list_scored_windows

import slotseg
from slotseg.api.prediction import PredictedFrames
from slotseg.datasets.clips import find_clips, raise_unless_too_short
from slotseg.io.sources import subsample_indices
from slotseg.methods.video_prediction.base import VideoModelConfig

HORIZON = 5
SAMPLE_COUNT = 3
MIN_DISPLACEMENT_PIXELS = 2.0


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the IoU over the last two axes of boolean masks that broadcast."""
    return (first & second).sum((-2, -1)) / (first | second).sum((-2, -1))


def score_moving_objects(
    result: PredictedFrames, last_reference: np.ndarray, future_reference: np.ndarray
) -> Iterator[tuple[float, float]]:
    """Yields the IoU of the last given mask, and the samples' mean, for each object that moves."""
    last_labels = result.context_labels[-1]
    track_ids = np.setdiff1d(last_labels, [0])
    for label in np.setdiff1d(np.intersect1d(last_reference, future_reference), [0]):
        before, after = last_reference == label, future_reference == label
        displacement = np.subtract(center_of_mass(before), center_of_mass(after))
        if np.linalg.norm(displacement) < MIN_DISPLACEMENT_PIXELS or not len(track_ids):
            continue
        track_id = track_ids[compute_iou(last_labels == track_ids[:, None, None], before).argmax()]
        yield (
            float(compute_iou(last_labels == track_id, after)),
            float(compute_iou(result.labels[:, -1] == track_id, after).mean()),
        )


def iterate_windows(
    directory: Path, model: VideoModelConfig, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yields the frames of `count` evenly spaced windows up to t+5, with any ground truth."""
    length, labels_path = model.context + HORIZON, directory / "labels.npy"
    if (directory / "frames.npy").is_file():
        packed = load_clips(directory).packed
        labels = np.load(labels_path) if labels_path.is_file() else None
        for rows in list_scored_windows(packed, model.window_length, count)[:, :length]:
            yield packed.frames[rows], None if labels is None else labels[rows]
        return
    clips = find_clips(directory, raise_unless_too_short)
    windows = [(clip, start) for clip in clips for start in range(0, clip.length - length, length)]
    for index in subsample_indices(len(windows), count):
        clip, start = windows[index]
        yield np.stack(list(clip.read(range(start, start + length)))), None


def main() -> None:
    """Prints the two mean IoUs as JSON, with the standard error of their difference."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("clips", type=Path)
    parser.add_argument("--window-count", type=int, default=40)
    options = parser.parse_args()
    predictor = slotseg.load(options.run)
    model, segmenter = predictor.config.model, slotseg.load(settings={"key_frame_interval": 1})
    context, scores = model.context, []
    for frames, reference in iterate_windows(options.clips, model, options.window_count):
        if reference is None:
            reference = np.stack([result.labels for result in segmenter(list(frames), track=True)])
        result = predictor.predict(frames[:context], HORIZON, SAMPLE_COUNT, with_masks=True)
        scores += score_moving_objects(result, reference[context - 1], reference[-1])
    last_ious, predicted_ious = np.reshape(scores, (-1, 2)).T
    summary = {
        "object_count": len(scores),
        "last_mask_iou": last_ious.mean(),
        "predicted_mask_iou": predicted_ious.mean(),
        "standard_error": sem(predicted_ious - last_ious),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()

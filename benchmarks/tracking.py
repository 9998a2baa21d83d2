"""Scores the tracks of a finished `segment` or `discover` on each half of a clip, beside ByteTrack.

python benchmarks/tracking.py RESULTS GT.TXT
python benchmarks/tracking.py RESULTS MASKS

ByteTrack, from `pip install trackers`, gets the same boxes. MASKS has a directory for each clip
with one object's mask in each frame, and gives the mean IoU of the best-matching track.
"""

import argparse
import csv
import importlib.util
from collections import defaultdict
from pathlib import Path

import numpy as np

from slotseg.core.palette import decode_labels
from slotseg.datasets.mot import TrackBoxes, TrackGroundTruth, read_mot_ground_truth
from slotseg.evaluation.tracks import score_tracks
from slotseg.io.images import read_label_map
from slotseg.reporting.tables import Table
from slotseg.tracking.amodal_boxes import interpolate_amodal_boxes

BOX_COLUMNS = ("frame", "id", "left", "top", "width", "height", "score")
BYTE_TRACK_THRESHOLDS = (0.35, 0.5, 0.7)


def read_visible_boxes(results_directory: Path) -> np.ndarray:
    """Returns the `BOX_COLUMNS` of `objects.csv`, with frames counted from 1."""
    with (results_directory / "objects.csv").open(encoding="utf-8") as file:
        rows = np.array([[float(row[key]) for key in BOX_COLUMNS] for row in csv.DictReader(file)])
    rows[:, 0] += 1
    return rows


def run_byte_track(rows: np.ndarray, threshold: float) -> np.ndarray:
    """Returns the boxes of `rows` with ByteTrack's ids, at this confidence `threshold`."""
    from supervision import Detections
    from trackers import ByteTrackTracker

    tracker = ByteTrackTracker(
        track_activation_threshold=threshold, high_conf_det_threshold=threshold
    )
    tracked_rows = []
    for frame in range(1, int(rows[:, 0].max()) + 1):
        frame_rows = rows[rows[:, 0] == frame]
        corners = frame_rows[:, 2:6].reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)
        tracked = tracker.update(Detections(corners, confidence=frame_rows[:, 6]))
        for box, track_id in zip(tracked.xyxy, tracked.tracker_id, strict=True):
            if track_id >= 0:
                tracked_rows.append((frame, track_id, *box[:2], *(box[2:] - box[:2]), 1))
    return np.array(tracked_rows)


def format_scores(ground_truth: TrackGroundTruth, rows: np.ndarray) -> list[str]:
    """Returns HOTA, MOTA and IDF1, each for the whole clip and then for its two halves."""
    frames = ground_truth.boxes.frames
    last_frame = frames.max()
    scores = []
    for start, end in (0, last_frame), (0, last_frame // 2), (last_frame // 2, last_frame):
        is_selected = (start < frames) & (frames <= end)
        selection = TrackGroundTruth(
            TrackBoxes(*(column[is_selected] for column in ground_truth.boxes)),
            ground_truth.is_scored[is_selected],
            ground_truth.is_distractor[is_selected],
        )
        predictions = TrackBoxes.from_rows(rows[(start < rows[:, 0]) & (rows[:, 0] <= end)])
        result = score_tracks([(selection, predictions, end - start)])
        scores.append((result.hota, result.mota, result.idf1))
    return ["{:.1f} ({:.1f}, {:.1f})".format(*values) for values in zip(*scores, strict=True)]


def compare_box_trackers(results_directory: Path, ground_truth: TrackGroundTruth) -> Table:
    """Returns the scores of slotseg's tracks, and of ByteTrack's if it is installed."""
    visible_boxes = read_visible_boxes(results_directory)
    boxes_by_tracker = {
        "slotseg": interpolate_amodal_boxes(visible_boxes),
        "slotseg, visible boxes": visible_boxes,
    }
    if importlib.util.find_spec("trackers"):
        for threshold in BYTE_TRACK_THRESHOLDS:
            boxes = interpolate_amodal_boxes(run_byte_track(visible_boxes, threshold))
            boxes_by_tracker[f"ByteTrack from {threshold}"] = boxes
    rows = [[name, *format_scores(ground_truth, boxes)] for name, boxes in boxes_by_tracker.items()]
    return Table("", ["Tracker", "HOTA", "MOTA", "IDF1"], rows)


def score_best_tracks(results_directory: Path, mask_directory: Path) -> Table:
    """Returns each clip's highest mean IoU of any one segment id with the labelled object."""
    scores = {}
    for clip_directory in sorted(mask_directory.glob("*/")):
        iou_sums = defaultdict(float)
        mask_paths = sorted(clip_directory.glob("*.png"))
        for index, mask_path in enumerate(mask_paths):
            mask = read_label_map(mask_path) > 0
            label_path = results_directory / f"masks/{clip_directory.name}/{index:06}.png"
            labels = decode_labels(label_path.read_bytes())
            areas = np.bincount(labels.ravel())
            intersections = np.bincount(labels[mask])
            for label in np.flatnonzero(intersections):
                union = areas[label] + mask.sum() - intersections[label]
                iou_sums[label] += intersections[label] / union
        scores[clip_directory.name] = 100 * max(iou_sums.values()) / len(mask_paths)
    scores["Mean"] = np.mean(list(scores.values()))
    return Table("", ["Clip", "IoU"], [[name, f"{score:.1f}"] for name, score in scores.items()])


def main() -> None:
    """Prints the scores as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("ground_truth", type=Path)
    arguments = parser.parse_args()
    if arguments.ground_truth.is_dir():
        table = score_best_tracks(arguments.results, arguments.ground_truth)
    else:
        table = compare_box_trackers(
            arguments.results, read_mot_ground_truth(arguments.ground_truth)
        )
    print(table.to_markdown())


if __name__ == "__main__":
    main()

"""Track scores against MOTChallenge ground truth."""

import json

import numpy as np
import pytest
from trackeval.datasets import MotChallenge2DBox
from trackeval.metrics import CLEAR, HOTA, Identity

import slotseg
from slotseg import SlotsegError
from slotseg.datasets.mot import TrackBoxes, read_mot_ground_truth
from slotseg.evaluation.tracks import score_tracks
from tests.helpers.annotations import draw_image, save_image, save_text


def generate_tracks(rng):
    """Returns crowded ground truth with distractors, and predictions with every kind of error."""
    starts, velocities = rng.uniform(0, 60, (8, 2)), rng.normal(0, 1.5, (8, 2))
    true_rows, predicted_rows = [], []
    for frame in range(1, 31):
        for track, class_id in enumerate([7, 3, 6, 1, 1, 1, 1, 1]):
            box = [*(starts[track] + frame * velocities[track]), 20, 30]
            if frame != 9:
                true_rows.append((frame, track + 1, *box, class_id == 1, class_id, 1))
            if rng.random() < 0.8 and frame != 20:
                predicted_id, noisy_box = (track + frame // 12) % 8 + 5, box + rng.normal(0, 2, 4)
                predicted_rows.append((frame, predicted_id, *noisy_box, 1, -1, -1, -1))
    return np.array(true_rows), np.array(predicted_rows)


def compute_trackeval_scores(directory, benchmark, names):
    dataset = MotChallenge2DBox(
        {
            "GT_FOLDER": str(directory),
            "TRACKERS_FOLDER": str(directory),
            "BENCHMARK": benchmark,
            "SEQ_INFO": dict.fromkeys(names, 30),
            "TRACKERS_TO_EVAL": ["slotseg"],
            "SKIP_SPLIT_FOL": True,
        }
    )
    sequences = {
        name: dataset.get_preprocessed_seq_data(
            dataset.get_raw_seq_data("slotseg", name), "pedestrian"
        )
        for name in names
    }
    scores = {}
    for metric in HOTA(), CLEAR(), Identity():
        results = {name: metric.eval_sequence(sequence) for name, sequence in sequences.items()}
        scores |= metric.combine_sequences(results)
    percentages = [100 * np.mean(scores[key]) for key in ("HOTA", "MOTA", "IDF1", "DetA", "AssA")]
    return [*percentages, scores["IDSW"], scores["CLR_FP"], scores["CLR_FN"]]


def write_sequence(directory, frame_numbers, file_offset=0):
    """Writes a square that moves right, and a static one that the ground truth omits."""
    rows = []
    for number in frame_numbers:
        pixels = draw_image(boxes=[(2 + 2 * number, 4, 8, 8), (30, 22, 6, 6)])
        save_image(directory / f"img1/{number + file_offset:06}.png", pixels)
        rows.append(f"{number}, 7,{3 + 2 * number},5,8,8,1,-1,-1,-1")
    save_text(directory / "gt/gt.txt", "\r\n".join([*rows, "", " "]), "utf-8-sig")
    return directory


@pytest.mark.parametrize("benchmark", ["MOT17", "MOT20"])
@pytest.mark.parametrize("seed", range(2))
def test_scores_equal_trackeval(tmp_path, benchmark, seed):
    rng, sequences = np.random.default_rng(seed), []
    names = [f"{benchmark}-01", f"{benchmark}-02"]
    for name in names:
        true_rows, predicted_rows = generate_tracks(rng)
        files = {f"{name}/gt/gt.txt": true_rows, f"slotseg/data/{name}.txt": predicted_rows}
        for path, rows in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(tmp_path / path, rows, delimiter=",", fmt="%.17g")
        predicted_rows[:, 2:4] -= 1
        ground_truth = read_mot_ground_truth(tmp_path / name / "gt/gt.txt")
        sequences.append((ground_truth, TrackBoxes.from_rows(predicted_rows), 30))
    expected = compute_trackeval_scores(tmp_path, benchmark, names)
    assert score_tracks(sequences)[:8] == pytest.approx(expected)


@pytest.mark.parametrize("path", ["train/first", "train", ""])
def test_eval_finds_sequences_at_each_depth(run_command, blob_run, tmp_path, path):
    write_sequence(tmp_path / "train/first", range(1, 13))
    scores = json.loads(run_command("eval", blob_run, tmp_path / path, "--moving", "--json")[1])
    assert (scores["hota"], scores["mota"], scores["idf1"]) == (100, 100, 100)
    assert "MOTA 0.0" in run_command("eval", blob_run, tmp_path / path)[1]


@pytest.mark.parametrize(
    ("frame_numbers", "file_offset"),
    [([1, 2, 3, 4, 6, 7, 8, 9], 0), (range(3, 11), 0), (range(1, 9), -1)],
    ids=["gap", "late-start", "files-from-zero"],
)
def test_frames_are_matched_by_file_number(blob_run, tmp_path, frame_numbers, file_offset):
    write_sequence(tmp_path, frame_numbers, file_offset)
    scores = slotseg.eval(blob_run, tmp_path, moving=True)
    assert (scores.hota, scores.mota, scores.frames) == (100, 100, 8)


def test_missing_labelled_frame_is_named(blob_run, tmp_path):
    write_sequence(tmp_path, range(1, 9))
    (tmp_path / "img1/000005.png").unlink()
    with pytest.raises(SlotsegError, match=r"frame 5, and .*000005\.png is missing"):
        slotseg.eval(blob_run, tmp_path)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_coordinates_count_from_one(tmp_path, delimiter):
    row = delimiter.join(['"1"', "7", "2.5", "4", "8", "8", ""])
    save_text(tmp_path / "gt.txt", f"{row}\n{delimiter * 5}")
    assert read_mot_ground_truth(tmp_path / "gt.txt").boxes.boxes.tolist() == [[1.5, 3, 8, 8]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frame,id,left,top,width,height", "'frame'"),
        ("", "under six columns"),
        ("0,1,2,2,8,8", "frames count from 1"),
        ("1,1,2,2,8,8\n1,1,3,3,8,8", "id 1 occurs more than once in frame 1"),
        ("1,1,2,2,8,8\n1e300,1,2,2,8,8", "row 2 has a value that is out of range"),
    ],
)
def test_invalid_ground_truth_is_explained(tmp_path, text, message):
    save_text(tmp_path / "gt.txt", text)
    with pytest.raises(SlotsegError, match=rf"gt\.txt is not MOTChallenge.*{message}"):
        read_mot_ground_truth(tmp_path / "gt.txt")


def test_sequence_that_was_trained_on_is_left_out(blob_run, tmp_path):
    write_sequence(tmp_path / "data/first", range(1, 6))
    write_sequence(tmp_path / "data/second", range(6, 12))
    slotseg.train("blobs", tmp_path / "data/first/img1/000002.png", tmp_path / "run")
    scores = slotseg.eval(tmp_path / "run", tmp_path / "data")
    assert (scores.frames, scores.excluded_clips) == (6, 1)
    assert slotseg.eval(tmp_path / "run", tmp_path / "data", include_training=True).frames == 11

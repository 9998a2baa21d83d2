"""The track table, MOTChallenge rows, overlay videos and the `moving` option."""

import csv

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

import slotseg
from tests.helpers.blobs import read_directory
from tests.helpers.squares import FRAMES
from tests.helpers.video import write_video


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_track_table_uses_the_timestamps(segment, tmp_path):
    write_video(tmp_path / "=clip.mp4", FRAMES, times=[*range(11), 20])
    segment(tmp_path / "=clip.mp4", tmp_path / "out")
    red, green = read_table(tmp_path / "out/tracks.csv")
    assert (red["file"], red["frames"]) == ("'=clip.mp4", "12")
    assert (red["moved"], green["moved"]) == ("1", "0")
    values = [float(red[key]) for key in ("end_time", "start_x", "end_x", "distance", "speed")]
    assert values == [2, 6, 30, 24, 12]
    assert (tmp_path / "out/report.html").read_text("utf-8").count("frames</title><polyline") == 2


def test_mot_rows_count_frames_and_pixels_from_one(segment, tmp_path):
    write_video(tmp_path / "clip.mp4", FRAMES)
    results = segment(tmp_path / "clip.mp4", tmp_path / "out")
    assert results[0].objects[0].box == (2, 4, 8, 8)
    rows = np.loadtxt(tmp_path / "out/tracks/clip.txt", delimiter=",")
    assert rows[[0, -2], :6].tolist() == [[1, 1, 3, 5, 8, 8], [12, 1, 27, 5, 8, 8]]


def test_tracks_end_at_a_scene_cut_and_at_a_timestamp_gap(segment, tmp_path):
    frames = [FRAMES[0]] * 3 + [np.maximum(FRAMES[0], np.uint8([0, 0, 90]))] * 6
    write_video(tmp_path / "clip.mp4", frames, times=[*range(6), *range(6000, 6003)])
    segment(tmp_path / "clip.mp4", tmp_path / "out")
    rows = read_table(tmp_path / "out/tracks.csv")
    assert [(row["first_frame"], row["last_frame"]) for row in rows[::2]] == [
        ("0", "2"),
        ("3", "5"),
        ("6", "8"),
    ]


def test_hyperstack_is_tracked_along_time_at_each_depth(segment, tmp_path):
    stack = np.stack([np.stack(FRAMES).max(3), np.stack(FRAMES[:1] * 12).max(3)], 1)
    metadata = {"axes": "TZYX", "finterval": 12, "tunit": "h"}
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata=metadata)
    assert segment(tmp_path / "a.tif", tmp_path / "out").clips == 2
    rows = read_table(tmp_path / "out/tracks.csv")
    assert [(row["file"], row["frames"], float(row["distance"])) for row in rows] == [
        ("a.tif/z0", "12", 24),
        ("a.tif/z0", "12", 0),
        ("a.tif/z1", "12", 0),
        ("a.tif/z1", "12", 0),
    ]
    assert float(rows[0]["speed"]) == pytest.approx(24 / (11 * 12 * 3600))
    with av.open(tmp_path / "out/overlays/a/z1.mp4") as overlay:
        assert overlay.duration / av.time_base == pytest.approx(1.2)


def test_depth_stack_has_no_tracks(segment, tmp_path):
    stack = np.stack(FRAMES).max(3)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    results = segment(tmp_path / "a.tif", tmp_path / "out")
    assert [(result.frame, result.tracked) for result in results] == [(i, False) for i in range(12)]
    assert not (tmp_path / "out/tracks.csv").exists()


def test_interleaved_sequences_are_tracked_separately(segment, tmp_path):
    for index in range(2):
        for camera in "left", "right":
            Image.fromarray(FRAMES[index]).save(tmp_path / f"{index}_{camera}.png")
    assert segment(tmp_path, tmp_path / "out", track=True).clips == 2
    overlay_names = sorted(path.name for path in tmp_path.glob("out/overlays/*"))
    assert overlay_names == ["left.mp4", "right.mp4"]


def test_moving_keeps_earlier_frames_of_an_object_as_a_directory_grows(segment, tmp_path):
    directory = tmp_path / "frames"
    directory.mkdir()
    for frame_count, expected_count in (4, 0), (12, 1), (12, 1):
        for index, pixels in enumerate(FRAMES[:frame_count]):
            Image.fromarray(pixels).save(directory / f"{index}.png")
        results = segment(directory, tmp_path / "out", track=True, moving=True)
        assert [len(result.objects) for result in results] == [expected_count] * frame_count
    first = results[0]
    assert np.array_equal(first.labels > 0, FRAMES[0][..., 0] > 0)
    assert [part.area for part in first.segments] == first.masks.sum((1, 2)).tolist()
    assert len(read_table(tmp_path / "out/objects.csv")) == 12
    with pytest.raises(slotseg.SlotsegError, match="add track=True"):
        segment(directory, moving=True)
    with pytest.raises(slotseg.SlotsegError, match="moving=True"):
        segment(directory, tmp_path / "out", track=True)


def test_rerun_with_moving_changes_nothing(segment, tmp_path):
    write_video(tmp_path / "clip.mp4", FRAMES)
    segment(tmp_path / "clip.mp4", tmp_path / "out", moving=True)
    expected = read_directory(tmp_path / "out")
    assert len(segment(tmp_path / "clip.mp4", tmp_path / "out", moving=True)) == 12
    assert read_directory(tmp_path / "out") == expected

"""Finding and splitting unlabelled clips."""

import numpy as np
import pytest
from tfrecord.writer import TFRecordWriter

from slotseg import SlotsegError
from slotseg.datasets.clips import find_clips, raise_unless_too_short, select_clips, split_clips
from tests.helpers.annotations import save_image
from tests.helpers.video import write_video


def fill_frame(level, size=16):
    return np.full((size, size, 3), level, np.uint8)


def read_levels(clip):
    return [int(frame[0, 0, 0]) for frame in clip.read(range(clip.length))]


def write_frames(directory, pattern, levels):
    for level in levels:
        save_image(directory / pattern.format(level), fill_frame(level))


def list_clips(path):
    return find_clips(path, raise_unless_too_short)


def test_videos_and_numbered_frames_are_in_natural_order(tmp_path):
    write_frames(tmp_path / "day", "cam1_f{}.png", [2, 10, 1])
    write_frames(tmp_path / "day", "cam2_f{}.PNG", [7, 8])
    write_frames(tmp_path / "day", "poster.png", [0])
    write_video(tmp_path / "film.mp4", [fill_frame(30), fill_frame(40)])
    assert {clip.name: read_levels(clip) for clip in list_clips(tmp_path)} == {
        "day/cam1_f": [1, 2, 10],
        "day/cam2_f": [7, 8],
        "film.mp4": [30, 40],
    }


def test_frames_in_two_formats_are_rejected(tmp_path):
    for pattern in "{}.png", "{}.jpg":
        write_frames(tmp_path, pattern, range(3))
    with pytest.raises(SlotsegError, match="two formats"):
        list_clips(tmp_path)


def test_bair_records_give_the_oblique_camera_in_order(tmp_path):
    path = tmp_path / "traj_0_to_1.tfrecords"
    writer = TFRecordWriter(str(path))
    for first_level in 0, 100:
        features = {}
        for index in range(12):
            for camera, level in ("aux1", first_level + index), ("main", 255):
                content = fill_frame(level, 64).tobytes()
                features[f"{index}/image_{camera}/encoded"] = content, "byte"
        writer.write(features)
    writer.close()
    assert list(map(read_levels, list_clips(tmp_path))) == [[*range(12)], [*range(100, 112)]]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SlotsegError, match=r"traj_0_to_1\.tfrecords is truncated"):
        list_clips(tmp_path)


def test_real_bair_samples(shared_data):
    for clip in list_clips(shared_data / "formats/bair-tfrecords"):
        assert clip.length == 30
        assert next(clip.read(range(1))).mean((0, 1)).argmax() == 1
    assert len(list_clips(shared_data / "formats/bair-png")) == 9


@pytest.mark.parametrize("training_name", ["data/Train", "train2017", "other"])
@pytest.mark.parametrize("validation_name", ["data/test", "val2017", "test_set", "Validation"])
def test_split_directories_hold(tmp_path, training_name, validation_name):
    write_frames(tmp_path / training_name / "a", "{}.png", [0, 1])
    write_frames(tmp_path / validation_name, "{}.png", [60, 61])
    clips = list_clips(tmp_path)
    training, validation = split_clips(clips, tmp_path)
    assert list(map(read_levels, training)) == [[0, 1]]
    assert list(map(read_levels, validation)) == [[60, 61]]
    assert select_clips(clips, None, tmp_path) == validation
    assert select_clips(clips, "train", tmp_path) == training


@pytest.mark.parametrize("prefix", ["clip", "Train00", "Test00"])
def test_single_split_holds_out_its_last_tenth(tmp_path, prefix):
    for index in range(10):
        write_frames(tmp_path / f"{prefix}{index}", "{}.png", [index, 50])
    clips = list_clips(tmp_path)
    assert split_clips(clips, tmp_path) == (clips[:9], clips[9:])
    assert select_clips(clips, None, tmp_path) == clips
    assert select_clips(clips, "val", tmp_path) == clips[9:]


def test_video_named_like_a_split_is_no_split(tmp_path):
    for name in "a", "test_drive":
        write_video(tmp_path / f"{name}.mp4", [fill_frame(30), fill_frame(40)])
    clips = list_clips(tmp_path)
    assert split_clips(clips, tmp_path) == (clips, [])

"""MOVi, Super-CLEVR, PTR and CLEVRTex, on real samples and on files in the published formats."""

import json

import numpy as np
import pytest
from tfrecord.writer import TFRecordWriter

from slotseg import SlotsegError
from slotseg.core.files import write_json
from slotseg.core.palette import build_label_image
from slotseg.datasets import open_dataset
from slotseg.datasets.questions import read_questions
from slotseg.evaluation.protocols import get_protocol
from slotseg.methods.training_data import TrainingData
from tests.helpers.annotations import encode_mask, list_image_indices, save_image
from tests.helpers.layouts import encode_png


@pytest.fixture
def movi_directory(tmp_path):
    directory = tmp_path / "movi_c/128x128/1.0.0"
    directory.mkdir(parents=True)
    shards = ("train", 0, 2), ("train", 1, 2), ("validation", 0, 1), ("test", 0, 1)
    for split, shard, shard_count in shards:
        path = directory / f"movi_c-{split}.tfrecord-{shard:05}-of-{shard_count:05}"
        writer = TFRecordWriter(str(path))
        for video in range(2):
            levels = [10 * len(split) + 6 * shard + 3 * video + frame for frame in range(3)]
            frames = [encode_png(np.full((8, 8, 3), level, np.uint8)) for level in levels]
            masks = [encode_png(np.eye(8, dtype=np.uint8) * (frame + 1)) for frame in range(3)]
            writer.write({"video": (frames, "byte"), "segmentations": (masks, "byte")})
        writer.close()
    return directory


def test_movi_frames_are_in_shard_order(movi_directory, tmp_path):
    training, validation = open_dataset(tmp_path, "train"), open_dataset(tmp_path)
    assert list_image_indices(training) == [*range(50, 62)]
    assert list_image_indices(validation) == [*range(100, 106)]
    assert np.array_equal(validation.samples[5].read_ground_truth(), 3 * np.eye(8))
    packed = TrainingData.from_dataset(training).pack_images(16, None)
    assert packed[:, 0, 0, 0].tolist() == [*range(50, 62)]


def test_movi_names_a_truncated_or_missing_shard(movi_directory):
    shard = movi_directory / "movi_c-train.tfrecord-00001-of-00002"
    info_path = movi_directory / "dataset_info.json"
    write_json(info_path, {"splits": [{"name": "train", "shardLengths": ["2", "3"]}]})
    with pytest.raises(SlotsegError, match="00001-of-00002 is truncated"):
        open_dataset(movi_directory, "train")
    info_path.unlink()
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(SlotsegError, match="00001-of-00002 is truncated"):
        open_dataset(movi_directory, "train")
    shard.unlink()
    with pytest.raises(SlotsegError, match="00001-of-00002 is missing"):
        open_dataset(movi_directory, "train")


def test_super_clevr_has_splits_by_index_and_row_major_runs(tmp_path):
    for index in 19_999, 20_000, 25_000:
        path = tmp_path / f"images/superCLEVR_new_{index:06}.png"
        save_image(path, np.zeros((480, 640, 4), np.uint8))
    masks = {
        "0": {"info": "car", "obj": [[0, 0, 0, 0], "307200"]},
        "1": {
            "info": "bus",
            "obj": [[2, 1, 3, 1], "642,3,306555"],
            "door": [[2, 1, 1, 1], "642,1,306557"],
        },
    }
    scene = {"image_filename": "superCLEVR_new_020000.png", "obj_mask_box": masks}
    write_json(tmp_path / "superCLEVR_scenes.json", {"scenes": [scene]})
    samples = [open_dataset(tmp_path, split).samples[0] for split in ("train", None, "test")]
    assert [sample.path.stem[-5:] for sample in samples] == ["19999", "20000", "25000"]
    labels = samples[1].read_ground_truth()
    assert np.argwhere(labels).tolist() == np.argwhere(labels == 2).tolist()
    assert np.argwhere(labels).tolist() == [[1, 2], [1, 3], [1, 4]]
    with pytest.raises(SlotsegError, match="no valid masks"):
        samples[2].read_ground_truth()


def test_real_super_clevr_question_types(shared_data):
    dataset = open_dataset(shared_data / "formats/super-clevr", "train")
    assert len(dataset.samples) == 10
    assert dataset.samples[0].read_image().shape == (480, 640, 3)
    types = {bool: "judge", int: "count", str: "attr"}
    entries = json.loads(dataset.questions.read_text())["questions"]
    expected = [types[type(entry["answer"])] for entry in entries]
    assert [question.question_type for question in read_questions(dataset.questions)] == expected


def test_real_ptr_masks_contain_their_objects(shared_data):
    (sample,) = open_dataset(shared_data / "formats/ptr").samples
    labels = sample.read_checked_ground_truth(sample.read_image().shape)
    scene = json.loads((shared_data / "formats/ptr/scenes/PTR_new_000000.json").read_text())
    for label, entry in enumerate(scene["objects"], start=1):
        x, y, *_ = np.hstack(entry["pixel_coords"])
        rows, columns = np.nonzero(labels == label)
        assert columns.min() <= x <= columns.max()
        assert rows.min() <= y <= rows.max()


def test_ptr_reads_compressed_masks_and_names_invalid_scenes(tmp_path):
    mask = np.tri(4, 6, dtype=np.uint8)
    for split in "train", "val", "test":
        save_image(tmp_path / f"{split}_images/PTR_{split}_7.png", np.zeros((4, 6, 4), np.uint8))
    for split, rle in ("val", encode_mask(mask)), ("test", {"size": [None, 6], "counts": [24]}):
        scene = {"objects": [{"obj_mask": rle}]}
        write_json(tmp_path / f"{split}_scenes/PTR_{split}_7.json", scene)
    assert np.array_equal(open_dataset(tmp_path).samples[0].read_ground_truth(), mask)
    for split in "train", "test":
        with pytest.raises(SlotsegError, match=rf"PTR_{split}_7\.json is missing or has no valid"):
            open_dataset(tmp_path, split).samples[0].read_ground_truth()


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("full", {"test": range(2), "val": range(2, 4), "train": range(4, 20)}),
        ("outd", {"test": range(20)}),
    ],
)
def test_clevrtex_splits_and_crop(tmp_path, variant, expected):
    for index in range(20):
        path = tmp_path / f"clevrtex_{variant}/0/CLEVRTEX_{variant}_{index:06}.png"
        save_image(path, np.zeros((240, 320, 4), np.uint8))
        build_label_image(np.full((240, 320), index)).save(path.with_stem(f"{path.stem}_flat"))
    for split, indices in expected.items():
        dataset = open_dataset(tmp_path, split)
        assert [sample.read_ground_truth()[0, 0] for sample in dataset.samples] == list(indices)
    crop = get_protocol(dataset.protocol).crop_array(dataset.samples[0].read_image())
    assert crop.shape == (192, 192, 3)


def test_packed_images_follow_a_changed_file(tmp_path):
    save_image(tmp_path / "masks/a.png", np.zeros((8, 8), np.uint8))
    for level in 10, 20:
        save_image(tmp_path / "images/a.bmp", np.full((8, 8), level, np.uint8))
        packed = TrainingData.from_dataset(open_dataset(tmp_path)).pack_images(16, None)
        assert (packed == level).all()

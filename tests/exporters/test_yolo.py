"""The YOLO data set: polygons, file names and splits."""

import numpy as np
import pytest
import yaml
from PIL import Image
from skimage.measure import points_in_poly

from slotseg.core.segmentation import Segment, Segmentation
from slotseg.exporters import yolo
from slotseg.exporters.yolo_splits import encode_thumbnail, find_sequence_starts
from slotseg.io.frames import read_frames
from slotseg.io.images import read_image
from slotseg.postprocess import polygons
from tests.helpers.blobs import generate_blobs, write_blobs
from tests.helpers.video import write_video


def rasterize_polygon(coordinates, shape):
    polygon = np.array(coordinates, float).reshape(-1, 2) * shape[::-1]
    centers = np.indices(shape)[::-1].reshape(2, -1).T + np.array([0.5013, 0.5007])
    return points_in_poly(centers, polygon).reshape(shape)


def trace_polygon(labels):
    segment = Segment(1, 0, (0, 0, *labels.shape[::-1]), 1, False, None)
    return yolo.format_polygon(Segmentation("", labels, [segment]), segment).split()


def list_split_files(directory):
    """Returns the split of each file below `directory`, by its stem within the split."""
    paths = [path.relative_to(directory).with_suffix("") for path in directory.rglob("*.*")]
    splits = {"/".join(path.parts[1:]): path.parts[0] for path in paths}
    assert len(splits) == len(paths)
    return splits


def read_splits(output_directory):
    splits = list_split_files(output_directory / "yolo/images")
    assert splits == list_split_files(output_directory / "yolo/labels")
    return splits


def test_data_set_has_an_image_copy_and_a_polygon_for_each_object(segment, tmp_path):
    out = tmp_path / "out"
    results = segment(write_blobs(tmp_path / "in", range(10)), out, yolo=True, kinds=4)
    assert yaml.safe_load((out / "yolo/data.yaml").read_text()) == {
        "train": "images/train",
        "val": "images/val",
        "names": ["kind-1", "kind-2", "kind-3", "kind-4"],
    }
    splits = read_splits(out)
    assert list(splits.values()).count("val") == 2
    for index, result in enumerate(results):
        name = f"{splits[str(index)]}/{index}"
        assert Image.open(out / f"yolo/images/{name}.jpg").size == (48, 36)
        rows = map(str.split, (out / f"yolo/labels/{name}.txt").read_text().splitlines())
        for (class_id, *coordinates), expected in zip(rows, result.objects, strict=True):
            assert int(class_id) == expected.kind - 1
            mask = rasterize_polygon(coordinates, (36, 48))
            assert np.array_equal(mask, result.labels == expected.id)


@pytest.mark.parametrize("seed", range(5))
def test_polygon_preserves_holes_islands_and_borders(seed):
    labels = (np.random.default_rng(seed).random((9, 14)) < 0.6).astype(np.uint8)
    coordinates = trace_polygon(labels)
    assert all(0 <= float(coordinate) <= 1 for coordinate in coordinates)
    assert np.array_equal(rasterize_polygon(coordinates, labels.shape), labels)


@pytest.mark.parametrize(("max_pixels", "min_accuracy"), [(120 * 80, 1), (60 * 40, 0.98)])
def test_polygon_of_a_large_mask_with_many_holes(monkeypatch, max_pixels, min_accuracy):
    labels = np.ones((40, 60), np.uint8)
    labels[2::6, 2::6] = 0
    labels = labels.repeat(2, 0).repeat(2, 1)
    monkeypatch.setattr(polygons, "_MAX_TRACED_PIXELS", max_pixels)
    mask = rasterize_polygon(trace_polygon(labels), labels.shape)
    assert np.mean(mask == labels) >= min_accuracy


def test_label_path_follows_from_the_image_path_for_any_directory_name():
    image_name, label_name = yolo.get_file_names("images/a", "val")
    assert "/labels/".join(image_name.rsplit("/images/", 1)).replace(".jpg", ".txt") == label_name
    assert yolo.get_file_names("images_/a", "val")[0] != image_name


@pytest.mark.slow
def test_splits_survive_growth_and_follow_moved_images(segment, tmp_path):
    photos, out = write_blobs(tmp_path / "in", range(9)), tmp_path / "out"
    write_video(photos / "clip.mp4", [generate_blobs(0, shift) for shift in range(3)])
    segment(photos, out, yolo=True, track=False)
    splits = read_splits(out)
    frames = [f"clip/00000{index}" for index in range(3)]
    assert len({splits[frame] for frame in frames}) == 1
    assert [splits[name] for name in [*"012345678", frames[0]]].count("val") == 2

    opposite = {"train": "val", "val": "train"}
    for name in "0", frames[1]:
        destination = out / f"yolo/images/{opposite[splits[name]]}/{name}.jpg"
        destination.parent.mkdir(exist_ok=True)
        (out / f"yolo/images/{splits[name]}/{name}.jpg").rename(destination)
    expected = splits | {name: opposite[splits[name]] for name in ["0", *frames]}
    for _ in range(2):
        segment(write_blobs(photos, range(9, 20)), out, track=False)
        assert read_splits(out).items() > expected.items()


def test_image_copy_follows_the_selected_channel(segment, tmp_path):
    photos = write_blobs(tmp_path / "in", [0])
    segment(photos, tmp_path / "reused", yolo=True, channels=1)
    copies = []
    for name in "reused", "expected":
        segment(photos, tmp_path / name, yolo=True, channels=3, overwrite=True)
        copies.append((tmp_path / name / "yolo/images/train/0.jpg").read_bytes())
    assert copies[0] == copies[1]


def test_untracked_numbered_frames_stay_in_one_split(segment, tmp_path):
    cameras = ["north", "south", "west"]
    (tmp_path / "in").mkdir()
    for seed, camera in enumerate(cameras):
        for index in range(8):
            frame = Image.fromarray(generate_blobs(seed, shift=index))
            frame.save(tmp_path / f"in/{camera}_{index:03}.png")
    segment(tmp_path / "in", tmp_path / "out", yolo=True)
    splits = read_splits(tmp_path / "out")
    camera_splits = {(name.split("_")[0], split) for name, split in splits.items()}
    assert len(splits) == 24
    assert sorted(split for _, split in camera_splits) == ["train", "train", "val"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("IMG_{}.jpg", [0, 1, 1, 3, 4, 5]), ("frame_{}.jpg", [0] * 6), ("{}/a.jpg", [*range(6)])],
)
def test_numbered_photos_are_joined_only_if_alike_or_named_as_frames(pattern, expected):
    images = [generate_blobs(seed) for seed in (0, 1, 1, 2, 3, 4)]
    names = [pattern.format(index) for index in range(6)]
    assert find_sequence_starts(names, list(map(encode_thumbnail, images))) == expected


@pytest.mark.slow
def test_real_frames_form_one_sequence_and_real_photos_do_not(shared_data):
    def count_sequences(images):
        thumbnails = list(map(encode_thumbnail, images))
        names = [f"{index}.png" for index in range(len(thumbnails))]
        return len(set(find_sequence_starts(names, thumbnails)))

    frames = read_frames(shared_data / "davis/clips/scooter-black.mp4", range(0, 40, 2), None)
    assert count_sequences(frame.pixels for frame in frames) == 1
    assert count_sequences(map(read_image, sorted(shared_data.glob("centred/*"))[:20])) == 20

"""Split names, and the partition into training and validation images."""

import random

import pytest

from slotseg.datasets import (
    find_labelled_splits,
    find_training_split,
    open_dataset,
    open_validation_split,
)
from slotseg.datasets.splits import parse_split_roles
from tests.helpers.annotations import build_coco, list_image_indices, save_coco, write_split

LAYOUTS = ["coco", "yolo", "masks"]


@pytest.mark.parametrize(
    ("roles", "names"),
    [
        ("train", "Train TRAINING instances_train2017.json train/_annotations.coco.json TrainSet"),
        ("val", "Validation valid val2017 minival dev-VAL"),
        ("test", "Test testing my_test.json"),
        ("train val", "trainval TrainVal train_val"),
        ("", "festival interval latest contest constraint default"),
    ],
)
def test_split_names_are_parsed_as_words(roles, names):
    for name in names.split():
        assert parse_split_roles(name) == set(roles.split()), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_declared_splits_hold_in_any_case(tmp_path, layout):
    for split, indices in {"Train": range(4), "Validation": range(4, 7), "Test": [7, 8]}.items():
        write_split(tmp_path, layout, split, indices)
    assert list_image_indices(find_training_split(tmp_path)) == [0, 1, 2, 3]
    assert list_image_indices(open_validation_split(tmp_path)) == [4, 5, 6]
    assert list_image_indices(open_dataset(tmp_path)) == [4, 5, 6]
    assert list_image_indices(open_dataset(tmp_path, "test")) == [7, 8]


@pytest.mark.parametrize("name", ["trainval", "", "train", "val"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_single_split_holds_out_its_last_tenth(tmp_path, layout, name):
    write_split(tmp_path, layout, name, range(10))
    assert list_image_indices(find_training_split(tmp_path)) == [*range(9)]
    assert list_image_indices(open_validation_split(tmp_path)) == [9]
    assert list_image_indices(open_dataset(tmp_path)) == [*range(10)]


@pytest.mark.parametrize("seed", range(8))
def test_overlapping_splits_are_made_disjoint(tmp_path, seed):
    rng = random.Random(seed)
    write_split(tmp_path, "none", "", range(20))
    for name in rng.choice([["train", "val"], ["trainval", "Val"], ["trainval", "test"]]):
        indices = rng.sample(range(20), rng.choice([10, 15, 20]))
        save_coco(tmp_path, build_coco([f"{index:02}.png" for index in indices]), name)
    splits = find_training_split(tmp_path), open_validation_split(tmp_path)
    training, validation = map(list_image_indices, splits)
    assert training
    assert validation
    assert set(training).isdisjoint(validation)
    assert list(map(list_image_indices, find_labelled_splits(tmp_path))) == [training, validation]

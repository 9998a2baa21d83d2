"""`eval` of stored predictions, loaded models and callables."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import torch

import slotseg
from slotseg import SlotsegError
from slotseg.core.files import write_json
from slotseg.evaluation.protocols import PROTOCOLS
from tests.helpers.annotations import (
    build_coco,
    draw_image,
    draw_labels,
    encode_mask,
    label_bright_regions,
    save_image,
    write_split,
)
from tests.helpers.video import write_video


def get_metrics(scores):
    """Returns the fields that do not name the mask type."""
    return scores._replace(mask=None, by_mask=None)


def write_label_maps(directory, indices, labels=None):
    for index in indices:
        save_image(directory / f"{index:02}.png", draw_labels() if labels is None else labels)
    return directory


@pytest.fixture
def data(tmp_path):
    return write_split(tmp_path / "data", "coco", "val", range(3))


@pytest.mark.slow
@pytest.mark.parametrize("conf", [None, 0.02])
def test_written_masks_score_as_the_shipped_model(three_scenes, tmp_path, conf):
    slotseg.segment(three_scenes / "images", tmp_path, conf=conf)
    model = slotseg.load(conf=conf)
    for protocol in "coco", "dinosaur":
        expected = get_metrics(slotseg.eval("shipped", three_scenes, protocol=protocol, conf=conf))
        assert 0 < expected.ap50 < 100
        for predictions in tmp_path, tmp_path / "masks", tmp_path / "annotations.json", model:
            scores = slotseg.eval(predictions, three_scenes, protocol=protocol)
            assert get_metrics(scores) == pytest.approx(expected)


@pytest.mark.slow
def test_written_masks_score_as_a_slot_model(trained_run, scenes):
    directory, _ = trained_run
    options = {"protocol": "coco", "include_training": True, "subset": ":3"}
    expected = slotseg.eval(directory, scenes, **options)
    scores = slotseg.eval(directory / "masks", scenes, **options)
    assert get_metrics(scores) == pytest.approx(get_metrics(expected))


@pytest.mark.slow
def test_written_masks_of_a_clip_keep_their_track_ids(blob_run, tmp_path):
    boxes = [[(2 + 3 * index, 4, 8, 8), (30, 20, 4 + 2 * index, 9)] for index in range(4)]
    (tmp_path / "data/videos").mkdir(parents=True)
    write_video(tmp_path / "data/videos/a.mp4", [draw_image(0, frame) for frame in boxes])
    for index, frame in enumerate(boxes):
        save_image(tmp_path / f"data/masks/a/{index}.png", draw_labels(frame))
    slotseg.segment(tmp_path / "data/videos", tmp_path / "out", model=blob_run)
    shutil.copytree(tmp_path / "out/masks", tmp_path / "copy")
    for predictions in blob_run, tmp_path / "out", tmp_path / "copy":
        scores = slotseg.eval(predictions, tmp_path / "data", protocol="whole-image")
        assert (scores.images, scores.whole_clip["miou"]) == (4, 100)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_source_agrees_under_every_protocol(blob_run, data, tmp_path, protocol):
    boxes = [(13, 4, 11, 11), (27, 17, 10, 10)]
    for index in range(3):
        save_image(data / f"images/val/{index:02}.png", draw_image(index, boxes))
    labels = draw_labels(boxes)
    results = [
        {"image_id": index, "segmentation": encode_mask(labels == label), "score": 0.6}
        for index in range(3)
        for label in (1, 2)
    ]
    write_json(tmp_path / "results.json", results)
    instances = build_coco([f"/elsewhere/{index:02}.jpg" for index in range(3)])
    write_json(tmp_path / "instances.json", instances | {"annotations": results})
    crop = PROTOCOLS[protocol].crop_array(labels)
    expected = get_metrics(slotseg.eval(blob_run, data, protocol=protocol))
    assert expected.precision == 50
    for predictions in (
        write_label_maps(tmp_path / "whole", range(3), labels),
        write_label_maps(tmp_path / "cropped", range(3), crop.astype(np.uint16) * 300),
        write_label_maps(tmp_path / "binary", range(3), (labels > 0).astype(np.uint8) * 255),
        tmp_path / "results.json",
        tmp_path / "instances.json",
        slotseg.load(blob_run),
        label_bright_regions,
        lambda pixels: torch.tensor(label_bright_regions(pixels)),
        lambda pixels: slotseg.load(blob_run)(pixels),
    ):
        assert get_metrics(slotseg.eval(predictions, data, protocol=protocol)) == expected


def test_stack_of_predictions_matches_a_stack_of_images(tmp_path):
    labels = np.stack([draw_labels([(3 * index, 2, 5, 5), (30, 20, 6, 6)]) for index in range(5)])
    for name in "data/images", "data/masks", "predictions":
        (tmp_path / name).mkdir(parents=True)
        tifffile.imwrite(tmp_path / name / "a.tif", labels, imagej=True, metadata={"axes": "ZYX"})
    scores = slotseg.eval(tmp_path / "predictions", tmp_path / "data", protocol="whole-image")
    assert (scores.images, scores.miou) == (5, 100)


def test_command_scores_a_subset(run_command, data, tmp_path):
    predictions = write_label_maps(tmp_path / "predictions", [1])
    status, output, _ = run_command("eval", predictions, data, "--subset", "1::2", "--json")
    assert (status, json.loads(output)["images"], json.loads(output)["mbo"]) == (0, 1, 100)
    status, _, errors = run_command("eval", predictions, data)
    assert status == 1
    assert f"{predictions} have none for images/val/00.png" in errors


def test_one_prediction_cannot_serve_two_images(tmp_path):
    for index, directory in enumerate("ab"):
        save_image(tmp_path / f"data/images/{directory}/00.png", draw_image(index))
        save_image(tmp_path / f"data/masks/{directory}/00.png", draw_labels())
    write_label_maps(tmp_path / "predictions/a", [0])
    with pytest.raises(SlotsegError, match=r"only a/00\.png for both a/00\.png and b/00\.png"):
        slotseg.eval(tmp_path / "predictions", tmp_path / "data")


def test_wrong_size_names_the_file_and_both_shapes(data, tmp_path):
    predictions = write_label_maps(tmp_path / "predictions", range(3), draw_labels().T)
    with pytest.raises(SlotsegError, match=r"00\.png.*\(48, 32\).*expected \(32, 48\)"):
        slotseg.eval(predictions, data, protocol="coco")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "is a NoneType"),
        (torch.zeros(32, 32), "dtype torch.float32"),
        (np.zeros((3, 32, 32), int), r"shape \(3, 32, 32\)"),
        (np.zeros((7, 7), int), r"shape \(7, 7\)"),
        (np.full((32, 32), -1), "label -1"),
    ],
)
def test_invalid_output_of_a_callable_is_named(data, output, message):
    with pytest.raises(SlotsegError, match=rf"`run` for images/val/00\.png.*{message}"):
        slotseg.eval(lambda _: output, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf": 0.5}, "conf=0.5 applies only"),
        ({"protocol": "voc"}, "Unknown protocol 'voc'"),
        ({"subset": "half"}, "subset='half'"),
        ({"subset": "9:"}, "none of the 3 images"),
        ({"max_detections": 0}, "max_detections=0"),
        ({"max_detections": 5}, "max_detections=5 needs protocol='coco'"),
    ],
)
def test_invalid_option_is_named(data, options, message):
    with pytest.raises(SlotsegError, match=message):
        slotseg.eval(label_bright_regions, data, **options)


def test_invalid_predictions_argument_is_named(data, tmp_path):
    (tmp_path / "empty").mkdir()
    write_json(tmp_path / "results.json", [{"image_id": 99}])
    for predictions, message in (
        (7, "`run` has the type int"),
        (tmp_path / "empty", "empty is not a slotseg run and holds no label maps"),
        (tmp_path / "results.json", "first image_id is 99"),
    ):
        with pytest.raises(SlotsegError, match=message):
            slotseg.eval(predictions, data)

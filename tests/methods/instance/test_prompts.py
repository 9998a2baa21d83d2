"""Points, boxes, examples and size selection."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image
from skimage import draw

import slotseg
from slotseg.core.segmentation import Proposal, compute_box
from slotseg.methods.instance.merging import absorb_enclosed_objects
from slotseg.methods.instance.prompts import combine_prompt_masks, parse_box, parse_point
from tests.helpers.toy_scenes import generate_scenes

SCENES = generate_scenes(["duck", "car", "teapot"], 1)
PLATE_CENTERS = [(120, 120), (120, 340)]
PLATE_RADIUS = 95


@pytest.fixture(scope="module")
def model():
    return slotseg.load()


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def draw_plates(object_radius):
    """Returns two plates that each hold four discs, and the label map of the discs."""
    pixels = np.full((240, 460, 3), (50, 70, 60), np.uint8)
    labels = np.zeros(pixels.shape[:2], np.uint8)
    for center in PLATE_CENTERS:
        pixels[draw.disk(center, PLATE_RADIUS)] = 235, 230, 220
        for offset in (-48, -15), (-12, 45), (10, -45), (48, 12):
            labels[draw.disk(np.add(center, offset), object_radius)] = labels.max() + 1
    pixels[labels > 0] = 170, 60, 50
    return pixels, labels


@pytest.mark.slow
def test_each_prompt_gives_its_object_in_order(model):
    scene, order = SCENES[0], [3, 1, 4, 2]
    masks = [scene.mask == label for label in order]
    points = [np.argwhere(mask).mean(0)[::-1] for mask in masks[:2]]
    result = model(scene.image, points=points, boxes=[compute_box(mask) for mask in masks[2:]])
    assert [segment.id for segment in result.objects] == [1, 2, 3, 4]
    for label, expected in enumerate(masks, 1):
        assert compute_iou(result.labels == label, expected) > 0.75
    assert all(row["class"] for row in result.table())
    assert model(scene.image, points=[]).objects == []


@pytest.mark.slow
def test_prompts_are_independent_and_share_the_encoding(model, monkeypatch):
    network, calls = model.segmenter.model, []
    propose_masks = network.propose_masks
    monkeypatch.setattr(network, "propose_masks", lambda x: calls.append(x) or propose_masks(x))
    encoded_image = model.segmenter.encode_image(SCENES[0].image)
    boxes = [compute_box(SCENES[0].mask == label) for label in range(1, 5)]
    (single,) = encoded_image.predict(boxes=boxes[-1:])
    assert np.array_equal(encoded_image.predict(boxes=boxes * 10)[-1].mask, single.mask)
    assert len(calls) == 1


@pytest.mark.slow
def test_a_click_on_a_large_image_encodes_at_most_three_small_tiles(model, monkeypatch):
    pixels, expected = np.full((2000, 3000, 3), 40, np.uint8), np.zeros((2000, 3000), bool)
    for center in (300, 2500), (1500, 700):
        expected[draw.disk(center, 14)] = True
    pixels[expected] = 220
    network, sizes = model.segmenter.model, []
    propose_masks = network.propose_masks
    encoded_image = model.segmenter.encode_image(pixels)
    encoded_image.predict(boxes=[(2486, 286, 28, 28)])
    monkeypatch.setattr(
        network, "propose_masks", lambda x: sizes.append(x.shape[2:].numel()) or propose_masks(x)
    )
    (proposal,) = encoded_image.predict(points=[(700, 1500)])
    assert proposal.box == pytest.approx((687, 1487, 27, 27), abs=2)
    assert len(sizes) <= 3
    assert sum(sizes) <= 3 * 154**2


@pytest.mark.slow
def test_a_prompt_on_an_empty_or_tiny_image_still_gives_an_object(model):
    for shape in (1, 1), (3, 200):
        result = model(np.zeros(shape, np.uint8), points=[(0, 0)])
        assert result.labels[0, 0] == 1
        assert len(model(np.zeros(shape, np.uint8), boxes=[(0, 0, 9, 9)]).objects) == 1


def test_nested_and_repeated_masks_each_keep_pixels():
    large = Proposal((0, 0, 6, 6), np.ones((6, 6), bool), 0.5, np.ones(1))
    small = Proposal((2, 2, 2, 2), np.ones((2, 2), bool), 0.5, np.ones(1))
    prediction = combine_prompt_masks([small, large, small], np.ones(1), (8, 8))
    assert prediction.compute_areas().tolist() == [28, 3, 32, 1]
    assert [proposal.box for proposal in prediction.proposals] == [small.box, large.box, small.box]


@pytest.mark.parametrize("point", [(10, 0), (0, -1), (1, 2, 3), 5, ("x", 1), (float("nan"), 1)])
def test_an_invalid_point_is_rejected(point):
    with pytest.raises(slotseg.SlotsegError, match="points"):
        parse_point(point, (20, 10))


@pytest.mark.parametrize("box", [(10, 0, 5, 5), (2, 2, 0, 5), (5, 5, -3, 3), (1, 2), None])
def test_an_invalid_box_is_rejected(box):
    with pytest.raises(slotseg.SlotsegError, match="boxes"):
        parse_box(box, (20, 10), "boxes")


def test_a_box_is_rounded_and_clipped():
    assert parse_box((-3, 2.4, 8, 100), (20, 10), "boxes") == (0, 2, 5, 18)
    assert parse_box((9.8, 3, 0.1, 0.1), (20, 10), "boxes") == (9, 3, 1, 1)


@pytest.mark.slow
def test_prompts_need_one_image_and_an_instance_model(model, blob_run):
    image = SCENES[0].image
    with pytest.raises(slotseg.SlotsegError, match="refers to one image, but the input has 2"):
        model([image, image], points=[(1, 1)])
    with pytest.raises(slotseg.SlotsegError, match="is for the shipped model"):
        slotseg.load(blob_run)(image, boxes=[(0, 0, 5, 5)])
    with pytest.raises(slotseg.SlotsegError, match="is for the shipped model"):
        slotseg.load(blob_run, examples=[(image, (0, 0, 5, 5))])


@pytest.mark.slow
@pytest.mark.parametrize("object_radius", [8, 17])
def test_size_selects_the_objects_on_a_plate(object_radius):
    pixels, labels = draw_plates(object_radius)
    result = slotseg.load(size=2 * object_radius)(pixels)
    assert len(result.objects) == 8
    for label in range(1, 9):
        expected = labels == label
        segment_id = np.bincount(result.labels[expected]).argmax()
        assert compute_iou(result.labels == segment_id, expected) > 0.6


@pytest.mark.slow
def test_size_selects_whole_plates():
    result = slotseg.load(size=2 * PLATE_RADIUS)(draw_plates(12)[0])
    areas = [segment.area for segment in result.objects]
    assert areas == pytest.approx([np.pi * PLATE_RADIUS**2] * 2, rel=0.05)


def test_only_small_holes_of_another_colour_are_filled():
    slot_map, pixels = np.zeros((60, 60), np.uint8), np.zeros((60, 60, 3), np.uint8)
    slot_map[draw.disk((30, 30), 28)] = 1
    pixels[slot_map > 0] = 200
    for center, radius, gray_level in ((15, 30), 3, 90), ((30, 12), 3, 0), ((38, 38), 10, 90):
        slot_map[draw.disk(center, radius)] = 0
        pixels[draw.disk(center, radius)] = gray_level
    absorb_enclosed_objects(slot_map, pixels, max_diameter=10)
    assert [slot_map[15, 30], slot_map[30, 12], slot_map[38, 38]] == [1, 0, 0]


@pytest.mark.slow
def test_an_example_finds_its_class_and_no_other():
    scene = SCENES[0]
    model = slotseg.load(examples=[(scene.image, compute_box(scene.mask == 1))])
    result = pickle.loads(pickle.dumps(model))(scene.image)
    labels = [np.bincount(scene.mask[result.labels == item.id]).argmax() for item in result.objects]
    assert [scene.objects[label - 1].kind for label in labels] == ["duck", "duck"]
    assert len(set(labels)) == 2


@pytest.mark.slow
def test_the_example_flag_selects_objects_and_guards_the_results(run_command, tmp_path):
    pixels, labels = draw_plates(12)
    Image.fromarray(pixels).save(path := tmp_path / "plates.png")
    command = "segment", path, "--out", tmp_path / "out"
    box = ",".join(map(str, compute_box(labels == 1)))
    assert run_command(*command, "--example", f"{path}:{box}")[0] == 0
    annotations = json.loads((tmp_path / "out/annotations.json").read_text())["annotations"]
    assert [item["area"] for item in annotations] == pytest.approx([np.pi * 12**2] * 8, rel=0.35)
    assert "other --example boxes" in run_command(*command)[2]
    assert "FILE:LEFT,TOP,WIDTH,HEIGHT" in run_command(*command, "--example", f"{path}:1,2")[2]

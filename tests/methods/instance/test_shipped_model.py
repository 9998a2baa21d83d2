"""The shipped model on drawings, generated scenes and real photos."""

import json
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data, draw

import slotseg
from slotseg.api.methods import open_method
from slotseg.core.hardware import select_hardware
from slotseg.datasets import open_dataset
from slotseg.evaluation.segmentation import average_scores, score_image
from slotseg.io.sources import Source
from slotseg.methods.instance import predictor
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.synthetic.scenes.render import generate_scene

pytestmark = pytest.mark.slow


def draw_ellipses(size, background, centers, radii, **style):
    image = Image.new("RGB", size, background)
    for x, y in centers:
        box = [x - radii[0], y - radii[1], x + radii[0], y + radii[1]]
        ImageDraw.Draw(image).ellipse(box, **style)
    return image


@pytest.fixture(scope="module")
def model():
    return slotseg.load()


@pytest.mark.parametrize("quality", ["fast", "best"])
def test_segment_needs_no_training(quality, run_command, tmp_path):
    scene = generate_scene(0, 1, 256)
    Image.fromarray(scene.image).save(tmp_path / "photo.png")
    options = ["--out", tmp_path / "out", "--quality", quality]
    assert run_command("segment", tmp_path / "photo.png", *options)[0] == 0
    labels = np.array(Image.open(tmp_path / "out/masks/photo.png"))
    assert score_image(scene.mask, labels).mbo > 45


def test_the_object_count_adapts_unless_slots_is_given():
    blank, scene = np.full((90, 120, 3), 128, np.uint8), generate_scene(0, 1, 256).image
    blank_result, scene_result = slotseg.segment([blank, scene])
    assert blank_result.objects == []
    assert len(scene_result.objects) > 2
    assert [len(slotseg.segment(scene, slots=count)[0].segments) for count in (2, 3)] == [2, 3]
    assert "No objects were found" in slotseg.segment(blank).warnings[0]


def test_masks_depend_only_on_their_image_and_cover_any_shape(model):
    scene = Image.fromarray(generate_scene(0, 0, 128).image)
    shapes = [(1, 1), (3, 2000), (700, 90), (128, 128)]
    results = model([scene.resize(shape[::-1]) for shape in shapes])
    assert [result.labels.shape for result in results] == shapes
    assert np.array_equal(results[3].labels, model(scene).labels)


def test_batched_prediction_matches_single_images(monkeypatch):
    monkeypatch.setattr(predictor, "_MAX_BUFFERED_IMAGES", 4)
    monkeypatch.setattr(predictor, "_PATCHES_PER_BATCH", 500)
    method = open_method(SHIPPED_RUN, select_hardware("cpu"))
    segmenter = method.load({"teacher.precision": "fp32"})
    images = [generate_scene(0, index, 96).image for index in range(5)]
    images[1] = images[1][:64]
    source = Source(images)
    pairs = zip(
        segmenter.predictor._predict_in_batches(source), segmenter.predict(source), strict=True
    )
    for (image, prediction), (expected_image, expected) in pairs:
        assert image.name == expected_image.name
        assert np.mean(prediction.slot_map == expected.slot_map) > 0.999
        assert prediction.confidences == pytest.approx(expected.confidences, abs=1e-4)


def test_eval_accepts_the_shipped_model(run_command, scenes):
    scores = json.loads(run_command("eval", "shipped", scenes, "--json")[1])
    assert scores["fg_ari"] > 50
    assert 0 < scores["ap50"] <= scores["recall"] + 1


def test_plain_ellipses_and_a_ring_are_counted(model):
    centers = product(range(50, 400, 100), range(50, 300, 100))
    ellipses = draw_ellipses((400, 300), "#222", centers, (32, 22), fill="#aaa")
    assert len(model(ellipses).objects) == 12
    ring = model(
        draw_ellipses((300, 260), "white", [(150, 130)], (90, 90), outline="teal", width=40)
    )
    assert len(ring.objects) == 1
    assert ring.object_labels[130, 150] == 0


def test_a_crowd_of_over_255_objects_is_counted(model):
    centers = list(product(range(18, 720, 36), range(18, 504, 36)))
    result = model(draw_ellipses((720, 504), "ivory", centers, (13, 13), fill="navy"))
    assert len(result.objects) == pytest.approx(len(centers), rel=0.02)
    assert len({result.labels[y, x] for x, y in centers}) >= 0.98 * len(centers) > 256


def test_size_finds_faint_objects_of_that_diameter():
    centers = [(100, 100), (400, 120), (250, 300)]
    image = draw_ellipses((500, 400), "black", centers, (7, 7), fill="#666")
    assert [round(row["diameter"] / 15) for row in slotseg.load(size=14)(image).table()] == [1] * 3


@pytest.mark.parametrize("gray_level", [0, 30, 128, 255])
def test_an_empty_image_has_no_objects(model, gray_level):
    noise = np.random.default_rng(0).normal(gray_level, 3, (240, 320))
    for values in np.full_like(noise, gray_level), noise, noise + np.linspace(-20, 20, 320):
        assert model(values.clip(0, 255).astype(np.uint8)).objects == []


@pytest.mark.parametrize("quality", ["fast", "best"])
def test_the_cup_in_scikit_images_photo_is_found(quality):
    (result,) = slotseg.segment(data.coffee(), quality=quality)
    # A model-labelled mask of the saucer, with the cup that stands on it.
    expected = np.zeros(result.labels.shape, bool)
    expected[draw.ellipse(228, 278, 162, 203)] = True
    expected[draw.ellipse(112, 290, 96, 120)] = True
    foreground = result.object_labels > 0
    assert (foreground & expected).sum() / (foreground | expected).sum() > 0.9
    assert len(result.objects) in (2, 3, 4)


def test_scores_on_forty_coco_photos_do_not_regress(shared_data):
    samples = open_dataset(shared_data / "coco").subsample(40).samples
    results = slotseg.segment([sample.path for sample in samples])
    image_scores = (
        score_image(sample.read_ground_truth(), result.labels)
        for sample, result in zip(samples, results, strict=True)
    )
    scores = average_scores(image_scores, "whole-image")
    assert scores.fg_ari > 42
    assert scores.mbo > 31

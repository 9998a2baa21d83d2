"""The mask refiner: its crops, its recipe, and its effect on masks."""

import json
import shutil

import numpy as np
import pytest
import torch
from skimage import draw

import slotseg
from slotseg.core.hardware import select_hardware
from slotseg.core.segmentation import Prediction, Proposal, compute_box, crop_to_box
from slotseg.io.sources import Source
from slotseg.methods.instance.config import InferenceConfig, InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.instance.nms import GroupingConfig
from slotseg.methods.instance.refiner import training
from slotseg.methods.instance.refiner.augmentation import sample_crop
from slotseg.methods.instance.refiner.crops import CropWindow, build_input_array, split_inputs
from slotseg.methods.instance.refiner.examples import PhotoSampler, list_examples
from slotseg.methods.instance.refiner.inference import REFINER_RUN, load_refiner, refine_prediction
from slotseg.methods.instance.refiner.network import CROP_SIZE, MaskRefiner, RefinerConfig
from slotseg.methods.instance.rescoring import rescore_objects
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run
from slotseg.training import loop

PHOTOS = list(np.random.default_rng(0).integers(256, size=(2, 60, 80, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def refiner():
    return load_refiner(REFINER_RUN, torch.device("cpu"))


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def draw_disc(shape, center, radius):
    mask = np.zeros(shape, bool)
    mask[draw.disk(center, radius, shape=shape)] = True
    return mask


def paint_mask(mask):
    return np.where(mask[..., None], (190, 80, 60), (40, 60, 90)).astype(np.uint8)


@pytest.mark.parametrize("seed", range(10))
def test_a_mask_survives_the_round_trip_through_its_crop(seed):
    rng = np.random.default_rng(seed)
    mask = draw_disc((70, 90), rng.uniform((0, 0), (70, 90)), rng.uniform(3, 25))
    window = CropWindow.from_box(box := compute_box(mask))
    crop = window.crop_array(crop_to_box(mask, box) * np.uint8(255), box[:2])
    region = window.clip_to_image(mask.shape)
    restored = np.zeros_like(mask)
    crop_to_box(restored, region)[:] = window.restore_logits(crop - np.float32(127.5), region) > 0
    assert compute_iou(restored, mask) > 0.99


def test_the_input_marks_the_image_the_box_and_the_point():
    window, pixels = CropWindow(-10, 0, 30, 40), np.full((20, 50, 3), 255, np.uint8)
    coarse_mask = np.zeros((CROP_SIZE, CROP_SIZE), np.uint8)
    array = build_input_array(pixels, window, coarse_mask, (0, 0, 10, 10), (19.5, 9.5))
    inputs = split_inputs(torch.from_numpy(array[None]))
    assert inputs.validity.mean() == pytest.approx(30 * 20 / 40**2)
    assert inputs.images.mean() == pytest.approx(30 * 20 / 40**2, abs=0.01)
    assert inputs.box_masks.mean() == pytest.approx(10 * 10 / 40**2)
    peak = np.unravel_index(int(inputs.point_masks.argmax()), coarse_mask.shape)
    assert peak == pytest.approx((CROP_SIZE / 4, CROP_SIZE * 3 / 4), abs=1)


def test_fusing_the_batch_norms_keeps_the_logits():
    torch.manual_seed(0)
    model = MaskRefiner(RefinerConfig(widths=(4, 8)))
    inputs = split_inputs(torch.rand(2, 7, CROP_SIZE, CROP_SIZE))
    model(inputs)
    expected = model.eval()(inputs)
    torch.testing.assert_close(model.fuse_layers()(inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_training_crops_are_finite_and_hold_their_object(seed):
    rng = np.random.default_rng(seed)
    examples = []
    while not examples:
        examples = list_examples(*PhotoSampler(PHOTOS, []).generate_image(rng), rng)
    for example in examples:
        crop = sample_crop(example, rng)
        assert crop.shape == (8, CROP_SIZE, CROP_SIZE)
        assert crop.min() >= 0
        assert crop.max() <= 1 + 1e-4
        assert (crop[-1] * crop[3]).sum() > 0.9 * crop[-1].sum() > 0


def test_the_packaged_refiner_has_the_default_recipe():
    assert REFINER_RUN.read_config(training.RefinerRecipe) == training.RefinerRecipe()


@pytest.mark.slow
def test_an_interrupted_recipe_resumes_to_the_same_weights(tmp_path, monkeypatch):
    recipe = training.RefinerRecipe().apply_overrides(
        {"labelled_photos": 1, "generated_images": 3, "segmented_images": 1}
        | {"model.widths": [4, 8], "train.steps": 4, "train.batch_size": 2}
    )
    arguments = TrainingData(Source(PHOTOS)), select_hardware("cpu")
    expected_run, run = Run(tmp_path / "whole"), Run(tmp_path / "resumed")
    training.train_refiner(recipe, expected_run, *arguments)
    step = loop.TrainingSession.step

    def step_until_interrupt(session):
        if session.step_count == 2:
            session.save_checkpoint()
            raise KeyboardInterrupt
        step(session)

    with monkeypatch.context() as patch:
        patch.setattr(loop.TrainingSession, "step", step_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            training.train_refiner(recipe, run, *arguments)
    assert not run.is_finished
    training.train_refiner(recipe, run, *arguments)
    assert run.compute_weights_digest() == expected_run.compute_weights_digest()


def test_a_shifted_mask_and_proposal_move_onto_their_object(refiner):
    expected, coarse_mask = draw_disc((90, 90), (45, 45), 25), draw_disc((90, 90), (43, 47), 23)
    box = compute_box(coarse_mask)
    proposal = Proposal(box, crop_to_box(coarse_mask, box), 0.1, np.ones(1))
    coarse = Prediction(coarse_mask.astype(np.uint8), np.ones((2, 1)), np.ones(2), 0, [proposal])
    refined, _ = refine_prediction(refiner, paint_mask(expected), coarse, 0.35)
    assert compute_iou(coarse_mask, expected) < 0.85
    assert compute_iou(refined.slot_map == 1, expected) > 0.97
    assert refined.proposals[0].box == compute_box(refined.slot_map == 1)


def test_a_low_confidence_object_takes_no_pixel_from_a_confident_one(refiner):
    mask = draw_disc((90, 90), (45, 45), 25)
    slot_map = mask * np.where(np.arange(90) < 52, 1, 2).astype(np.uint8)
    results = [
        refine_prediction(
            refiner,
            paint_mask(mask),
            Prediction(labels, np.ones((3, 1)), np.array([1, 0.9, 0.1]), 0),
            0.35,
        )[0].slot_map
        for labels in (slot_map, slot_map * (slot_map == 1))
    ]
    assert results[0].any()
    assert np.array_equal(results[0] == 1, results[1] == 1)


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 60, 300])
def test_clean_discs_and_boxes_are_outlined_exactly(size):
    model, side = slotseg.load(), max(128, round(1.6 * size))
    box_mask = np.zeros((side, side), bool)
    crop_to_box(box_mask, ((side - size) // 2, (side - size) // 3, size, size))[:] = True
    for expected in box_mask, draw_disc((side, side), (0.45 * side, 0.52 * side), size / 2):
        assert compute_iou(model(paint_mask(expected)).labels > 0, expected) >= 0.97


def test_a_run_from_before_the_refiner_does_not_use_it(tmp_path):
    assert SHIPPED_RUN.read_config(InstanceConfig).inference.use_refiner
    shutil.copy(SHIPPED_RUN.directory / "config.json", path := tmp_path / "config.json")
    header = json.loads(path.read_text())
    del header["settings"]["inference"]["use_refiner"]
    del header["settings"]["training"]["labels"]["inference"]["use_refiner"]
    path.write_text(json.dumps(header))
    config = Run(tmp_path).read_config(InstanceConfig)
    assert not config.inference.use_refiner
    assert config.get_identity() == SHIPPED_RUN.read_config(InstanceConfig).get_identity()


@pytest.mark.slow
def test_in_a_crowd_an_outline_without_an_edge_loses_confidence(refiner):
    def refine_discs(count):
        """Only the last disc is invisible."""
        labels = np.hstack([draw_disc((50, 50), (25, 25), 14) * (n + 1) for n in range(count)])
        coarse = Prediction(labels, np.ones((count + 1, 1)), np.full(count + 1, 0.9), 0)
        pixels = paint_mask((labels > 0) & (labels < count))
        config = InferenceConfig(grouping=GroupingConfig(confidence=0.8))
        return rescore_objects(*refine_prediction(refiner, pixels, coarse, 0.35), config)

    crowd = refine_discs(10)
    assert 0.35 <= crowd.confidences[10] < 0.8 < crowd.confidences[1:10].min()
    assert np.unique(crowd.slot_map).tolist() == list(range(10))
    assert refine_discs(9).confidences.tolist() == [0.9] * 10

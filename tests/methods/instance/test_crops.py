"""The crops and cached features of supervised training, and the scale that a run stores."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from skimage import draw

from slotseg.core.hardware import select_hardware
from slotseg.datasets.base import LabelledObject, Sample
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.recipes import build_supervised_inference
from slotseg.methods.instance.tiling import ScaleConfig, ScaleEstimate, TilePlanner
from slotseg.methods.instance.training.crops import CropSampler
from slotseg.methods.instance.training.feature_bank import BankBuilder, FeatureBankTask
from slotseg.methods.instance.training.losses import compute_proposal_losses
from slotseg.methods.instance.training.object_scale import estimate_typical_diameter


def draw_discs(shape, diameter):
    """Returns white discs on black, on a lattice, and their labels."""
    labels = np.zeros(shape, np.int32)
    for y in range(diameter, shape[0] - diameter // 2, 2 * diameter):
        for x in range(diameter, shape[1] - diameter // 2, 2 * diameter):
            labels[draw.disk((y, x), diameter / 2)] = labels.max() + 1
    return np.repeat((labels > 0)[..., None] * np.uint8(255), 3, 2), labels


def build_sample(shape, diameter):
    """Returns an image with one annotated disc."""
    mask = np.zeros(shape, np.uint8, order="F")
    mask[draw.disk((shape[0] / 2, shape[1] / 2), diameter / 2)] = 1
    objects = [LabelledObject.from_rle("disc", coco_mask.encode(mask))]
    pixels = np.repeat(255 * mask[..., None], 3, 2)
    return Sample("", lambda: pixels, lambda: mask, Path(), read_objects=lambda: objects)


@pytest.mark.parametrize("shape", [(600, 900), (50, 700), (41, 41)])
def test_crops_stay_inside_the_image_and_keep_labels_on_their_pixels(shape):
    pixels, labels = draw_discs(shape, 20)
    sampler = CropSampler(pixels.clip(60), labels, (3.5, 30), 3, np.array([20.0]))
    rng = np.random.default_rng(0)
    for _ in range(20):
        crop, crop_labels = sampler.sample_crop(8, 14, rng)
        brightness = crop.mean(2)
        assert brightness.min() > 15
        is_bright = brightness > (brightness.min() + brightness.max()) / 2
        assert (is_bright == (crop_labels > 0)).mean() > 0.93 or not crop_labels.any()


@pytest.mark.parametrize("diameter", [16, 40])
def test_crops_show_objects_at_the_target_diameter(diameter):
    pixels, labels = draw_discs((500, 500), diameter)
    sampler = CropSampler(pixels, labels, (3.5, 30), 3, np.array([float(diameter)]))
    rng = np.random.default_rng(1)
    crops = (sampler.sample_crop(10, 14, rng)[1] for _ in range(31))
    median_area = np.median([np.bincount(crop.ravel())[1:].max() for crop in crops])
    assert 2 * np.sqrt(median_area / np.pi) / 14 == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(
    ("diameters", "expected"),
    [([20, 22, 90], 22), ([20, 22], None), ([8, 22, 24], None), ([150, 160, 170], None)],
)
def test_a_scale_is_stored_only_if_the_images_agree_and_need_tiles(diameters, expected):
    config = InstanceConfig(inference=build_supervised_inference(InstanceConfig().inference))
    samples = [build_sample((400, 400), diameter) for diameter in diameters]
    assert estimate_typical_diameter(samples, config) == pytest.approx(expected, abs=0.5)


def test_a_typical_diameter_adds_a_tiled_pass_at_its_scale():
    config = ScaleConfig(typical_diameter=30, target_diameter=3)
    plan = TilePlanner(np.zeros((600, 600, 3), np.uint8), config, 14).plan_passes(
        (16, 16), (), 256, 1
    )
    (global_tile,) = next(plan)
    tiles = plan.send([ScaleEstimate(global_tile, None, torch.zeros(256, dtype=torch.long))])
    assert [tile.stride for tile in tiles] == pytest.approx([10] * 9, rel=0.05)


@pytest.mark.slow
def test_cached_features_give_the_losses_of_a_whole_forward_pass():
    config = InstanceConfig().apply_overrides({"synthetic_fraction": 0, "image_scales": [0.75]})
    hardware = select_hardware("cpu")._replace(precision="fp32")
    model = InstanceModel.from_run(SHIPPED_RUN, config.model, hardware)
    bank = BankBuilder(model, config).build_bank([build_sample((200, 200), 60)], 2)
    task = FeatureBankTask(config, bank, SHIPPED_RUN, hardware)
    batch = task.load_batch([0, 1], torch.Generator())
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        losses = task(batch, torch.zeros(()))
        torch.manual_seed(0)
        expected = compute_proposal_losses(model.propose_masks(batch.images), batch.targets)
    torch.testing.assert_close(losses, expected, atol=0.01, rtol=0.02)

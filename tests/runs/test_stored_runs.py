"""Runs from before the first release, which lack later settings. Never regenerate them."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics.cluster import contingency_matrix

import slotseg
from slotseg.methods.video_prediction.dataset import resize_center_squares
from tests.helpers.backbone import write_backbone
from tests.helpers.paths import STORED_RUNS

pytestmark = pytest.mark.slow

IMAGE = STORED_RUNS / "image.png"


def compute_label_agreement(labels, file_name):
    """Returns the fraction of pixels that match the stored label map, up to relabelling."""
    expected = np.array(Image.open(STORED_RUNS / file_name))
    overlaps = contingency_matrix(labels.ravel(), expected.ravel())
    return min(overlaps.max(0).sum(), overlaps.max(1).sum()) / labels.size


def compute_max_difference(pixels, file_name):
    return np.abs(pixels.astype(int) - np.array(Image.open(STORED_RUNS / file_name))).max()


@pytest.mark.parametrize("name", ["quick", "vqa", "predictive-prior"])
def test_a_slot_run_gives_the_stored_masks(name):
    (result,) = slotseg.segment(IMAGE, model=STORED_RUNS / name)
    assert compute_label_agreement(result.labels, f"{name}-masks.png") > 0.97


@pytest.mark.parametrize("name", ["finder", "adapt"])
def test_an_instance_run_gives_the_stored_masks(name, tmp_path):
    settings = {"teacher.weights": write_backbone(tmp_path / "backbone.safetensors")}
    (result,) = slotseg.segment(IMAGE, model=STORED_RUNS / name, settings=settings)
    assert compute_label_agreement(result.labels, f"{name}-masks.png") > 0.99


def test_a_vqa_run_gives_the_stored_answer():
    answer = slotseg.ask(STORED_RUNS / "vqa", IMAGE, "How many red objects are there?")
    assert answer == (STORED_RUNS / "vqa-answer.txt").read_text()


@pytest.mark.parametrize("name", ["canvas", "predictive-prior", "vqa"])
def test_a_decoder_composes_the_stored_image(name):
    (composed,) = slotseg.compose(STORED_RUNS / name, IMAGE, count=1)
    assert compute_max_difference(composed, f"{name}-drawing.png") <= 1


@pytest.mark.parametrize("name", ["quick-video", "perceptual-slots"])
def test_a_video_run_predicts_the_stored_frame(name):
    image = np.array(Image.open(IMAGE).convert("RGB"))
    context = list(resize_center_squares([image, np.roll(image, 2, 1)], 32))
    last_frame = slotseg.predict(STORED_RUNS / name, context, device="cpu")[0, -1]
    assert compute_max_difference(last_frame, f"{name}-future.png") <= 2

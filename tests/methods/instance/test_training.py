"""Targets, losses, augmentation, pseudo-labels and self-training."""

import numpy as np
import pytest
import torch
from skimage import draw

import slotseg
from slotseg.core.segmentation import Prediction
from slotseg.core.types import IGNORED
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.instance.recipes import build_shipped_config
from slotseg.methods.instance.training import copy_paste
from slotseg.methods.instance.training.examples import TrainingExample
from slotseg.methods.instance.training.losses import Targets, build_targets, compute_proposal_losses
from slotseg.methods.instance.training.pseudo_labels import convert_prediction
from slotseg.methods.instance.training.shared_scale import select_shared_diameter
from slotseg.methods.instance.training.slot_labels import measure_components, score_components
from slotseg.runs.run import Run
from tests.helpers.interruption import interrupt_training
from tests.helpers.proposals import build_exact_proposals, generate_square_labels
from tests.helpers.settings import build_toy_settings


def test_an_object_between_patch_centres_gets_a_patch_and_a_diameter():
    labels = np.zeros((112, 112), np.int32)
    labels[draw.disk((28, 28), 6)] = 1
    labels[draw.disk((70, 70), 28)] = 2
    labels[:14, 98:] = IGNORED
    targets = build_targets(labels, 8)
    diameters = targets.diameters.reshape(8, 8)
    assert set(targets.patch_labels.tolist()) == {IGNORED, 0, 1, 2}
    assert diameters[[1, 5, 0, 7], [1, 5, 7, 0]] == pytest.approx([12 / 14, 4, -1, 0], abs=0.1)


def compute_losses(predicted_labels, true_labels):
    padding = (0, 3), (0, 0)
    targets = build_targets(np.pad(true_labels, padding), 15)
    batch = Targets(*(torch.tensor(field)[None] for field in targets))
    return compute_proposal_losses(build_exact_proposals(np.pad(predicted_labels, padding)), batch)


def test_losses_are_lowest_for_correct_proposals():
    labels = generate_square_labels(4)
    correct = compute_losses(labels, labels)
    incorrect = compute_losses(generate_square_labels(4, seed=1), labels)
    assert correct["boxes"] == 0
    assert all(correct[name] < incorrect[name] / 3 for name in correct)
    assert compute_losses(labels, generate_square_labels(0))["masks"] == 0


def test_pasted_labels_match_the_pixels_and_separate_copies(monkeypatch):
    monkeypatch.setattr(copy_paste, "_DEGRADATION_PROBABILITY", 0)
    labels = np.zeros((60, 80), np.int16)
    labels[10:40, 10:30] = 1
    pixels = np.dstack([labels * 255] * 3).astype(np.uint8)
    sampler = copy_paste.CopyPasteSampler([TrainingExample(pixels, labels, {1: np.ones(1)})])
    samples = [sampler.sample_image(0, 96, np.random.default_rng(seed)) for seed in range(30)]
    assert all(np.mean((image[..., 0] > 127) == (ids > 0)) > 0.97 for image, ids in samples)
    assert max(len(np.unique(ids)) for _, ids in samples) >= 6


def test_slot_labels_prefer_interior_features_even_at_the_border():
    square = np.pad(np.ones((12, 12), np.uint8), ((12, 24), (12, 36)))
    slot_maps = [np.roll(square, (y, 4 * x), (0, 1)) for y in (0, 8) for x in range(-3, 9)]
    statistics = [
        measure_components(slot_map, slot_map + 1, torch.eye(2)[slot_map[::4, ::4].astype(int)])
        for slot_map in slot_maps
    ]
    scores, _ = score_components(statistics)
    assert scores[1::2].min() > scores[::2].max()


def test_small_objects_of_a_large_image_keep_their_resolution():
    slot_map = np.zeros((3000, 4000), np.uint8)
    slot_map[2000:2020, 500:520] = 1
    slot_map[2100:2110, 500:510] = 2
    prediction = Prediction(slot_map, np.eye(3), np.array([1, 0.9, 0.03]), 0)
    pixels = np.zeros((3000, 4000, 3), np.uint8)
    example = convert_prediction(pixels, prediction, build_shipped_config())
    assert example.labels.shape == (400, 400)
    assert list(example.paste_embeddings) == [1]
    assert [(example.labels == label).sum() for label in (1, IGNORED)] == [400, 100]


@pytest.mark.parametrize(
    ("diameters", "expected"),
    [
        ([], None),
        ([None] * 5, None),
        ([20, 20], None),
        ([18, 20, 24, None, None], 20),
        ([18, 20, 24, None, None, None, None], None),
        ([8, 14, 20, 40, 80], None),
    ],
)
def test_a_diameter_is_shared_only_if_half_of_the_images_agree(diameters, expected):
    assert select_shared_diameter(diameters) == expected


def draw_discs(rng, count):
    """Returns a 448 px image with `count` discs of 16 px, on a jittered grid."""
    pixels = np.full((448, 448, 3), 30, np.uint8)
    for index in rng.permutation(64)[:count]:
        pixels[draw.disk(56 * np.array(divmod(index, 8)) + rng.uniform(14, 42, 2), 8)] = 220
    return pixels


@pytest.mark.slow
def test_discover_keeps_the_shipped_weights_and_shares_the_scale(tmp_path):
    rng = np.random.default_rng(0)
    images = [draw_discs(rng, 20) for _ in range(3)]
    results = slotseg.discover(images, tmp_path, minutes=5)
    assert [len(result.objects) for result in results] == [20] * 3
    assert not Run(tmp_path).read_metrics()
    torch.testing.assert_close(
        Run(tmp_path).read_weights(), SHIPPED_RUN.read_weights(), rtol=0, atol=0
    )

    def get_diameter(settings):
        model = slotseg.load(tmp_path, settings=settings)
        return model.segmenter.config.inference.scale.typical_diameter

    assert get_diameter({}) == pytest.approx(16, rel=0.3)
    assert get_diameter({"scale.typical_diameter": 50}) == 50
    assert get_diameter({"scale.typical_diameter": None}) is None


@pytest.mark.slow
def test_the_shipped_recipe_resumes_exactly(three_scenes, tmp_path, monkeypatch):
    settings = build_toy_settings("shipped")
    slotseg.train("shipped", three_scenes / "images", tmp_path / "complete", settings=settings)
    # Call 14 is in the bank round, after three steps in each of four earlier stages.
    interrupt_training(monkeypatch, call_number=14)
    with pytest.raises(KeyboardInterrupt):
        slotseg.train("shipped", three_scenes / "images", tmp_path / "resumed", settings=settings)
    slotseg.train("shipped", three_scenes / "images", tmp_path / "resumed", settings=settings)
    expected = (tmp_path / "complete/weights.safetensors").read_bytes()
    assert (tmp_path / "resumed/weights.safetensors").read_bytes() == expected

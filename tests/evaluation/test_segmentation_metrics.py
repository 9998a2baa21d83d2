"""FG-ARI, mBO and mIoU on label maps, the protocols, and the collapse check."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import adjusted_rand_score

from slotseg import SlotsegError
from slotseg.core.types import IGNORED, resize_labels
from slotseg.evaluation.collapse import check_collapse
from slotseg.evaluation.protocols import PROTOCOLS
from slotseg.evaluation.segmentation import ContingencyTable, average_scores, score_image
from slotseg.synthetic.scenes.render import generate_scene


def test_scores_of_a_worked_example():
    ground_truth = np.array([[0, 0, 1, 1, 1, 2, 2, IGNORED]])
    scores = score_image(ground_truth, np.array([[5, 7, 7, 7, 7, 7, 7, 9]]))
    assert scores.fg_ari == 0
    assert scores.mbo == pytest.approx(100 * (3 / 6 + 2 / 6) / 2)
    assert scores.miou == pytest.approx(100 * (3 / 6 + 0) / 2)
    assert scores.segments == 3


@pytest.mark.parametrize(
    ("predicted_row", "expected"),
    [
        ([0, 0, 0, 1, 1, 1, 2, 2], (3 / 4 + 2 / 3 + 1) / 3),
        ([0, 0, 3, 3, 1, 1, 2, 2], (2 / 4 + 1 + 1) / 4),
        ([0, 0, 0, 0, 1, 1, 1, 1], (1 + 2 / 4) / 3),
    ],
    ids=["equal-counts", "extra-segment", "missing-segment"],
)
def test_clevrtex_miou_counts_background_and_unmatched_segments(predicted_row, expected):
    # The protocol keeps the central 8 x 8 pixels.
    ground_truth = np.tile([0, 0, 0, 0, 0, 1, 1, 2, 2, 0], (10, 1))
    scores = PROTOCOLS["clevrtex"].score_label_maps(ground_truth, np.array([predicted_row]))
    assert scores.miou == pytest.approx(100 * expected)


@pytest.mark.parametrize("seed", range(5))
def test_whole_clip_ari_agrees_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    ground_truth = rng.integers(-1, 4, (3, 9, 9))
    id_switch = np.array([1, 2, 2])[:, None, None]
    predicted = ground_truth + (rng.random(ground_truth.shape) < 0.3) + id_switch
    scores = ContingencyTable(*zip(ground_truth, predicted, strict=True)).compute_scores()
    expected = adjusted_rand_score(ground_truth[ground_truth > 0], predicted[ground_truth > 0])
    assert scores.fg_ari == pytest.approx(100 * expected)


def test_ari_does_not_overflow_on_large_images():
    ground_truth = np.repeat(np.uint8([1, 2]), 1_000_000)[None]
    predicted = ground_truth.copy()
    predicted[0, ::10] = 3 - predicted[0, ::10]
    assert score_image(ground_truth, predicted).fg_ari == pytest.approx(64, abs=0.01)


def test_single_object_has_ari_of_zero_or_one():
    ground_truth = np.array([[0, 1, 1, 1]])
    assert score_image(ground_truth, np.array([[1, 2, 2, 2]]))[:3] == (100, 100, 100)
    assert score_image(ground_truth, np.array([[1, 2, 2, 3]])).fg_ari == 0


def test_average_omits_images_without_objects():
    empty, full = np.zeros((2, 2), int), np.ones((2, 2), int)
    average = average_scores([score_image(empty, full), score_image(full, full)], "name")
    assert (average.images, average.mbo) == (1, 100)
    with pytest.raises(SlotsegError, match="No image has an annotated object"):
        average_scores([None], "name")


@pytest.mark.parametrize("shape", [(427, 427), (100, 333), (640, 320)])
def test_resize_labels_agrees_with_torch_nearest_exact(shape):
    labels = np.random.default_rng(0).integers(9, size=shape, dtype=np.uint8)
    batch = torch.tensor(labels)[None, None].double()
    expected = F.interpolate(batch, (320, 320), mode="nearest-exact")[0, 0].numpy()
    assert np.mean(resize_labels(labels, 320, 320) == expected) > 0.99


def test_dinosaur_protocol_scores_only_the_center_square():
    ground_truth, predicted = np.repeat([[1, 0, 2, 3]], 2, axis=0), np.array([[4, 5]])
    assert PROTOCOLS["dinosaur"].score_label_maps(ground_truth, predicted).mbo == 100
    assert PROTOCOLS["whole-image"].score_label_maps(ground_truth, predicted).mbo == 50


def test_collapse_check_names_each_symptom():
    scenes = [generate_scene(0, index, 64) for index in range(8)]
    stripes = np.tile(np.arange(64) // 10 + 1, (64, 1))
    assert check_collapse([(scene.image, scene.mask) for scene in scenes], 11) == []
    (finding,) = check_collapse([(scene.image, stripes) for scene in scenes], 7)
    assert "barely change" in finding
    (finding,) = check_collapse([(scene.image, (scene.mask > 0) + 1) for scene in scenes], 11)
    assert "Only 2.0 of 11" in finding
    assert "slots=3" in finding
    (finding,) = check_collapse([(scene.image, np.ones_like(stripes)) for scene in scenes], 7)
    assert "One segment" in finding


def test_collapse_check_accepts_a_fixed_camera():
    scene = generate_scene(0, 0, 64)
    assert check_collapse([(scene.image, scene.mask)] * 8, 11) == []

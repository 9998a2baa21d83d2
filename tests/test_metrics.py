"""`slotseg.metrics`, against scikit-learn, pycocotools and scikit-image."""

from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocotools import mask as coco_mask
from skimage.metrics import structural_similarity
from sklearn.metrics import adjusted_rand_score

from slotseg import SlotsegError
from slotseg.metrics import compute_fg_ari, compute_mbo, compute_miou, compute_ssim
from tests.helpers.annotations import encode_mask

SLOT_COUNT = 5
MASK_METRICS = compute_fg_ari, compute_mbo, compute_miou


def compute_expected_scores(prediction, ground_truth):
    is_object, is_scored = ground_truth > 0, ground_truth != -1
    ious = coco_mask.iou(
        [encode_mask(ground_truth == label) for label in np.unique(ground_truth[is_object])],
        [encode_mask((prediction == slot) & is_scored) for slot in range(SLOT_COUNT)],
        [0] * SLOT_COUNT,
    )
    matchings = permutations(range(SLOT_COUNT), len(ious))
    return (
        adjusted_rand_score(ground_truth[is_object], prediction[is_object]),
        ious.max(1).mean(),
        max(ious[range(len(ious)), matching].mean() for matching in matchings),
    )


@pytest.mark.parametrize("seed", range(10))
def test_mask_metrics_equal_the_oracles(seed):
    rng = np.random.default_rng(seed)
    ground_truth = rng.integers(-1, rng.integers(2, 6), (3, 9, 11))
    noise = rng.integers(SLOT_COUNT, size=ground_truth.shape)
    prediction = np.where(rng.random(noise.shape) < 0.5, ground_truth % SLOT_COUNT, noise)
    expected = np.transpose(list(map(compute_expected_scores, prediction, ground_truth)))
    labels = torch.tensor(prediction)
    masks = F.one_hot(labels, SLOT_COUNT).movedim(-1, 1)
    for compute_metric, expected_values in zip(MASK_METRICS, expected, strict=True):
        for predicted in labels, masks.bool(), masks.bfloat16().requires_grad_():
            values = compute_metric(predicted, torch.tensor(ground_truth))
            assert values.tolist() == pytest.approx(expected_values, abs=1e-6)


def test_leading_axes_are_kept_and_empty_images_give_nan():
    ground_truth = torch.ones(2, 3, 4, 4, dtype=torch.uint8)
    ground_truth[1, 2] = 0
    values = compute_mbo(ground_truth, ground_truth)
    assert values.nan_to_num(-1).tolist() == [[1, 1, 1], [1, 1, -1]]
    assert compute_mbo(ground_truth[0, 0], ground_truth[0, 0]).shape == ()


def test_miou_can_include_the_background():
    prediction, ground_truth = torch.tensor([[0, 2, 1, 1]]), torch.tensor([[0, 0, 1, 1]])
    assert compute_miou(prediction, ground_truth) == 1
    assert compute_miou(prediction, ground_truth, include_background=True) == 0.5


def test_ssim_equals_scikit_image():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 200, (2, 3, 20, 90), np.uint8)
    second = first + rng.integers(0, 56, first.shape, np.uint8)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = [structural_similarity(*pair, **options) for pair in zip(first, second, strict=True)]
    values = compute_ssim(torch.tensor(first), torch.tensor(second) / 255)
    assert values.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("compute_metric", "prediction", "ground_truth", "message"),
    [
        (compute_mbo, (2, 4, 5), (2, 4, 4), r"`prediction` has shape \(2, 4, 5\)"),
        (compute_miou, (3, 7, 4, 4), (2, 4, 4), r"`prediction` has shape \(3, 7, 4, 4\)"),
        (compute_fg_ari, (4,), (4,), r"`ground_truth` has shape \(4,\)"),
        (compute_ssim, (16, 16, 3), (16, 16, 3), r"`prediction` has shape \(16, 16, 3\)"),
        (compute_ssim, (3, 16, 16), (1, 16, 16), r"`ground_truth` has shape \(1, 16, 16\)"),
    ],
)
def test_invalid_shape_names_the_argument(compute_metric, prediction, ground_truth, message):
    with pytest.raises(SlotsegError, match=message):
        compute_metric(torch.ones(prediction).byte(), torch.ones(ground_truth).byte())


def test_float_labels_are_rejected():
    with pytest.raises(SlotsegError, match=r"`prediction` .* dtype torch\.float32"):
        compute_fg_ari(torch.rand(2, 4, 4), torch.ones(2, 4, 4).long())

"""The Frechet distance and the pair AUC, against independent implementations."""

import numpy as np
import pytest
import scipy.linalg
from sklearn.metrics import roc_auc_score

from slotseg.evaluation.generation import compute_frechet_distance
from slotseg.evaluation.pairs import compute_roc_auc


@pytest.mark.parametrize("seed", range(5))
def test_frechet_distance_agrees_with_the_textbook_formula(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        rng.normal(size=(count, 6)) @ rng.normal(size=(6, 6)) + rng.random() for count in (40, 70)
    )
    first_covariance, second_covariance = np.cov(first.T), np.cov(second.T)
    root = scipy.linalg.sqrtm(first_covariance @ second_covariance).real
    expected = np.square(first.mean(0) - second.mean(0)).sum()
    expected += np.trace(first_covariance + second_covariance - 2 * root)
    assert compute_frechet_distance(first, second) == pytest.approx(expected)
    assert compute_frechet_distance(first[:3], first[:3]) == pytest.approx(0, abs=1e-9)


def test_auc_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    scores, is_positive = rng.integers(9, size=200), rng.random(200) < 0.3
    assert compute_roc_auc(scores, is_positive) == pytest.approx(roc_auc_score(is_positive, scores))

"""The image metrics of video prediction, and the selection of the best sample."""

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from slotseg.evaluation.image_quality import compute_psnr, compute_ssim
from slotseg.methods.video_prediction.scoring import WindowScores, compute_svg_ssim


def generate_image_pair(seed):
    rng = np.random.default_rng(seed)
    first = rng.random((3, *rng.integers(11, 70, 2))) ** seed
    second = np.clip(first + rng.normal(0, 0.3 * rng.random(), first.shape), 0, 1)
    return np.stack([first, second])


@pytest.mark.parametrize("seed", range(6))
def test_ssim_and_psnr_agree_with_scikit_image(seed):
    pair = generate_image_pair(seed)
    expected_ssim = structural_similarity(
        *pair, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    first, second = torch.tensor(pair).float()
    assert float(compute_ssim(first, second)) == pytest.approx(expected_ssim, abs=1e-4)
    expected_psnr = peak_signal_noise_ratio(*pair)
    assert float(compute_psnr(first, second)) == pytest.approx(expected_psnr, abs=1e-3)
    assert float(compute_psnr(first, first)) == 100


@pytest.mark.parametrize("seed", range(6))
def test_svg_ssim_agrees_with_the_scikit_image_defaults_that_svg_used(seed):
    pair = generate_image_pair(seed)
    expected = structural_similarity(*pair, data_range=2, channel_axis=0)
    first, second = torch.tensor(pair).float()
    scores = compute_svg_ssim(torch.stack([first, second]), torch.stack([second, second]))
    assert scores.tolist() == pytest.approx([expected, 1], abs=1e-4)


def test_the_best_sample_is_selected_by_its_mean_over_each_window():
    samples = torch.tensor([[[9.0, 0.0], [5.0, 5.0]], [[5.0, 5.0], [0.0, 9.0]]])
    scores = WindowScores(torch.zeros(2, 2), samples, is_higher_better=True)
    assert scores.select_best_samples().tolist() == [[5, 5], [5, 5]]
    assert scores.select_best_samples(sample_count=1).tolist() == [[9, 0], [5, 5]]
    distances = scores._replace(is_higher_better=False)
    assert distances.select_best_samples().tolist() == [[9, 0], [0, 9]]

"""Pair sampling, predictors, thresholds and the pair loss."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import map_coordinates
from scipy.stats import norm

from slotseg.core.randomness import create_generator, seed_global_generators
from slotseg.core.types import Batch, TeacherGrid, compute_grid_positions
from slotseg.layers.pair_loss import compare_labels, compute_pair_loss, sample_pair_positions
from slotseg.methods.slots.config import PairLossConfig
from slotseg.methods.slots.priors.base import score_by_cosine
from slotseg.methods.slots.priors.centred import CentredPriorConfig, score_by_centred_cosine
from slotseg.methods.slots.priors.pairs import PairsConfig
from slotseg.methods.slots.priors.predictor import (
    MlpPredictorConfig,
    ModulatedPredictorConfig,
    NeighbourPredictorConfig,
)
from slotseg.methods.slots.priors.threshold import (
    ThresholdPriorConfig,
    compute_score_histogram,
    find_threshold,
)
from slotseg.methods.slots.projection import ProjectionConfig
from slotseg.methods.slots.training.pair_weights import (
    LivePairLoss,
    StoredPairLoss,
    compute_pair_scores,
)

POSITIONAL_CONFIGS = [
    MlpPredictorConfig(kind="additive", hidden=16),
    MlpPredictorConfig(kind="mlp", hidden=16),
    ModulatedPredictorConfig(hidden=16),
]


@pytest.fixture(autouse=True)
def fix_random_seed():
    with seed_global_generators(0):
        yield


def build_teacher_grid(features):
    features = F.normalize(features, dim=-1)
    return TeacherGrid(features, features, compute_grid_positions(features))


def sample_random_points(pairs_config):
    teacher = build_teacher_grid(torch.randn(2, 5, 5, 8))
    return pairs_config.sample_pairs(teacher.features).sample_points(teacher)


def test_pairs_are_continuous_and_the_given_fraction_is_near():
    positions = sample_pair_positions(4, 5000, near_fraction=0.3, near_deviation=0.01)
    distances = (positions[:, :, 0] - positions[:, :, 1]).norm(dim=-1)
    assert (distances < 0.05).float().mean() == pytest.approx(0.3, abs=0.01)
    assert positions.abs().max() <= 1
    assert len(positions[:, :, 0].unique()) > 39_000


@pytest.mark.parametrize("seed", range(3))
def test_pair_loss_agrees_with_scipy_interpolation(seed):
    torch.manual_seed(seed)
    masks = torch.randn(1, 3, 6, 9).softmax(1)
    positions = sample_pair_positions(1, 50)
    weights = torch.randn(1, 50)
    x, y = positions[0].numpy().transpose(2, 1, 0)
    coordinates = [(y + 1) * 6 / 2 - 0.5, (x + 1) * 9 / 2 - 0.5]
    vectors = np.stack([map_coordinates(m, coordinates, order=1, mode="nearest") for m in masks[0]])
    vectors /= np.linalg.norm(vectors, axis=0)
    expected = (weights.numpy() * (1 - (vectors[:, 0] * vectors[:, 1]).sum(0))).mean()
    assert float(compute_pair_loss(masks, positions, weights)) == pytest.approx(expected, abs=1e-6)


def test_compare_labels_reads_the_pixel_under_each_point():
    labels = torch.tensor([[[0, 1], [0, 2]]])
    positions = torch.tensor([[[[-0.1, -0.9], [-0.9, 0.1]], [[0.1, -0.1], [0.1, 0.1]]]])
    assert compare_labels(labels, positions).tolist() == [[1, -1]]


def test_live_pair_loss_on_a_worked_case():
    labels = torch.tensor([[0, 0], [1, 1]])
    batch = Batch(None, build_teacher_grid(F.one_hot(labels).float()[None]))
    compute_weights = partial(ThresholdPriorConfig(slope=1).compute_weights, threshold=0.25)
    loss = LivePairLoss(score_by_cosine, compute_weights, PairsConfig(count=4, dense=True))
    correct = F.one_hot(labels).permute(2, 0, 1)[None].float()
    # Of 16 pairs, correct masks separate 8 of weight -0.25; transposed ones separate 4 of those
    # and 4 of weight 0.75.
    assert loss.compute_loss(correct, batch) == pytest.approx(-2 / 16)
    assert loss.compute_loss(correct.mT, batch) == pytest.approx(2 / 16)


def test_stored_scores_belong_to_the_positions_that_a_step_reads():
    def score_images(indices, pairs):
        return pairs.first[..., 0] - pairs.second[..., 1] + torch.tensor(indices)[:, None, None] % 3

    config = PairLossConfig(pairs=PairsConfig(count=5, near_fraction=0.5), stored_count=20)
    scores = compute_pair_scores(score_images, 300, config, batch_size=7)
    loss = StoredPairLoss(scores, torch.sign, config)
    windows = set()
    for seed in range(10):
        positions, loaded = loss.load_pairs([299, 1, 257], create_generator(seed))
        expected = positions[:, :, 0, 0] - positions[:, :, 1, 1] + torch.tensor([[2], [1], [2]])
        torch.testing.assert_close(loaded.float(), expected, atol=2e-3, rtol=0)
        windows.add(float(positions.sum()))
    assert len(windows) > 5


@pytest.mark.parametrize("config", POSITIONAL_CONFIGS, ids=lambda config: config.kind)
def test_score_is_the_lower_of_both_directions(config):
    first, second = sample_random_points(PairsConfig(count=25, dense=True))
    predictor = config.build(8)
    one_way = F.cosine_similarity(predictor(first, second.positions), second.features, dim=-1)
    expected = torch.minimum(one_way, one_way.mT)
    torch.testing.assert_close(predictor.score_pairs(first, second), expected)


@pytest.mark.parametrize("weighted", [True, False])
def test_predictor_loss_is_weighted_by_the_clipped_cosine_of_its_pair(weighted):
    source, target = sample_random_points(PairsConfig(count=30))
    predictor = MlpPredictorConfig(hidden=16, weighted=weighted).build(8)
    prediction = predictor(source, target.positions)
    expected = 1 - F.cosine_similarity(prediction, target.features, dim=-1)
    if weighted:
        expected *= F.cosine_similarity(source.features, target.features, dim=-1).clamp_min(0)
    torch.testing.assert_close(predictor.compute_loss(source, target), expected.mean())


def test_untrained_neighbour_predictor_equals_the_cosine():
    first, second = sample_random_points(PairsConfig(count=25, dense=True))
    scores = NeighbourPredictorConfig().build(8, 8).score_pairs(first, second)
    expected = F.cosine_similarity(first.features, second.features, dim=-1)
    torch.testing.assert_close(scores, expected)


def test_centred_prior_subtracts_each_points_mean_cosine_and_the_shift():
    teacher = build_teacher_grid(torch.randn(1, 3, 3, 4))
    pairs = PairsConfig(count=9, dense=True).sample_pairs(teacher.features)
    cosines = score_by_cosine(Batch(None, teacher), pairs)
    prior = CentredPriorConfig(shift=0.18)
    scores = score_by_centred_cosine(Batch(None, teacher), pairs)
    weights = prior.compute_weights(scores, prior.choose_threshold(np.ones(100), 7))
    torch.testing.assert_close(weights, cosines - cosines.mean(2, keepdim=True) - 0.18)


def test_threshold_is_the_valley_or_a_quantile():
    rng = np.random.default_rng(0)

    def compute_threshold(low_count, high_count):
        scores = [rng.normal(0.1, 0.1, low_count), rng.normal(0.8, 0.08, high_count)]
        return find_threshold(compute_score_histogram(np.concatenate(scores)), slot_count=10)

    assert compute_threshold(70_000, 30_000) == pytest.approx(0.5, abs=0.06)
    assert compute_threshold(100_000, 0) == pytest.approx(norm.ppf(0.75, 0.1, 0.1), abs=0.005)
    assert compute_threshold(30_000, 70_000) > 0.8, "a valley that joins most pairs is rejected"


def test_raw_projection_keeps_the_keys_and_the_default_centres_them():
    layers = torch.randn(1, 6, 6, 2, 8) + 5
    raw = ProjectionConfig(raw=True).build(2, 8)
    centred = ProjectionConfig().build(2, 8)
    raw.fit([layers])
    centred.fit([layers])
    torch.testing.assert_close(raw(layers).features, F.normalize(layers[..., 0, :], dim=-1))
    assert centred(layers).features.mean((1, 2)).norm() < 0.15

"""The components of `quick`: seeded slots, smoothing by appearance and refinement."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

from slotseg.core.types import FeatureGrid, TeacherGrid, compute_grid_positions
from slotseg.methods.slots.seeded_slots import SeededSlotsConfig, _run_average_linkage
from slotseg.methods.slots.smoothing import SmoothingConfig, smooth_by_appearance
from slotseg.postprocess.refinement import RefinementConfig, refine_masks


def build_one_hot_grid(labels):
    features = F.one_hot(labels, 8).float()[None]
    return FeatureGrid(features, compute_grid_positions(features))


@pytest.mark.parametrize("seed", range(10))
def test_linkage_agrees_with_scipy(seed):
    distances = pdist(np.random.default_rng(seed).normal(size=(30, 4)))
    affinities = -torch.tensor(squareform(distances))[None]
    groups = _run_average_linkage(affinities, torch.ones(1, 30), 5)
    expected = fcluster(linkage(distances, "average"), 5, "maxclust")
    assert adjusted_rand_score(groups[0].argmax(0), expected) == 1


@pytest.mark.parametrize("shape", [(12, 12), (8, 60), (40, 6)])
def test_seeded_slots_find_uniform_regions(shape):
    labels = torch.tensor([[0, 1], [2, 3]]).kron(torch.ones(shape[0] // 2, shape[1] // 2).long())
    slots = SeededSlotsConfig(slots=4).build(8)(build_one_hot_grid(labels))
    assert adjusted_rand_score(slots.attention[0].argmax(0).flatten(), labels.flatten()) == 1


def test_more_slots_than_patches_stay_finite():
    grid = build_one_hot_grid(torch.zeros(4, 4, dtype=torch.long))
    slots = SeededSlotsConfig(slots=100).build(8)(grid)
    assert slots.vectors.isfinite().all()
    torch.testing.assert_close(slots.attention.sum(1), torch.ones(1, 4, 4))


def test_smoothing_by_appearance_removes_a_halo():
    expected, dilated = torch.zeros(2, 16, 16, dtype=torch.long)
    expected[6:10, 6:10] = 1
    dilated[5:11, 5:11] = 1
    features, positions, _ = build_one_hot_grid(dilated)
    teacher = TeacherGrid(features, build_one_hot_grid(expected).features, positions)
    masks = F.one_hot(dilated).permute(2, 0, 1)[None].float()
    smoothed = smooth_by_appearance(masks, teacher, SmoothingConfig())
    assert torch.equal(smoothed[0].argmax(0), expected)


def test_refinement_finds_edges_at_full_size():
    y, x = np.mgrid[:900, :1300]
    disc = np.hypot(y - 430, x - 610) < 280
    pixels = np.where(disc[..., None], [200, 40, 40], [40, 90, 160]).astype(np.uint8)
    coarse = F.adaptive_avg_pool2d(torch.tensor(disc)[None].float(), (18, 26)).round()
    labels = refine_masks(torch.cat([1 - coarse, coarse]), pixels, RefinementConfig())
    assert np.mean(labels != disc) < 0.0005

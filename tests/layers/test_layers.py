"""Slot attention, canvases and the upsampling convolution."""

import pytest
import torch
import torch.nn.functional as F

from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import FeatureGrid, SlotPose, compute_cell_centers, compute_grid_positions
from slotseg.layers.blocks import UpsamplingConv2d
from slotseg.layers.canvas import paste_canvases
from slotseg.layers.slot_attention import SlotAttentionConfig


@pytest.fixture(autouse=True)
def fix_random_seed():
    with seed_global_generators(0):
        yield


def build_random_grid(*shape):
    features = torch.randn(shape)
    return FeatureGrid(features, compute_grid_positions(features))


@pytest.mark.parametrize("kind", ["bo-qsa", "invariant"])
def test_slots_compete_depend_on_the_image_and_are_noisy_only_early_in_training(kind):
    grouping = SlotAttentionConfig(kind=kind, slots=3).build(8)
    grid = build_random_grid(2, 4, 6, 8)
    late = grouping(grid, torch.tensor(0.5))
    torch.testing.assert_close(late.attention.sum(1), torch.ones(2, 4, 6))
    assert not torch.allclose(*late.vectors)
    assert not torch.allclose(grouping(grid, torch.tensor(0.0)).vectors, late.vectors)
    torch.testing.assert_close(grouping.eval()(grid, torch.tensor(0.0)).vectors, late.vectors)


@pytest.mark.parametrize("kind", ["bo-qsa", "invariant"])
def test_only_invariant_slots_ignore_a_translation(kind):
    grouping = SlotAttentionConfig(kind=kind, slots=3).build(8).eval()
    grid = build_random_grid(1, 5, 5, 8)
    before = grouping(grid)
    if kind == "invariant":
        grouping.centres.data += 0.5
    after = grouping(grid._replace(positions=grid.positions + 0.5))
    assert torch.allclose(before.vectors, after.vectors, atol=1e-4) == (kind == "invariant")


def test_every_weight_of_bo_qsa_has_a_gradient_under_autocast():
    grouping = SlotAttentionConfig(slots=3).build(8)
    with torch.autocast("cpu", torch.bfloat16):
        slots = grouping(build_random_grid(1, 4, 4, 8))
    slots.vectors.square().sum().backward()
    assert [name for name, weight in grouping.named_parameters() if weight.grad is None] == []


def test_pasting_agrees_with_grid_sample():
    canvases = torch.randn(2, 3, 4, 6, 6)
    pose = SlotPose(torch.randn(2, 3, 2) / 2, torch.rand(2, 3, 2))
    centers = compute_cell_centers(9, 9, canvases.device).view(1, -1, 2)
    positions = 2 * pose.compute_relative_positions(centers).view(6, 9, 9, 2)
    expected = F.grid_sample(
        canvases.flatten(0, 1), positions, padding_mode="border", align_corners=False
    )
    actual = paste_canvases(canvases, pose, 9).flatten(0, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_upsampling_convolution_equals_upsampling_then_convolution(seed):
    torch.manual_seed(seed)
    layer = UpsamplingConv2d(3, 5, bias=bool(seed % 2))
    maps = torch.randn(2, 3, 1 + seed, 4, requires_grad=True)
    upsampled = maps.repeat_interleave(2, 2).repeat_interleave(2, 3)
    results = layer(maps), torch.conv2d(upsampled, layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(*results)
    inputs = [maps, layer.weight]
    torch.testing.assert_close(*(torch.autograd.grad(r.sin().sum(), inputs) for r in results))

"""Image warping, motion estimation and label propagation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from slotseg.methods.video_prediction.label_propagation import propagate_labels
from slotseg.methods.video_prediction.warping import estimate_motion, splat_forward, warp_backward


def draw_disc_frame(center, size=48, radius=6):
    """Returns a frame with a red disc that passes over a static blue square, and its labels."""
    rows, columns = np.indices((size, size)) * 48 / size
    labels = np.zeros((size, size), np.int32)
    labels[(rows >= 18) & (rows < 34) & (columns >= 24) & (columns < 40)] = 7
    labels[np.hypot(columns - center[0], rows - center[1]) < radius] = 70_000
    frame = np.full((size, size, 3), 90, np.uint8)
    frame[labels == 7], frame[labels == 70_000] = (20, 40, 220), (230, 30, 30)
    return frame, labels


def test_forward_splatting_is_the_adjoint_of_bilinear_sampling():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, 3, 5, 7, generator=generator)
    flow = 3 * torch.randn(2, 2, 5, 7, generator=generator)
    sampled_maps = torch.zeros_like(values, requires_grad=True)
    positions = torch.stack(torch.meshgrid(torch.arange(7), torch.arange(5), indexing="xy"), -1)
    grid = (positions + flow.movedim(1, -1)) / torch.tensor([3, 2]) - 1
    F.grid_sample(sampled_maps, grid, align_corners=True).backward(values)
    torch.testing.assert_close(splat_forward(values, flow), sampled_maps.grad)


def test_backward_warping_by_an_integer_flow_shifts_the_image():
    images = torch.rand(1, 3, 10, 14, generator=torch.Generator().manual_seed(0))
    flow = torch.tensor([2.0, -1.0]).view(1, 2, 1, 1).expand(1, 2, 10, 14)
    warped = warp_backward(images, flow)
    torch.testing.assert_close(warped[..., :-1, 2:], images[..., 1:, :-2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_motion_estimate_recovers_a_subpixel_translation(seed):
    rng = np.random.default_rng(seed)
    previous = 0.5 + 3 * ndimage.gaussian_filter(rng.normal(size=(3, 64, 64)), (0, 3, 3))
    x, y = rng.uniform(-1, 1, 2)
    current = ndimage.shift(previous, (0, y, x), mode="nearest")
    motion = estimate_motion(*(torch.tensor(frame).float()[None] for frame in (previous, current)))
    assert motion.translation[0].tolist() == pytest.approx([x, y], abs=0.15)
    assert motion.flow[0].flatten(1).median(1).values.tolist() == pytest.approx([x, y], abs=0.2)


def test_motion_estimate_is_zero_for_equal_frames():
    frames = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    motion = estimate_motion(frames, frames)
    assert not motion.flow.any() and not motion.translation.any()


@pytest.mark.parametrize("speed", [0.4, 3.0])
def test_labels_follow_an_object_across_another(speed):
    frames, labels = zip(*(draw_disc_frame((10 + speed * t, 24)) for t in range(11)), strict=True)
    propagated = propagate_labels(frames[0], labels[0], np.stack(frames[1:]))
    assert propagated.dtype == np.int32
    assert np.array_equal(propagated, labels[1:])


def test_labels_of_a_large_frame_keep_their_resolution_where_nothing_moves():
    frames, labels = zip(*(draw_disc_frame((8 + t, 10), 300) for t in range(3)), strict=True)
    propagated = propagate_labels(frames[0], labels[0], np.stack(frames[1:]))[-1]
    assert np.array_equal(propagated == 7, labels[-1] == 7)
    disc, expected_disc = propagated == 70_000, labels[-1] == 70_000
    assert (disc & expected_disc).sum() / (disc | expected_disc).sum() > 0.9

"""The losses and data of video training."""

import numpy as np
import pytest
import torch

import slotseg
from slotseg.core.randomness import seed_global_generators
from slotseg.core.types import Slots
from slotseg.layers.pair_loss import sample_balanced_pair_positions
from slotseg.methods.video_prediction.config import SlotPairLossConfig
from slotseg.methods.video_prediction.pseudo_labels import FrameLabels
from slotseg.methods.video_prediction.training import SvgBatch, compute_slot_pair_loss
from slotseg.runs.run import Run
from slotseg.synthetic.scenes.motion import generate_clip
from tests.helpers.settings import build_toy_settings
from tests.helpers.video import write_video


def write_moving_squares(directory):
    """Writes clips of a square that moves one pixel in each frame, half of them leftwards."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(30):
        frame, top = np.full((16, 16, 3), 60, np.uint8), rng.integers(4, 8)
        frame[top : top + 4, 2:6] = rng.integers(150, 255, 3)
        frames = [np.roll(frame, shift, 1) for shift in range(8)]
        write_video(directory / f"{index}.mp4", frames[::-1] if index % 2 else frames)
    return directory


def test_each_window_gets_its_first_labelled_frame():
    labels = FrameLabels(np.array([2, 4, 9]), np.array([20, 40, 90]))
    times, window_labels = labels.find_in_windows(np.array([0, 3, 5, 9, 10]), length=3)
    assert times.tolist() == [2, 1, -1, 0, -1]
    assert window_labels[times >= 0].tolist() == [20, 40, 90]


def test_the_pair_loss_reads_only_the_labelled_frame_of_each_window():
    labels = (torch.arange(16) >= 8).byte().expand(2, 16, 16)
    attention = torch.full((2, 3, 2, 16, 16), 0.5)
    attention[0, 1] = torch.stack([1 - labels[0], labels[0]])
    attention.requires_grad_()
    batch = SvgBatch(torch.zeros(2, 3, 3, 16, 16), None, None, torch.tensor([1, -1]), labels)
    config = SlotPairLossConfig(weight=1, pair_count=20_000, near_fraction=0)
    with seed_global_generators(0):
        loss = compute_slot_pair_loss([Slots(None, attention.flatten(0, 1))], batch, config)
    loss.backward()
    # Half of the pairs in one of the two windows lie on different objects, at a distance of one.
    assert loss.item() == pytest.approx(-0.25, abs=0.02)
    assert attention.grad.flatten(2).any(2).tolist() == [[False, True, False], [False] * 3]


@pytest.mark.parametrize(("area_exponent", "expected"), [(1, 1 / 9), (0.5, 0.2612), (0, 0.5)])
def test_balanced_pairs_sample_a_segment_by_a_power_of_its_area(area_exponent, expected):
    labels = torch.zeros(1, 6, 12, dtype=torch.uint8)
    labels[0, 1:3, 7:11] = 200
    with seed_global_generators(0):
        positions = sample_balanced_pair_positions(labels, 10_000, area_exponent)
    x, y = ((positions + 1) / 2 * torch.tensor([12, 6])).long().unbind(-1)
    assert (labels[0, y, x] == 200).float().mean() == pytest.approx(expected, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "model_settings"),
    [
        ("quick-video", {"model.widths": [16] * 3}),
        ("scenes/svg-lp", {"model.width": 8, "model.lstm_hidden_dim": 16, "train.batch_size": 8}),
    ],
)
def test_a_model_learns_the_direction_of_motion(recipe, model_settings, tmp_path):
    settings = {"image_size": 16, "context": 2, "future": 2, "lpips": None} | model_settings
    data = write_moving_squares(tmp_path / "data")
    scores = slotseg.train(recipe, data, tmp_path / "run", steps=150, settings=settings)
    assert np.mean(scores.last_frame["ssim"]) < 0.6 and scores.ssim > 0.85


@pytest.mark.slow
def test_object_slots_train_on_the_default_models_masks(tmp_path):
    write_video(tmp_path / "clip.mp4", [scene.image for scene in generate_clip(5, 0, 64, 4)])
    settings = build_toy_settings("scenes/object-slots") | {"train.steps": 30, "image_size": 64}
    slotseg.train("scenes/object-slots", tmp_path / "clip.mp4", tmp_path / "run", settings=settings)
    losses = [row["pairs"] for row in Run(tmp_path / "run").read_metrics()]
    assert losses[-1] < min(losses[0], -0.01)


@pytest.mark.slow
def test_a_run_refuses_to_resume_on_a_changed_clip(tmp_path):
    frames, path = [scene.image for scene in generate_clip(5, 0, 32, 4)], tmp_path / "clip.mp4"
    settings = build_toy_settings("quick-video")
    write_video(path, frames)
    slotseg.train("quick-video", path, tmp_path / "run", settings=settings)
    write_video(path, frames[::-1])
    with pytest.raises(slotseg.SlotsegError, match="other images"):
        slotseg.train("quick-video", path, tmp_path / "run", settings=settings)

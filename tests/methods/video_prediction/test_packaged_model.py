"""The packaged `video-scenes` model keeps its quality."""

import numpy as np
import pytest

import slotseg
from slotseg.pretrained import PRETRAINED_DIRECTORY
from slotseg.synthetic.scenes.motion import generate_clip

pytestmark = pytest.mark.slow

NAME = "video-scenes"
TRAINING_SEED = 11
UNSEEN_SEED = 21


def test_the_package_has_at_most_15_megabytes():
    paths = (PRETRAINED_DIRECTORY / NAME).rglob("*")
    assert sum(path.stat().st_size for path in paths if path.is_file()) <= 15e6


def test_the_best_of_20_samples_beats_the_last_frame(tmp_path):
    clips = slotseg.scenes(tmp_path, count=8, size=96, frames=15, seed=UNSEEN_SEED)
    scores = slotseg.eval(NAME, clips, samples=20, settings={"lpips": None})
    assert np.mean(scores.best["ssim"]) > np.mean(scores.last_frame["ssim"]) + 0.015


def test_its_training_clips_are_not_scored(tmp_path):
    clips = slotseg.scenes(tmp_path, count=1, size=64, frames=15, seed=TRAINING_SEED)
    with pytest.raises(slotseg.SlotsegError, match="train"):
        slotseg.eval(NAME, clips, settings={"lpips": None})


def test_samples_differ_and_stay_sharp():
    context = [scene.image for scene in generate_clip(UNSEEN_SEED, 0, 64, 5)]
    last_frames = slotseg.load(NAME).predict(context, sample_count=4).frames[:, -1].astype(float)
    assert np.sqrt(np.square(last_frames[1:] - last_frames[0]).mean((1, 2, 3))).min() > 5
    edge_strength = np.abs(np.diff(last_frames, axis=2)).mean()
    assert edge_strength > 0.85 * np.abs(np.diff(context[-1].astype(float), axis=1)).mean()

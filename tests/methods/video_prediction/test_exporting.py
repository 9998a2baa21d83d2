"""Video predictors as ONNX files."""

import numpy as np
import pytest

import slotseg
from slotseg.synthetic.scenes.motion import generate_clip
from tests.helpers.settings import build_toy_settings

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow


def generate_frames(size, frame_count):
    return np.stack([scene.image for scene in generate_clip(7, 1, size, frame_count)])


def export_and_open(run, directory, **options):
    return onnxruntime.InferenceSession(slotseg.export(run, directory / "model.onnx", **options))


def test_the_noise_input_moves_the_arm_and_leaves_the_floor(tmp_path):
    session = export_and_open("video-scenes", tmp_path, settings={"future": 2})
    context = generate_frames(64, 5).transpose(0, 3, 1, 2)[None]
    left, right = (
        session.run(["frames"], {"context": context, "noise": np.full((1, 6, 10), value, "f")})[0]
        for value in (-1.5, 1.5)
    )
    assert left.shape == (1, 2, 3, 64, 64)
    assert np.abs(left - right).max() > 0.3
    assert np.median(np.abs(left - context[:, -1:] / 255)) < 0.01


def test_a_deterministic_model_has_no_noise_input(tmp_path):
    settings = build_toy_settings("quick-video") | {"whole_frames": None}
    run = tmp_path / "run"
    slotseg.train("quick-video", [generate_frames(32, 8)], run, settings=settings)
    predictor = slotseg.load(run)
    context = generate_frames(predictor.config.model.image_size, predictor.config.model.context)
    inputs = {"context": context.transpose(0, 3, 1, 2)[None]}
    (frames,) = export_and_open(run, tmp_path).run(["frames"], inputs)
    expected = predictor.predict(context).frames.transpose(0, 1, 4, 2, 3)
    assert np.abs(255 * frames - expected).max() < 1.01

"""`train`, `eval`, `predict`, `load` and `report` on clips."""

import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import structural_similarity

import slotseg
from slotseg.core.types import to_image_tensor
from slotseg.methods.video_prediction.predictor import FramePredictor
from slotseg.synthetic.scenes.motion import generate_clip
from tests.helpers.paths import STORED_RUNS
from tests.helpers.settings import build_toy_settings
from tests.helpers.video import write_video

pytestmark = pytest.mark.slow

# The second name holds characters that are special in Matplotlib's labels.
FLOW, SVG = "flow", "$svg_"
RECIPES = {FLOW: "quick-video", SVG: "scenes/perceptual-slots"}
FRAMES = [scene.image for scene in generate_clip(5, 0, 32, 4)]


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    directory = tmp_path_factory.mktemp("video-runs")
    for name, recipe in RECIPES.items():
        settings = build_toy_settings(recipe) | {"train.steps": 20}
        slotseg.train(recipe, clips, directory / name, settings=settings)
    return directory


def compute_expected_ssim(first, second):
    return structural_similarity(
        first, second, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )


@pytest.mark.parametrize("name", RECIPES)
def test_predictions_do_not_depend_on_the_future_frames(runs, name, tmp_path, monkeypatch):
    predictions, sample_futures = [], FramePredictor.sample_futures

    def record_futures(*arguments, **options):
        predictions.append(sample_futures(*arguments, **options))
        return predictions[-1]

    monkeypatch.setattr(FramePredictor, "sample_futures", record_futures)
    scores = []
    for index, future in enumerate([FRAMES[2:], [255 - frame for frame in FRAMES[2:]]]):
        write_video(tmp_path / f"{index}.mp4", FRAMES[:2] + future)
        scores.append(slotseg.eval(runs / name, tmp_path / f"{index}.mp4", samples=1).ssim)
    count = len(predictions) // 2
    assert count and all(map(torch.equal, predictions[:count], predictions[count:]))
    assert scores[0] != scores[1]


def test_eval_scores_the_frames_that_predict_writes(runs, tmp_path):
    write_video(tmp_path / "clip.mp4", FRAMES)
    slotseg.predict(runs / FLOW, FRAMES[:2], tmp_path / "out")
    written = [np.array(Image.open(tmp_path / f"out/frames/{step}.png")) for step in range(2)]
    scores = slotseg.eval(runs / FLOW, tmp_path / "clip.mp4")
    for curves, frames in (scores.mean, written), (scores.last_frame, [FRAMES[1]] * 2):
        expected = list(map(compute_expected_ssim, frames, FRAMES[2:]))
        assert curves["ssim"] == pytest.approx(expected, abs=1e-4)
    assert scores.best == scores.mean and scores.samples == 1


def test_eval_reports_the_mean_and_the_best_sample(runs, tmp_path, monkeypatch):
    write_video(tmp_path / "clip.mp4", FRAMES)
    futures = [FRAMES[2], 255 - FRAMES[3]], [FRAMES[2] // 2, FRAMES[3]]
    stub = mock.Mock(return_value=to_image_tensor(np.array(futures)))
    monkeypatch.setattr(FramePredictor, "sample_futures", stub)
    scores = slotseg.eval(runs / SVG, tmp_path / "clip.mp4")
    first, second = (list(map(compute_expected_ssim, future, FRAMES[2:])) for future in futures)
    assert scores.best["ssim"] == pytest.approx(second, abs=1e-4)
    assert scores.mean["ssim"] == pytest.approx(np.mean([first, second], 0), abs=1e-4)
    assert 0 in scores.best["lpips"] and max(scores.best["lpips"]) > 0.01


def test_eval_excludes_the_training_clips(run_command, runs, clips):
    status, output, errors = run_command("eval", runs / FLOW, clips, "--json")
    assert status == 0 and "Left out 18 windows" in errors
    assert json.loads(output) == json.loads((runs / FLOW / "records/evaluation.json").read_text())
    training_clip = clips / "videos/000000.mp4"
    assert "Nothing is left to score" in run_command("eval", runs / FLOW, training_clip)[2]
    assert slotseg.eval(runs / FLOW, training_clip, include_training=True).windows == 2


@pytest.mark.parametrize(("start", "stop"), [(1, 8), (0, 2), (5, 8), (7, 8)])
def test_eval_excludes_windows_that_overlap_a_training_clip(runs, tmp_path, start, stop):
    excerpt = [scene.image for scene in generate_clip(0, 0, 32, 8)][start:stop]
    padding = FRAMES[: -len(excerpt) % 4]
    frames = padding + excerpt if start == 0 else excerpt + padding
    write_video(tmp_path / "clip.mp4", frames + FRAMES)
    assert slotseg.eval(runs / FLOW, tmp_path / "clip.mp4", settings={"lpips": None}).windows == 1


@pytest.mark.parametrize("split", ["val2017", "test_set"])
def test_clips_under_a_validation_directory_are_not_trained_on(tmp_path, split):
    for directory, seed in ("train", 1), (split, 2), (split, 3):
        (tmp_path / "data" / directory).mkdir(parents=True, exist_ok=True)
        frames = [scene.image for scene in generate_clip(seed, 0, 32, 4)]
        write_video(tmp_path / "data" / directory / f"{seed}.mp4", frames)
    settings = build_toy_settings("quick-video") | {"lpips": None}
    scores = slotseg.train("quick-video", tmp_path / "data", tmp_path / "run", settings=settings)
    assert scores.clips == 2


def test_eval_plots_the_curves_and_keeps_foreign_files(run_command, runs, clips, tmp_path):
    for _ in range(2):
        output = run_command("eval", runs / SVG, clips, "--plot", tmp_path / "plot.png")[1]
        assert "best of 2" in output and "t+2" in output and "SVG_SSIM" in output
    assert Image.open(tmp_path / "plot.png").width > 500
    Image.fromarray(FRAMES[0]).save(tmp_path / "photo.png")
    errors = run_command("eval", runs / FLOW, clips, "--plot", tmp_path / "photo.png")[2]
    assert "not an earlier plot" in errors


def test_predict_writes_samples_and_replaces_only_its_own_files(run_command, runs, clips, tmp_path):
    run, clip = runs / SVG, clips / "videos/000000.mp4"
    command = "predict", run, clip, "--out", tmp_path
    assert run_command(*command, "--samples", 3, "--frames", 5)[0] == 0
    futures = slotseg.predict(run, clip, samples=3, frames=5)
    assert np.array_equal(Image.open(tmp_path / "samples/2/4.png"), futures[2, 4])
    assert (futures[0] != futures[1]).any() and Image.open(tmp_path / "animation.gif").n_frames > 2
    Image.fromarray(futures[0, 0]).save(tmp_path / "frames/9.png")
    assert "--overwrite" in run_command(*command)[2]
    assert run_command(*command, "--overwrite")[0] == run_command(*command)[0] == 0
    assert run_command("predict", run, tmp_path / "frames", "--out", tmp_path)[0] == 1
    assert sorted(path.name for path in tmp_path.glob("**/*.png")) == ["0.png", "1.png", "9.png"]
    assert "did not write it" in run_command(*command, "--frames", 10, "--overwrite")[2]


def test_predict_reads_the_end_of_every_form_of_clip(runs, tmp_path):
    write_video(tmp_path / "clip.mp4", FRAMES)
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(FRAMES, start=7):
        Image.fromarray(frame).save(tmp_path / f"frames/f{index}.png")
    expected = slotseg.predict(runs / FLOW, np.stack(FRAMES[2:]))
    for clip in "clip.mp4", "frames", "frames":
        futures = slotseg.predict(runs / FLOW, tmp_path / clip, tmp_path / "frames/out")
        assert np.array_equal(futures, expected)


@pytest.mark.parametrize("shape", [(45, 130), (101, 37), (9, 12), (400, 500)])
@pytest.mark.parametrize("name", RECIPES)
def test_predicted_frames_keep_the_size_and_alignment_of_the_input(runs, name, shape, monkeypatch):
    def predict_white_corner(_, context, frame_count, *seed_key):
        frames = to_image_tensor(context[:, -1:]).repeat(1, frame_count, 1, 1, 1)
        frames[0, :, :, :10, :10] = 255
        return frames

    image = np.random.default_rng(0).integers(0, 100, (*shape, 3), np.uint8)
    predictor = slotseg.load(runs / name)
    assert predictor.predict([image] * 2).frames.shape == (1, 2, *shape, 3)
    monkeypatch.setattr(FramePredictor, "sample_futures", predict_white_corner)
    last_frame = predictor.predict([image] * 2).frames[0, -1]
    assert last_frame[0, 0].min() > 120 and np.array_equal(last_frame[-1], image[-1])


@pytest.mark.parametrize("name", RECIPES)
def test_a_loaded_predictor_equals_predict_and_survives_pickling(runs, name):
    predictor = pickle.loads(pickle.dumps(slotseg.load(runs / name)))
    result = predictor.predict(FRAMES, frame_count=3, sample_count=2, seed=4)
    assert result.frames.shape == (2, 3, 32, 32, 3) and result.labels is None
    assert np.array_equal(result.frames[:1], slotseg.predict(runs / name, FRAMES, frames=3, seed=4))
    assert np.array_equal(*result.frames) == (name == FLOW)
    assert isinstance(predictor.module, torch.nn.Module)


def test_predicted_masks_move_with_the_frames_under_the_trackers_ids(monkeypatch):
    scenes = list(generate_clip(5, 1, 96, 8))
    frames = np.stack([scene.image for scene in scenes])
    monkeypatch.setattr(FramePredictor, "predict_frames", mock.Mock(return_value=frames[2:]))
    predictor = slotseg.load(STORED_RUNS / "quick-video")
    result = predictor.predict(frames[:2], frame_count=6, with_masks=True)
    tracker = slotseg.load(settings={"key_frame_interval": 1}).tracker()
    expected = [tracker.update(frame).labels for frame in frames[:2]]
    assert np.array_equal(result.context_labels, expected)
    assert result.labels.shape == (1, 6, 96, 96)
    arm_before, arm_after = (scenes[index].mask == len(scenes[0].objects) for index in (1, -1))
    last_labels = result.context_labels[-1]
    arm_id = np.bincount(last_labels[arm_before & (last_labels > 0)]).argmax()
    assert arm_after[result.labels[0, -1] == arm_id].mean() > 0.8
    assert arm_after[last_labels == arm_id].mean() < 0.6


def test_a_loaded_predictor_names_the_invalid_argument(runs):
    predictor = slotseg.load(runs / FLOW)
    with pytest.raises(slotseg.SlotsegError, match=r"`sample_count` must be .* 1 to 100, not 0"):
        predictor.predict(FRAMES, sample_count=0)
    with pytest.raises(slotseg.SlotsegError, match=r"`frame_count` must be .* not 2\.5"):
        predictor.predict(FRAMES, frame_count=2.5)
    with pytest.raises(slotseg.SlotsegError, match=r"48\.0 GB, and the limit is 4 GB"):
        predictor.predict(np.zeros((2, 400, 400, 3), np.uint8), 1000, 100)
    with pytest.raises(slotseg.SlotsegError, match="`conf` does not apply"):
        slotseg.load(runs / FLOW, conf=0.5)


def test_invalid_inputs_give_clear_messages(run_command, runs, clips, tmp_path):
    write_video(tmp_path / "short.mp4", FRAMES[:1])
    write_video(tmp_path / "cut.mp4", FRAMES * 5)
    content = (tmp_path / "cut.mp4").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(content[: len(content) // 2])
    (tmp_path / "text.mp4").write_text("not a video")
    run, out = runs / FLOW, ("--out", tmp_path / "out")
    for arguments, message in [
        (("predict", run, tmp_path / "short.mp4", *out), "it has 1 of the 2 frames"),
        (("predict", run, tmp_path / "cut.mp4", *out), "cut.mp4 cannot be read: it is truncated"),
        (("predict", run, tmp_path / "text.mp4", *out), "the video is corrupt"),
        (("predict", run, clips, *out), "holds 10 clips"),
        (("predict", run, clips, *out, "--frames", 0), "--frames must be an integer from 1 to"),
        (("predict", "shipped", tmp_path / "short.mp4", *out), "shipped does not predict frames"),
        (("eval", run, tmp_path), "cut.mp4 cannot be read"),
        (("train", "quick-video", tmp_path, *out), "No clip is readable and has 15 frames"),
        (("segment", clips, "--model", run, *out), "has no masks to give"),
    ]:
        status, _, errors = run_command(*arguments)
        assert status == 1 and message in errors, errors
    assert not list(tmp_path.glob("out/[!.]*"))


def test_the_report_shows_the_curves_and_the_slots_of_each_layer(runs, tmp_path):
    page = slotseg.report(*(runs / name for name in RECIPES), out=tmp_path / "page.html")
    text = page.read_text("utf-8")
    scores = json.loads((runs / FLOW / "records/evaluation.json").read_text())
    assert f"{scores['ssim']:.4f}" in text and text.count("Solid lines are the mean") == 1
    for layer in "relu1_2", "relu2_2", "relu3_3", "relu4_3":
        assert f"{SVG} {layer}" in text

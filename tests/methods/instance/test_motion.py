"""Training a detector on the video of a fixed camera."""

import numpy as np
import pytest
from scipy import ndimage

import slotseg
from slotseg.core.types import IGNORED
from slotseg.io.sources import Source
from slotseg.methods.instance.motion.blobs import label_moving_objects
from slotseg.methods.instance.motion.dataset import read_motion_dataset
from slotseg.methods.model_digest import compute_model_digest
from slotseg.runs.run import Run
from slotseg.tracking.registration import make_thumbnail, register_images
from tests.helpers.settings import build_toy_settings
from tests.helpers.streets import (
    SHAPE,
    draw_figures,
    generate_background,
    generate_street_frames,
    get_figure_positions,
)
from tests.helpers.toy_scenes import generate_scenes, write_examples
from tests.helpers.video import write_video

SETTINGS = build_toy_settings("adapt") | {
    "detector.widths": [8, 12, 16, 16],
    "motion.train.steps": 130,
    "motion.train.batch_size": 4,
}


@pytest.fixture(scope="module")
def street_directory(tmp_path_factory):
    """A clip with its ground truth, and a motion run on it in `run`."""
    directory = tmp_path_factory.mktemp("street")
    write_video(directory / "street.mp4", list(generate_street_frames()))
    rows = [
        (frame_index + 1, track_id, x + 1, y + 1, 8, 18)
        for frame_index in range(40)
        for track_id, (x, y) in enumerate(get_figure_positions(frame_index), 1)
    ]
    np.savetxt(directory / "gt.txt", rows, "%d", ",")
    slotseg.discover(directory / "street.mp4", directory / "run", moving=True, settings=SETTINGS)
    return directory


def generate_clip(background_seed):
    background = generate_background(background_seed)
    return np.stack([draw_figures(background, get_figure_positions(index)) for index in range(40)])


@pytest.mark.parametrize("seed", range(4))
def test_registration_is_robust_to_illumination_and_occlusion(seed):
    x, y = np.random.default_rng(seed).uniform(-5, 5, 2)
    shifted = ndimage.shift(generate_background(seed), (y, x, 0), order=1, mode="nearest")
    frame = (0.7 * draw_figures(shifted, get_figure_positions(seed))).astype(np.uint8)
    matrix = register_images(make_thumbnail(generate_background(seed)), make_thumbnail(frame))
    assert matrix[:2, 2] * SHAPE[::-1] / 2 == pytest.approx([x, y], abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("disturbance", [{}, {"shake": 3}, {"dusk": 0.5}])
def test_only_the_moving_figures_are_labelled(disturbance):
    dataset = read_motion_dataset(Source([np.stack(list(generate_street_frames(**disturbance)))]))
    masks = [observation.crop_object(dataset.frames)[1] for observation in dataset.observations]
    assert len(masks) > 90
    assert np.abs(np.array([mask.shape for mask in masks]) - (18, 8)).max() <= 3


@pytest.mark.slow
def test_a_panning_camera_is_reported_and_gives_no_frames():
    panorama = generate_background(margin=60)
    clip = np.stack([panorama[:120, 3 * step : 3 * step + 160] for step in range(30)])
    dataset = read_motion_dataset(Source([clip]))
    assert dataset.moving_camera_clips == ["000000"]
    assert not dataset.frames


@pytest.mark.slow
def test_slow_objects_prevent_a_background_estimate():
    positions = [np.add(get_figure_positions(0), step // 3) for step in range(40)]
    frames = [draw_figures(generate_background(), corners) for corners in positions]
    assert not read_motion_dataset(Source([np.stack(frames)])).scenes


def test_groups_and_stationary_blobs_are_ignored():
    frames = []
    for step in range(20):
        mask = np.zeros((40, 90), bool)
        mask[2:12, 70:80] = True
        # Two objects move together until the second one stops at step 9.
        for left in 10 + 3 * step, 2 + 3 * min(step, 9):
            mask[20:30, left : left + 8] = True
        frames.append(ndimage.label(mask)[0].astype(np.int16))
    label_maps = label_moving_objects(frames, 10)
    assert all(labels[5, 75] == IGNORED for labels in label_maps)
    assert label_maps[4][25, 25] == IGNORED
    assert label_maps[16][25, 60] > 0


@pytest.mark.slow
def test_discover_tracks_the_figures_and_eval_scores_its_rows(street_directory):
    run_directory = street_directory / "run"
    with pytest.raises(slotseg.SlotsegError, match="trained on its 1 sequence"):
        slotseg.eval(run_directory, street_directory)
    scores = slotseg.eval(run_directory, street_directory, include_training=True)
    assert scores.mota > 85
    assert scores.idf1 > 85
    rows = np.loadtxt(run_directory / "tracks/street.txt", delimiter=",")
    assert len(rows) == 120 - scores.misses + scores.false_positives
    assert "Stage motion, losses" in (run_directory / "report.html").read_text("utf-8")
    assert not Run(run_directory).read_metrics()


@pytest.mark.slow
def test_the_detector_separates_touching_figures_in_a_single_image(street_directory):
    model = slotseg.load(street_directory / "run", conf=0.25)
    result = model(draw_figures(generate_background(margin=8)[8:-8, 8:-8], [(60, 50), (68, 58)]))
    assert len({result.labels[57, 63], result.labels[69, 72], result.background}) == 3


@pytest.mark.slow
def test_unknown_scenes_use_the_instance_model(street_directory):
    image = draw_figures(generate_background(5), get_figure_positions(0))
    settings = {
        key: SETTINGS[key] for key in ("teacher.patches", "scale.max_patches", "views.fast")
    }
    expected = slotseg.load(settings=settings)(image).labels
    assert np.array_equal(slotseg.load(street_directory / "run")(image).labels, expected)


@pytest.mark.slow
def test_finetuning_on_example_photos_keeps_the_detector(street_directory, tmp_path):
    write_examples(tmp_path / "examples", generate_scenes(["car"], 1), {"car": "car"})
    slotseg.finetune(tmp_path / "examples", tmp_path / "run", model=street_directory / "run")
    stage = Run(tmp_path / "run").get_stage("motion")
    original_stage = Run(street_directory / "run").get_stage("motion")
    assert compute_model_digest(stage) == compute_model_digest(original_stage)
    assert stage.read_tensors("cameras")


@pytest.mark.slow
def test_export_of_a_motion_run_is_refused(street_directory, tmp_path):
    with pytest.raises(slotseg.SlotsegError, match=r"cannot be exported.*motion detector"):
        slotseg.export(street_directory / "run", tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()

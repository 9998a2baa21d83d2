"""`discover`: when it trains, and what its runs give."""

import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage

import slotseg
from slotseg.backbones.vit import VitBackbone
from slotseg.evaluation.segmentation import score_image
from slotseg.methods.instance.training.shared_scale import SCALE_CHOICE, ScaleChoice
from slotseg.methods.model_digest import MOTION_STAGE
from slotseg.runs.run import Run
from slotseg.synthetic.scenes.render import generate_scene
from slotseg.training import loop
from slotseg.training.trainer import BUDGET_STEPS
from tests.helpers.blobs import (
    BlobsConfig,
    BlobsMethod,
    generate_blobs,
    read_directory,
    write_blobs,
)
from tests.helpers.settings import SMALL_SETTINGS
from tests.helpers.video import write_video

discover_blobs = partial(slotseg.discover, recipe="blobs")
discover_quick = partial(slotseg.discover, recipe="quick")


@pytest.fixture
def photos(blob_run, tmp_path):
    return write_blobs(tmp_path / "photos", range(5))


def test_inference_options_reuse_the_weights(photos, tmp_path):
    out = tmp_path / "run"
    proposal_counts = [
        len(discover_blobs(photos, out, **options)[0].proposals)
        for options in ({"conf": 0.01}, {"quality": "best", "slots": 3, "size": 9}, {"conf": 0.01})
    ]
    assert proposal_counts == [2, 0, 2]
    assert BlobsMethod.trained == [out]


@pytest.mark.parametrize("previous_options", [{"size": 9, "slots": 3}, {"moving": True}])
def test_run_does_not_depend_on_the_previous_options(blob_run, tmp_path, previous_options):
    clip = tmp_path / "clip.mp4"
    write_video(clip, [generate_blobs(0)] * 3)
    discover_blobs(clip, tmp_path / "reused", **previous_options)
    for name in "reused", "expected":
        assert len(discover_blobs(clip, tmp_path / name)[0].objects) == 3
    actual, expected = read_directory(tmp_path / "reused"), read_directory(tmp_path / "expected")
    assert [name for name in actual | expected if actual.get(name) != expected.get(name)] == []


def test_other_training_settings_or_images_require_overwrite(photos, tmp_path):
    out = tmp_path / "run"
    discover_blobs(photos, out)
    with pytest.raises(slotseg.SlotsegError, match=r"seed=0, not 1.*overwrite=True"):
        discover_blobs(photos, out, seed=1)
    with pytest.raises(slotseg.SlotsegError, match="other images"):
        discover_blobs(photos / "0.png", out)
    with pytest.raises(slotseg.SlotsegError, match=r"other (images|data).*overwrite=True"):
        discover_blobs(write_blobs(photos, [5]), out)
    assert BlobsMethod.trained == [out]
    assert len(discover_blobs(photos, out, seed=1, overwrite=True)) == 6
    assert BlobsMethod.trained == [out, out]
    assert Run(out).read_settings()["training"]["seed"] == 1


def test_chosen_scale_is_reported(run_command, photos, tmp_path):
    out = tmp_path / "run"
    discover_blobs(photos, out)
    Run(out).save_record(SCALE_CHOICE, ScaleChoice(diameter=23.6))
    errors = run_command("discover", photos, "--recipe=blobs", "--out", out)[2]
    assert "objects of about 24 px" in errors
    assert "objects of about 24 px" in (out / "report.html").read_text("utf-8")


def test_closing_line_says_that_a_motion_run_holds_scene_images(run_command, photos, tmp_path):
    arguments = "discover", photos, "--recipe=blobs", "--out", tmp_path / "run"
    assert "scene" not in run_command(*arguments)[1].splitlines()[-1].partition("Masks")[0]
    Run(tmp_path / "run").get_stage(MOTION_STAGE).start(BlobsConfig(), "")
    assert "holds images of the camera's scene" in run_command(*arguments)[1].splitlines()[-1]


@pytest.mark.slow
def test_quick_recipe_learns_from_ten_images(trained_run, scenes):
    directory, results = trained_run
    assert (len(results), results.warnings) == (10, [])
    scores = [
        score_image(np.array(Image.open(scenes / "masks" / result.path.name)), result.labels)
        for result in results
    ]
    assert np.mean([score.fg_ari for score in scores]) > 55
    assert np.mean([score.mbo for score in scores]) > 35
    rows = Run(directory).get_stage("predictor").read_metrics()
    validation_losses = [row["held_out"] for row in rows if "held_out" in row]
    assert min(validation_losses[1:]) < validation_losses[0]


@pytest.mark.slow
def test_quick_recipe_learns_from_one_image(tmp_path):
    scene = generate_scene(0, 1, 192)
    (result,) = discover_quick(scene.image, tmp_path, slots=11)
    scores = score_image(scene.mask, result.labels)
    assert scores.fg_ari > 55
    assert scores.mbo > 35


@pytest.mark.slow
def test_step_count_is_limited_by_the_epoch_count(scenes, tmp_path):
    discover_quick(sorted(scenes.glob("images/*"))[:4], tmp_path, settings={"teacher.patches": 144})
    assert Run(tmp_path).read_metrics()[-1]["step"] == 40 * 4 // 8


@pytest.mark.slow
def test_blank_image_trains(tmp_path):
    (result,) = discover_quick(np.zeros((5, 5), np.uint8), tmp_path, settings=SMALL_SETTINGS)
    assert result.labels.shape == (5, 5)
    assert result.labels.min() == 0


@pytest.mark.slow
def test_slot_model_exports_every_slot_but_the_background(trained_run):
    directory, results = trained_run
    coco = COCO(directory / "annotations.json")
    for image, result in zip(coco.dataset["images"], results, strict=True):
        labels = np.array(Image.open(directory / image["mask_file"]))
        assert np.array_equal(labels, result.labels)
        border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
        assert np.bincount(border).argmax() == 0
        annotations = coco.imgToAnns[image["id"]]
        assert np.array_equal(list(map(coco.annToMask, annotations)), result.masks[1:])
        areas = [annotation["area"] for annotation in annotations]
        assert areas == sorted(areas, reverse=True)


@pytest.mark.slow
def test_masks_depend_on_neither_batch_nor_cache_nor_input_type(
    trained_run, scenes, tmp_path, monkeypatch
):
    directory, expected = trained_run
    monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path))
    path = scenes / "images/000003.png"
    inputs = [path, np.zeros((9, 40, 3), np.uint8), Image.open(path), np.array(Image.open(path))]
    results = slotseg.segment(inputs, model=shutil.copytree(directory, tmp_path / "copy"))
    for index in 0, 2, 3:
        assert np.array_equal(results[index].labels, expected[3].labels)


@pytest.mark.slow
def test_slot_model_accepts_any_image_shape_and_slot_count(trained_run):
    shapes = [(1, 1), (3, 2000), (700, 90), (333, 517)]
    scene = Image.fromarray(generate_scene(0, 0, 128).image)
    images = [scene.resize(shape[::-1]) for shape in shapes]
    results = slotseg.segment(images, model=trained_run[0], slots=3)
    assert [result.labels.shape for result in results] == shapes
    assert all(set(np.unique(result.labels)) <= {0, 1, 2} for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--conf=0.3", "--size=20"])
def test_option_that_a_slot_model_lacks_is_named(
    run_command, trained_run, scenes, tmp_path, option
):
    for arguments in (
        ("segment", scenes, "--model", trained_run[0], "--out", tmp_path),
        ("discover", scenes, "--recipe=quick", "--out", tmp_path),
        ("eval", trained_run[0], scenes),
    ):
        errors = run_command(*arguments, option)[2]
        assert f"Error: {option.partition('=')[0]} is for the shipped model" in errors


@pytest.mark.slow
def test_summary_scores_match_eval(trained_run, tmp_path):
    dataset = slotseg.scenes(tmp_path, count=3, size=128, seed=1)
    expected = slotseg.eval(trained_run[0], dataset, protocol="whole-image")
    actual = slotseg.segment(dataset, model=trained_run[0]).scores
    assert actual.images == 3
    assert actual[:6] == expected[:6]


@pytest.mark.slow
def test_interrupted_training_resumes_exactly_and_reuses_features(
    trained_run, scenes, tmp_path, monkeypatch
):
    original_step = loop.TrainingSession.step
    original_forward = VitBackbone.forward
    call_counts = {"step": 0, "forward": 0}

    def step_or_interrupt(self):
        call_counts["step"] += 1
        if call_counts["step"] in (7, 33):
            raise KeyboardInterrupt
        return original_step(self)

    def count_forward(*arguments):
        call_counts["forward"] += 1
        return original_forward(*arguments)

    monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop.TrainingSession, "step", step_or_interrupt)
    monkeypatch.setattr(VitBackbone, "forward", count_forward)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            discover_quick(scenes, tmp_path / "run", slots=11, settings=SMALL_SETTINGS)
    discover_quick(scenes, tmp_path / "run", slots=11, settings=SMALL_SETTINGS)
    assert call_counts == {"step": 42, "forward": 10}
    for name in "weights.safetensors", "annotations.json":
        assert (tmp_path / "run" / name).read_bytes() == (trained_run[0] / name).read_bytes()


@pytest.mark.slow
def test_time_budget_is_stored_as_a_step_count(scenes, tmp_path):
    discover_quick(scenes, tmp_path, minutes=0.01, settings=SMALL_SETTINGS)
    for run, max_steps in (Run(tmp_path), 50), (Run(tmp_path).get_stage("predictor"), 68):
        assert run.read_metrics()[-1]["step"] == min(run.read_record(BUDGET_STEPS), max_steps)


@pytest.mark.slow
def test_output_directory_may_be_inside_the_input(tmp_path):
    frames = [generate_scene(0, index, 64).image[:48].copy() for index in range(4)]
    write_video(tmp_path / "clip.mp4", frames)
    settings = SMALL_SETTINGS | {"max_images": 3}
    for _ in range(2):
        results = discover_quick(tmp_path, tmp_path / "out", settings=settings)
        assert [result.name for result in results] == [f"clip.mp4/00000{i}" for i in range(4)]
    assert Image.open(tmp_path / "out/masks/clip/000003.png").size == (64, 48)


@pytest.mark.slow
def test_report_is_self_contained_and_escapes_file_names(trained_run, scenes, tmp_path):
    photos = tmp_path / "in"
    photos.mkdir()
    for index in range(60):
        shutil.copy(scenes / "images/000000.png", photos / f"<script>{index}.png")
    (photos / "<b>.jpg").write_text("corrupt")
    slotseg.segment(photos, tmp_path / "out", model=trained_run[0])
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert all(f"\\u003cscript\\u003e{index}.png" in page for index in range(60))
    assert "&lt;b&gt;.jpg" in page
    assert page.count("<script") == 2  # The JSON data and the code.
    assert len(page) < 2_000_000
    assert page.count("src=") == page.count('src="data:')
    assert all(
        f"Chart: {title}" in page
        for title in ("Stage predictor, losses", "Final stage, pair scores", "Final stage, losses")
    )


def test_scores_exclude_or_declare_training_images(run_command, blob_run, tmp_path):
    def write_dataset(indices):
        write_blobs(tmp_path / "data/images", indices)
        (tmp_path / "data/masks").mkdir(exist_ok=True)
        for index in indices:
            labels, _ = ndimage.label(generate_blobs([0, index]).any(2))
            Image.fromarray(labels.astype(np.uint8)).save(tmp_path / f"data/masks/{index}.png")
        return tmp_path / "data"

    run = tmp_path / "run"
    output = run_command("discover", write_dataset(range(3)), "--recipe=blobs", "--out", run)[1]
    assert output.startswith("On the training images")
    assert slotseg.segment(tmp_path / "data", model=run).scores is None
    results = slotseg.segment(write_dataset([3, 4]), model=run)
    assert (len(results), results.scores.images, results.has_training_scores) == (5, 2, False)

"""No command destroys a user's file or an earlier result, and conflicts precede any work."""

import json
import random
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

import slotseg
from slotseg.pipeline import job
from tests.helpers.blobs import (
    BlobSegmenter,
    BlobsMethod,
    generate_blobs,
    read_directory,
    write_blobs,
)
from tests.helpers.video import write_video

discover = partial(slotseg.discover, recipe="blobs")


@pytest.fixture
def photos(tmp_path):
    return write_blobs(tmp_path / "photos", range(5))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def assert_refused(tmp_path):
    """Asserts that a call raises a matching error, runs no model and changes no file."""

    def capture_state():
        files = read_directory(tmp_path)
        files = {name: content for name, content in files.items() if not name.endswith(".lock")}
        return files, len(BlobsMethod.segmented), len(BlobsMethod.trained)

    def assert_call_refused(pattern, function, *arguments, **options):
        expected_state = capture_state()
        with pytest.raises(slotseg.SlotsegError, match=pattern):
            function(*arguments, **options)
        assert capture_state() == expected_state

    return assert_call_refused


def list_stems(directory):
    return sorted(path.stem for path in directory.rglob("*.*"))


def test_replacing_results_of_other_inputs_requires_overwrite(
    segment, assert_refused, photos, out, tmp_path
):
    segment(photos, out)
    assert_refused("other images, such as 1.png.*overwrite=True", segment, photos / "0.png", out)
    same_names = write_blobs(tmp_path / "same-names", range(5), seed=1)
    assert_refused("other images", segment, same_names, out)
    segment(shutil.copytree(photos, tmp_path / "copy"), out)
    segment(photos / "0.png", out, overwrite=True)
    assert list_stems(out / "masks") == ["0"]
    assert len(BlobsMethod.segmented) == 5


def test_replacing_results_of_other_settings_requires_overwrite(
    segment, assert_refused, photos, out, tmp_path
):
    segment(photos, out)
    assert_refused("quality='fast', not quality='best'", segment, photos, out, quality="best")
    assert_refused("conf=0.5, not conf=0.3", segment, photos, out, conf=0.3)
    assert_refused("the default `size`, not size=12", segment, photos, out, size=12)
    assert_refused("the default `kinds`, not kinds=2", segment, photos, out, kinds=2)
    assert_refused("'refine': True", segment, photos, out, settings={"refine": True})
    slotseg.train("blobs", photos, tmp_path / "run", seed=1)
    assert_refused("another model", segment, photos, out, model=tmp_path / "run")
    segment(photos, out, quality="best", overwrite=True)
    assert len(BlobsMethod.segmented) == 10


def test_command_names_the_flag_that_differs(run_command, blob_run, photos, out):
    arguments = "segment", photos, "--model", blob_run, "--out", out
    run_command(*arguments)
    status, _, errors = run_command(*arguments, "--conf", "0.7")
    assert status == 1
    assert "holds results for --conf 0.5, not --conf 0.7." in errors
    assert "--overwrite" in errors


def test_results_of_another_pipeline_version_are_never_reused(
    segment, assert_refused, photos, out, monkeypatch
):
    segment(photos, out)
    monkeypatch.setattr(job, "PIPELINE_VERSION", job.PIPELINE_VERSION + 1)
    assert_refused("another version of slotseg.*overwrite=True", segment, photos, out)
    segment(photos, out, overwrite=True)
    assert len(BlobsMethod.segmented) == 10


def test_interrupted_results_are_protected(
    run_command, blob_run, assert_refused, segment, photos, out
):
    original_predict = BlobSegmenter.predict

    def predict_one_image(self, images):
        yield next(original_predict(self, images))
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BlobSegmenter, "predict", predict_one_image)
        status, _, errors = run_command("segment", photos, "--model", blob_run, "--out", out)
    assert status == 130
    assert "Rerun the command to resume" in errors
    assert_refused("unfinished results of other images", segment, photos / "3.png", out)
    assert len(segment(photos, out)) == len(BlobsMethod.segmented) == 5


def test_default_directory_gets_a_number_on_conflict(
    run_command, blob_run, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (photos / "corrupt.jpg").write_text("not an image")
    (tmp_path / "slotseg-masks-2").write_text("user file")
    inputs = photos, photos / "0.png", photos, photos / "0.png"
    outputs = [run_command("segment", path, "--model", blob_run)[1] for path in inputs]
    assert outputs[:2] == outputs[2:]
    assert len(BlobsMethod.segmented) == 6
    assert outputs[0].startswith(
        "Segmented 5 images: 15 objects, 1 file skipped. Masks are in slotseg-masks/"
    )
    assert "1 image: 3 objects, 0 files skipped. Masks are in slotseg-masks-3/" in outputs[1]


@pytest.mark.parametrize("name", ["yolo/images", "masks", "overlays"])
def test_input_among_the_results_is_refused(segment, assert_refused, photos, out, tmp_path, name):
    write_video(photos / "clip.mp4", [generate_blobs(0)] * 2)
    segment(photos, out, yolo=True)
    (tmp_path / "link").symlink_to(out / name)
    for path in out / name, tmp_path / "link":
        assert_refused("reserved for the results", segment, path, out, overwrite=True)


@pytest.mark.parametrize("marker", [None, "segment", "[1]"])
def test_results_inside_the_input_are_not_read(segment, photos, marker):
    segment(photos, photos / "out", yolo=True)
    if marker:
        (photos / "out/.slotseg").write_text(marker)
    results = segment(photos)
    assert (len(results), results.skipped) == (5, {})


@pytest.mark.parametrize("destroy_file", [lambda path: path.write_text("corrupt"), Path.unlink])
def test_result_of_a_lost_input_is_kept(segment, assert_refused, photos, out, destroy_file):
    segment(photos, out)
    destroy_file(photos / "3.png")
    assert_refused("3.png.*overwrite=True", segment, photos, out)
    segment(photos, out, overwrite=True)
    assert list_stems(out / "masks") == ["0", "1", "2", "4"]


def test_yolo_data_set_is_updated_until_it_is_deleted(segment, photos, out):
    segment(photos, out, yolo=True)
    segment(write_blobs(photos, [5]), out)
    assert list_stems(out / "yolo/labels") == list("012345")
    shutil.rmtree(out / "yolo")
    segment(photos, out)
    assert not (out / "yolo").exists()


@pytest.mark.parametrize("name", ["yolo/data.yaml", "yolo/labels", "objects.csv", "masks/5.png"])
def test_user_file_at_an_output_path_is_refused(segment, assert_refused, photos, out, name):
    functions = [segment, discover]
    if name.startswith("masks"):
        segment(photos, out)
        functions = [segment]
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("user file")
    write_blobs(photos, [5])
    for function in functions:
        assert_refused("did not write it", function, photos, out, yolo=True, overwrite=True)


def test_overwrite_deletes_old_masks_and_keeps_user_files(segment, photos, out):
    segment(photos / "0.png", out)
    (out / "masks/2.png").write_text("user file")
    segment(photos / "1.png", out, overwrite=True)
    assert list_stems(out / "masks") == ["1", "2"]
    assert (out / "masks/2.png").read_text() == "user file"
    assert len(json.loads((out / "annotations.json").read_text())["images"]) == 1


@pytest.mark.parametrize("name", ["masks/0.png", "objects.csv", "yolo/data.yaml", "report.html"])
def test_edited_result_is_kept_despite_overwrite(segment, assert_refused, photos, out, name):
    segment(photos, out, yolo=True)
    (out / name).write_text("corrected")
    assert_refused("was edited after", segment, photos, out, overwrite=True)


def test_results_without_their_cache_file_require_overwrite(segment, assert_refused, photos, out):
    segment(photos, out)
    (out / ".slotseg-journal").unlink()
    assert_refused("no record of their inputs.*overwrite=True", segment, photos, out)
    assert len(segment(photos, out, overwrite=True)) == 5


def test_emptied_directory_accepts_other_inputs(segment, photos, out):
    segment(photos, out)
    for path in out.glob("[a-z]*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    assert len(segment(generate_blobs(0), out)) == 1


def test_swap_plan_cannot_delete_files_outside_the_directory(segment, photos, out, tmp_path):
    segment(photos, out)
    checksums = json.loads((out / ".slotseg-checksums.json").read_text())
    user_file = shutil.copy(out / "masks/0.png", tmp_path / "user.png")
    outside = dict.fromkeys([str(user_file), "masks/../../user.png"], checksums["masks/0.png"])
    (out / ".in-progress").mkdir()
    plan = {"old": checksums | outside, "new": checksums}
    (out / ".in-progress/swap.json").write_text(json.dumps(plan))
    assert len(segment(photos, out)) == 5
    assert user_file.exists()


def write_annotated_dataset(directory):
    """Writes three images with COCO annotations that differ from the model's objects."""
    write_blobs(directory / "images", range(3))
    polygon = [[0, 0, 40, 0, 40, 20, 0, 20]]
    images = [{"id": i, "file_name": f"{i}.png", "width": 48, "height": 36} for i in range(3)]
    annotations = [{"id": i, "image_id": i, "segmentation": polygon} for i in range(3)]
    content = {"images": images, "annotations": annotations}
    (directory / "instances.json").write_text(json.dumps(content))


def count_mask_files(directories):
    """Returns the multiset of label map files for each of `directories` that has results."""
    counts = {}
    for directory in directories:
        if (path := directory / "annotations.json").exists():
            images = json.loads(path.read_text())["images"]
            counts[directory] = Counter((directory / i["mask_file"]).read_bytes() for i in images)
    return counts


def evaluate_or_none(run, data):
    try:
        return slotseg.eval(run, data)
    except slotseg.SlotsegError:
        return None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_commands_on_overlapping_directories_lose_nothing(segment, blob_run, tmp_path, seed):
    rng = random.Random(seed)
    write_annotated_dataset(tmp_path / "set")
    write_blobs(tmp_path / "bare/images", range(2), seed=1)
    write_blobs(tmp_path / "bare/yolo/images", [7], seed=2)
    outputs = [tmp_path / name for name in ("set", "set/images", "bare", "bare/out", "out", "")]
    inputs = [path / name for path in outputs for name in ("", "images", "masks", "yolo/images")]
    inputs.append(tmp_path / "set/images/0.png")
    user_files = read_directory(tmp_path)
    scores = {name: evaluate_or_none(blob_run, tmp_path / name) for name in ("set", "bare")}
    report_scores = segment(tmp_path / "set").scores
    assert scores["set"].mbo < 50
    assert scores["bare"] is None

    outcomes = set()
    for _ in range(25):
        source = rng.choice([path for path in inputs if path.exists()])
        out = rng.choice(outputs)
        options = {"yolo": rng.random() < 0.5, "overwrite": rng.random() < 0.3}
        masks_before = count_mask_files(outputs)
        try:
            results = rng.choice([segment, segment, discover])(source, out, **options)
            assert results.scores in (None, report_scores)
            outcomes.add("finished")
        except slotseg.SlotsegError:
            assert count_mask_files(outputs) == masks_before
            outcomes.add("refused")
        if options["overwrite"]:
            masks_before.pop(out, None)
        masks_after = count_mask_files(outputs)
        assert all(masks_before[path] <= masks_after[path] for path in masks_before)
        assert read_directory(tmp_path).items() >= user_files.items()
        name = rng.choice(list(scores))
        assert evaluate_or_none(blob_run, tmp_path / name) == scores[name]
    assert outcomes == {"finished", "refused"}

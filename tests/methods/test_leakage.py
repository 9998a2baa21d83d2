"""Scores exclude training images, and follow the validation data."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import tifffile

import slotseg
from slotseg import SlotsegError
from slotseg.methods.leakage import hash_image, read_training_images, record_training_images
from slotseg.runs.run import Run
from tests.helpers.annotations import draw_image, draw_labels, save_image, write_split
from tests.helpers.blobs import BlobsMethod
from tests.helpers.settings import build_toy_settings
from tests.helpers.video import write_video

pytestmark = pytest.mark.usefixtures("blob_run")


def hash_as_format_1(content):
    return hashlib.sha256(content).hexdigest()[:32]


def convert_to_format_1(run_directory, data):
    """Replaces the digests with the two records that format 1 kept of its training data."""
    header = json.loads((run_directory / "config.json").read_text())
    del header["files"]
    (run_directory / "config.json").write_text(json.dumps(header | {"format": 1}))
    (run_directory / "records/training-images.json").unlink()
    records = {
        "first-image": hash_as_format_1(b"(32, 48, 3)" + draw_image(0).tobytes()),
        "data-place": hash_as_format_1(ascii(str(data.resolve())).encode()),
    }
    for name, digest in records.items():
        (run_directory / f"records/{name}.json").write_text(json.dumps(digest))


@pytest.fixture
def data(tmp_path):
    return write_split(tmp_path / "data", "masks", "", range(10))


@pytest.fixture
def run(data, tmp_path):
    """A run that was trained on the first nine images of `data`."""
    slotseg.train("blobs", data, tmp_path / "run")
    return tmp_path / "run"


def test_training_images_are_left_out_and_counted(run, data, run_command):
    status, output, errors = run_command("eval", run, data, "--json")
    assert (status, json.loads(output)["images"], json.loads(output)["excluded_images"]) == (
        0,
        1,
        9,
    )
    assert "Left out 9 images" in errors
    assert slotseg.eval(slotseg.load(run), data).excluded_images == 9


def test_training_images_are_recognized_in_another_layout_and_format(run, tmp_path):
    other = write_split(tmp_path / "other", "yolo", "val", [3, 20, 21])
    (other / "val/images/03.png").unlink()
    save_image(other / "val/images/03.bmp", draw_image(3))
    scores = slotseg.eval(run, other, split="val")
    assert (scores.images, scores.excluded_images) == (2, 1)


def test_training_scores_need_an_explicit_request(run, data):
    with pytest.raises(SlotsegError, match=r"trained on its 9 images.*include_training=True"):
        slotseg.eval(run, data, subset=":9")
    assert slotseg.eval(run, data, include_training=True).images == 10
    assert slotseg.eval(run, data, split="train").images == 9


def test_train_does_not_score_copies_of_training_images(tmp_path):
    write_split(tmp_path / "data", "coco", "train", [0, 1])
    write_split(tmp_path / "data", "coco", "val", [1, 2])
    scores = slotseg.train("blobs", tmp_path / "data", tmp_path / "run")
    assert (scores.images, scores.excluded_images) == (1, 1)


def test_one_training_frame_excludes_its_clip(run, tmp_path):
    (tmp_path / "clips/videos").mkdir(parents=True)
    for name, indices in {"a": [30, 4], "b": [31, 32]}.items():
        write_video(tmp_path / f"clips/videos/{name}.mp4", list(map(draw_image, indices)))
        for index in range(2):
            save_image(tmp_path / f"clips/masks/{name}/{index}.png", draw_labels())
    BlobsMethod.segmented.clear()
    assert slotseg.eval(run, tmp_path / "clips").excluded_images == 2
    assert BlobsMethod.segmented == ["b.mp4/000000", "b.mp4/000001"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"track": True}, {"channels": 2}])
def test_reading_options_do_not_hide_training_images(data, tmp_path, options):
    for index in range(10):
        values = draw_image(index).astype(np.uint16) * (5 + 10 * index)
        (data / f"images/{index:02}.png").unlink()
        tifffile.imwrite(data / f"images/{index:02}.tif", values)
    paths = sorted((data / "images").iterdir())[:9]
    slotseg.discover(paths, tmp_path / "run", recipe="blobs", **options)
    assert slotseg.eval(tmp_path / "run", data).excluded_images == 9


def test_derived_run_inherits_training_images(run, tmp_path):
    child = Run(tmp_path / "child")
    record_training_images(child, [draw_image(40)], parents=[Run(run)])
    expected = {hash_image(draw_image(index)) for index in [*range(9), 40]}
    assert read_training_images(child) == expected


@pytest.mark.parametrize("change", ["moved", "new-first-image", "upgraded"])
def test_format_1_run_keeps_its_protection(run, data, tmp_path, change):
    convert_to_format_1(run, data)
    if change == "moved":
        data = data.rename(tmp_path / "moved")
    elif change == "new-first-image":
        save_image(data / "images/00.png", draw_image(50))
    else:
        Run(tmp_path / "upgraded").copy_from(Run(run))
        run = tmp_path / "upgraded"
    scores = slotseg.eval(run, data)
    assert (scores.images, scores.excluded_images) == (1, 9)
    assert (
        slotseg.eval(run, write_split(tmp_path / "other", "masks", "", range(20, 30))).images == 10
    )


@pytest.mark.slow
def test_stored_scores_follow_the_validation_images(data, tmp_path, capsys):
    run, recipe = tmp_path / "run", "scenes/dinosaur"
    settings = build_toy_settings(recipe) | {"grouping.slots": 2}

    def read_report():
        return slotseg.report(run, out=tmp_path / "scores.csv").read_text()

    first = slotseg.train(recipe, data, run, settings=settings)
    messages = capsys.readouterr().err
    assert "Training ignores the labels" in messages
    assert "there are only 2 slots" in messages
    (data / "masks/09.png").touch()
    assert slotseg.train(recipe, [data], run, settings=settings) == first
    assert "Scoring" not in capsys.readouterr().err

    save_image(data / "masks/09.png", draw_labels([(12, 4, 8, 8), (28, 16, 10, 10)]))
    with pytest.raises(SlotsegError, match="has changed since"):
        read_report()
    second = slotseg.train(recipe, data, run, settings=settings)
    assert second.mbo == slotseg.eval(run, data).mbo != first.mbo
    shutil.rmtree(data)
    assert f"mBO,{second.mbo}" in read_report()


@pytest.mark.slow
def test_stored_scores_follow_the_validation_clips(clips, tmp_path):
    data = shutil.copytree(clips / "videos", tmp_path / "videos")
    run, settings = tmp_path / "run", build_toy_settings("quick-video")
    first = slotseg.train("quick-video", data, run, settings=settings)
    other = slotseg.scenes(tmp_path / "other", count=1, size=32, frames=4, seed=1)
    shutil.copy(other / "videos/000000.mp4", data / "000009.mp4")
    with pytest.raises(SlotsegError, match="has changed since"):
        slotseg.report(run, out=tmp_path / "page.html")
    second = slotseg.train("quick-video", data, run, settings=settings)
    assert (first.windows, second.windows) == (2, 1)
    assert slotseg.eval(slotseg.load(run), data).mean == second.mean

"""`slotseg.load`, the packaged models, and the `Segmentation` of the shipped model."""

import io
import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.measure import regionprops

import slotseg
from slotseg.api.options import resolve_run
from slotseg.synthetic.scenes.render import generate_scene
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.video import write_video


@pytest.fixture(scope="module")
def model():
    return slotseg.load(device="cpu")


@pytest.fixture(scope="module")
def images():
    return np.stack([generate_scene(0, index, 128).image[:96] for index in (1, 2)])


@pytest.fixture(scope="module")
def result(model, images):
    return model(images[0])


@pytest.fixture(scope="module")
def directory(tmp_path_factory, images):
    directory = tmp_path_factory.mktemp("images")
    for name, pixels in zip("ab", images, strict=True):
        Image.fromarray(pixels).save(directory / f"{name}.png")
    (directory / "notes.txt").touch()
    (directory / "z.png").touch()
    return directory


def test_models_command_prints_every_card(run_command):
    status, output, _ = run_command("models")
    cards = slotseg.list_models()
    assert status == 0
    assert "shipped" in [card.name for card in cards]
    for card in cards:
        assert all(value and value in output for value in card)
        assert resolve_run(card.name).read_settings()["task"] == card.task


def test_local_directory_shadows_a_packaged_model_only_if_it_is_a_run(
    blob_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shipped").mkdir()
    assert resolve_run("shipped").directory.parent.name == "pretrained"
    shutil.copytree(blob_run, "shipped", dirs_exist_ok=True)
    assert resolve_run("shipped").read_settings()["task"] == "blobs"


@pytest.mark.parametrize(
    ("run", "pattern"),
    [("shiped", "shiped does not exist.*packaged model: .*shipped"), (3, "run directory.*not 3")],
)
def test_unknown_model_is_named(run, pattern):
    with pytest.raises(slotseg.SlotsegError, match=pattern):
        slotseg.load(run)


def test_packaged_model_of_another_task_is_named(images):
    with pytest.raises(slotseg.SlotsegError, match=r"^shipped does not predict"):
        slotseg.predict("shipped", list(images))
    with pytest.raises(slotseg.SlotsegError, match=r"^shipped does not answer"):
        slotseg.ask("shipped", images[0], "Is there a cube?")


@pytest.mark.slow
def test_module_is_the_network_of_the_model(model):
    size = model.segmenter.input_size
    assert isinstance(model.module, torch.nn.Module)
    with torch.no_grad():
        masks = model.module(torch.zeros(1, 3, size, size, dtype=torch.uint8))["masks"]
    assert torch.allclose(masks.sum(1), torch.ones(1, size, size), atol=1e-4)


@pytest.mark.slow
def test_every_input_type_gives_the_same_result(model, images, result, directory, capfd):
    path, tensor = directory / "a.png", torch.from_numpy(images[0]).permute(2, 0, 1)
    inputs = path, str(path), path.read_bytes(), Image.open(path), images[0] / 255, tensor / 255
    for image in inputs:
        assert np.array_equal(model(image).labels, result.labels)
    assert len(result.objects) > 2
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_masks_do_not_depend_on_the_batch(model, images, directory, capfd):
    expected = [model(pixels).labels for pixels in images]
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2)
    for batch in images, tensors, [directory / "a.png", tensors[1]], iter(images), directory:
        results = model(batch)
        assert np.array_equal([result.labels for result in results], expected)
    assert list(results.skipped) == ["notes.txt", "z.png"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_jpeg_bytes_give_the_result_of_their_file(model, images, tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(images[0]).save(path)
    assert np.array_equal(model(path.read_bytes()).labels, model(path).labels)


@pytest.mark.slow
def test_invalid_input_is_named(model, images, directory):
    for invalid_input, pattern in (
        ([images[0], directory / "z.png"], r"z\.png cannot be read"),
        (directory / "z.png", r"None of the inputs can be read \(z\.png"),
        (b"plain text", "not an image"),
        (directory / "missing.png", "does not exist"),
        (np.zeros(5), "has shape"),
        (None, "NoneType is not an image"),
        ([], "No images"),
    ):
        with pytest.raises(slotseg.SlotsegError, match=pattern):
            model(invalid_input)


@pytest.mark.slow
def test_video_gives_tracked_frames(model, images, tmp_path):
    write_video(tmp_path / "clip.mp4", [images[0]] * 2)
    first, second = model(tmp_path / "clip.mp4")
    assert (second.table()[0]["frame"], second.table()[0]["time"]) == (1, 0.1)
    assert second.to_supervision().tracker_id.tolist() == [item.id for item in first.objects]
    assert np.array_equal(second.plot(), first.plot())


@pytest.mark.slow
def test_lower_conf_keeps_more_objects(images, result):
    assert 0 < len(slotseg.load(conf=0.9)(images[0]).objects) < len(result.objects)


@pytest.mark.slow
def test_table_matches_scikit_image(result):
    for row, region in zip(result.table(), regionprops(result.labels), strict=True):
        top, left, bottom, right = region.bbox
        expected = {
            "id": region.label,
            "area": region.area,
            "x": region.centroid[1] + 0.5,
            "y": region.centroid[0] + 0.5,
            "left": left,
            "top": top,
            "width": right - left,
            "height": bottom - top,
            "diameter": region.equivalent_diameter_area,
        }
        assert {column: row[column] for column in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_masks_partition_the_image_with_the_background_first(result):
    assert len(result.masks) == len(result.objects) + 1
    assert (result.masks.sum(0) == 1).all()
    assert np.array_equal(result.masks[0], result.labels == 0)
    assert np.array_equal(result.object_labels, result.labels)


@pytest.mark.slow
def test_supervision_detections_match_the_objects(model, result):
    supervision = pytest.importorskip("supervision")
    detections = result.to_supervision()
    assert np.array_equal(detections.mask.any(0), result.labels > 0)
    # mask_to_xyxy returns inclusive corners.
    corners = supervision.mask_to_xyxy(detections.mask) + np.array([0, 0, 1, 1])
    assert np.array_equal(detections.xyxy, corners)
    confidences = [item.confidence for item in result.objects]
    assert detections.confidence.tolist() == pytest.approx(confidences)
    assert (detections.class_id + 1).tolist() == [item.kind for item in result.objects]
    empty = model(np.full((64, 64), 128, np.uint8))
    assert (len(empty.to_supervision()), empty.table()) == (0, [])


@pytest.mark.slow
def test_plot_tints_only_the_objects(model, images, result):
    is_changed = (np.array(result.plot()) != images[0]).any(2)
    assert is_changed[result.labels > 0].mean() > 0.95
    assert is_changed[result.labels == 0].mean() < 0.2
    assert np.array_equal(Image.open(io.BytesIO(result._repr_png_())), result.plot())
    assert repr(result) == f"<Segmentation '000000': {len(result.objects)} objects, 128x96>"
    assert repr(model) == "<slotseg.Model shipped>"
    assert len(repr(result.objects[0])) < 90


@pytest.mark.slow
def test_model_and_result_survive_pickling(model, images, result, tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(images[0]).save(path)
    file_result = pickle.loads(pickle.dumps(model))(path)
    path.unlink()
    copy = pickle.loads(pickle.dumps(file_result))
    assert np.array_equal(copy.labels, result.labels)
    assert np.array_equal(copy.plot(), result.plot())
    assert copy.objects[0].confidence == pytest.approx(result.objects[0].confidence)


@pytest.mark.slow
def test_process_pool_runs_a_model(model, scenes):
    paths = sorted(scenes.glob("images/*"))[:3]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        single, batch = pool.map(model, [paths[0], paths[1:]])
    for actual, expected in zip([single, *batch], model(paths), strict=True):
        assert np.mean(actual.labels == expected.labels) > 0.99
        assert actual.plot().size == (128, 128)


@pytest.mark.slow
def test_global_state_of_the_process_is_unchanged():
    script = REPOSITORY_ROOT / "tests/api/check_global_state.py"
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")

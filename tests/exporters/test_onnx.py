"""`export`, checked in ONNX Runtime against the Python API."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from skimage import draw

import slotseg
from slotseg.api.options import resolve_run
from slotseg.core.segmentation import Prediction
from slotseg.datasets.class_names import ClassNames
from slotseg.evaluation.segmentation import score_image
from slotseg.exporters.onnx import SIGNATURE, ClassifyingNetwork
from slotseg.io.output_guard import require_replaceable
from slotseg.methods.class_models import save_classifier
from slotseg.postprocess.classifier import ClassExamples, Classifier
from slotseg.runs.run import Run
from slotseg.synthetic.scenes.render import generate_scene
from tests.helpers.paths import REPOSITORY_ROOT, STORED_RUNS

# With a square view nothing is resampled, which could swap objects of nearly equal scores.
SQUARE_VIEW = {"views.min_scale_with_slots": 1, "teacher.precision": "fp32"}


def fit_classifier(embeddings):
    """Labels `embeddings` in turn as "first", "second" and negative examples."""
    count = len(embeddings)
    names = [("first", "second", None)[index % 3] for index in range(count)]
    examples = ClassExamples(np.array(embeddings), names, range(count), [True] * count)
    return Classifier.fit(ClassNames(["first", "second"]), examples)


def create_classifier_run(directory, embeddings):
    run = Run(directory)
    run.copy_from(resolve_run("shipped"))
    save_classifier(run, fit_classifier(embeddings))
    return directory


def generate_images(size):
    return np.stack([generate_scene(5, index, size).image for index in range(4)])


@pytest.mark.slow
def test_slot_model_file_gives_the_masks_of_segment(tmp_path):
    path = slotseg.export(STORED_RUNS / "vqa", tmp_path / "model.onnx")
    assert str(Path(slotseg.__file__).parent).encode() not in path.read_bytes()
    assert require_replaceable(path, SIGNATURE, "export") == path
    session = onnxruntime.InferenceSession(path)
    images = generate_images(session.get_inputs()[0].shape[2])
    masks, embeddings = session.run(None, {"images": images.transpose(0, 3, 1, 2)})
    assert embeddings.shape[:2] == masks.shape[:2]
    model = slotseg.load(STORED_RUNS / "vqa", settings={"teacher.precision": "fp32"})
    for result, image_masks in zip(model(images), masks, strict=True):
        assert score_image(result.labels + 1, image_masks.argmax(0)).fg_ari > 98


@pytest.mark.slow
def test_finetuned_file_gives_the_objects_and_classes_of_segment(tmp_path):
    model = slotseg.load(slots=4, settings=SQUARE_VIEW)
    images = generate_images(model.segmenter.input_size)
    embeddings = [item.vector for result in model(images) for item in result.objects]
    run = create_classifier_run(tmp_path / "run", embeddings)
    path = slotseg.export(run, tmp_path / "model.onnx", slots=4, settings=SQUARE_VIEW)

    session = onnxruntime.InferenceSession(path)
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    assert class_names == ["first", "second"]
    masks, _, _, class_ids = session.run(None, {"images": images.transpose(0, 3, 1, 2)})
    results = slotseg.load(run, slots=4, settings=SQUARE_VIEW)(images)
    assert 0 < np.count_nonzero(class_ids) < len(embeddings)
    for result, image_masks, image_class_ids in zip(results, masks, class_ids, strict=True):
        slot_map = image_masks.argmax(0)
        assert score_image(result.labels + 1, slot_map).fg_ari > 98
        expected_classes = np.array([0, *(item.kind for item in result.objects)])[result.labels]
        assert np.mean(image_class_ids[slot_map] == expected_classes) > 0.99
        assert np.count_nonzero(image_class_ids) == len(result.objects)


@pytest.fixture(scope="module")
def shipped_file(tmp_path_factory):
    return slotseg.export("shipped", tmp_path_factory.mktemp("onnx") / "model.onnx")


def compare_example_with_python(model_path, image_paths, output_directory):
    """Returns the example's object count, and its best IoU with each of Python's objects."""
    blocker = (
        "import runpy, sys; sys.modules.update(torch=None, slotseg=None); del sys.argv[0];"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    arguments = REPOSITORY_ROOT / "examples/onnx_tiles.py", model_path, *image_paths
    subprocess.run(
        [sys.executable, "-c", blocker, *arguments, "--out", output_directory], check=True
    )
    model, object_count, ious = slotseg.load(), 0, []
    for path in image_paths:
        labels = np.array(Image.open(output_directory / f"{path.stem}.labels.png"))
        object_count += int(labels.max())
        for expected in model(path).masks[1:]:
            actual = labels == np.bincount(labels[expected]).argmax()
            ious.append((actual & expected).sum() / (actual | expected).sum())
    return object_count, np.array(ious)


@pytest.mark.slow
def test_the_example_outlines_more_objects_than_the_file_has_slots(shipped_file, tmp_path):
    pixels, rng = np.full((240, 240), 20, np.uint8), np.random.default_rng(0)
    for center in np.indices((6, 6)).reshape(2, -1).T * 38 + 25 + rng.integers(-7, 8, (36, 2)):
        pixels[draw.disk(center, rng.uniform(7, 10))] = rng.integers(150, 230)
    Image.fromarray(pixels).save(path := tmp_path / "discs.png")
    object_count, ious = compare_example_with_python(shipped_file, [path], tmp_path)
    assert object_count == len(ious) == 36
    assert ious.mean() > 0.9


@pytest.mark.slow
def test_the_example_finds_the_nuclei_that_python_finds(shared_data, shipped_file, tmp_path):
    paths = sorted((shared_data / "nuclei/val2017").iterdir())[::6]
    object_count, ious = compare_example_with_python(shipped_file, paths, tmp_path)
    assert object_count == pytest.approx(len(ious), rel=0.05)
    assert np.mean(ious > 0.5) >= 0.95


@pytest.mark.parametrize("seed", range(3))
def test_classifying_network_rejects_what_the_pipeline_rejects(seed):
    generator = torch.Generator().manual_seed(seed)
    masks = torch.randn(1, 7, 9, 9, generator=generator).softmax(1)
    slots = torch.nn.functional.normalize(torch.randn(1, 7, 16, generator=generator), dim=2)
    outputs = {"masks": masks, "slots": slots, "confidences": torch.ones(1, 7)}
    classifier = fit_classifier(slots[0, 1:].numpy())
    actual = ClassifyingNetwork(lambda _: outputs, classifier)(None)
    prediction = Prediction(masks[0].argmax(0).numpy(), slots[0].numpy(), np.ones(7), 0)
    expected = classifier.drop_unclassified(prediction)
    assert np.array_equal(actual["masks"][0].argmax(0), expected.slot_map)
    assert actual["class_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 0]]
    assert actual["confidences"].tolist() == [[1, 1, 1, 0, 1, 1, 0]]


@pytest.mark.slow
def test_classifier_on_roi_crops_is_refused(tmp_path):
    run = create_classifier_run(tmp_path / "run", np.eye(3, dtype=np.float32))
    with pytest.raises(slotseg.SlotsegError, match=r"cannot be exported.*crop of each object"):
        slotseg.export(run, tmp_path / "model.onnx", settings={"roi_crops": [[2.2, 0.7]]})
    assert not (tmp_path / "model.onnx").exists()


def test_other_file_is_not_replaced(run_command, tmp_path):
    path = tmp_path / "user.onnx"
    path.write_text("user file")
    status, _, errors = run_command("export", "shipped", "--out", path)
    assert status == 1
    assert "not an earlier export" in errors
    assert path.read_text() == "user file"

"""Fine-tuning on example photos and on annotations."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask

import slotseg
from slotseg.core.hardware import select_hardware
from slotseg.core.segmentation import Prediction
from slotseg.core.types import IGNORED
from slotseg.datasets import find_labelled_splits
from slotseg.datasets.base import LabelledObject
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.training.box_masks import add_box_masks, build_global_predictor
from slotseg.methods.instance.training.supervision import AnnotatedImage, mark_unlabelled_regions
from tests.helpers.interruption import interrupt_training
from tests.helpers.toy_scenes import (
    collect_predicted_names,
    generate_scenes,
    write_coco,
    write_examples,
    write_images,
)

CATEGORIES = ["duck", "car", "teapot"]
CLASS_NAMES = {"car": "=<b>車🚗 & co", "duck": "no"}
SHORT_TRAINING = {
    "train.steps": 3,
    "train.batch_size": 2,
    "image_scales": [1],
    "minutes": None,
    "views.fast": [[0.87, False]],
    "roi_crops": [[2, 0.6]],
    "grouping.calibration": [1, 1.5],
}
SCENES = generate_scenes(CATEGORIES, 4)
TEST_SCENES = generate_scenes(CATEGORIES, 3, seed=1)


@pytest.fixture(scope="module")
def photo_run(tmp_path_factory):
    """A run that was fine-tuned on example photos of cars and ducks."""
    directory = tmp_path_factory.mktemp("photo-run")
    slotseg.finetune(write_examples(directory / "examples", SCENES, CLASS_NAMES), directory / "run")
    return directory / "run"


def predict_class_names(run_directory):
    results = slotseg.load(run_directory)([scene.image for scene in TEST_SCENES])
    return collect_predicted_names(TEST_SCENES, results)


def encode_mask(mask):
    return coco_mask.encode(np.asfortranarray(mask))


def write_yolo(directory, file_name, content):
    write_images(directory / "images", SCENES[:1])
    (directory / "labels").mkdir()
    (directory / "labels/0.txt").write_text("1 0.5 0.25 0.25 0.125")
    (directory / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


@pytest.mark.slow
def test_class_names_from_example_photos_reach_every_output(photo_run, tmp_path):
    images = write_images(tmp_path / "new", TEST_SCENES)
    results = slotseg.segment(images, tmp_path, model=photo_run, yolo=True)
    expected = {"car": {CLASS_NAMES["car"]}, "duck": {"no"}, "teapot": {None}}
    assert collect_predicted_names(TEST_SCENES, results) == expected
    names = sorted(CLASS_NAMES.values())
    segments = [segment for result in results for segment in result.objects]
    assert all(names[segment.kind - 1] == segment.name for segment in segments)
    coco = json.loads((tmp_path / "annotations.json").read_text())
    assert coco["categories"] == [{"id": i, "name": name} for i, name in enumerate(names, 1)]
    category_ids = [annotation["category_id"] for annotation in coco["annotations"]]
    assert category_ids == [segment.kind for segment in segments]
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes())["names"] == names
    rows = csv.DictReader((tmp_path / "objects.csv").read_text("utf-8").splitlines())
    assert {(row["class_id"], row["class"]) for row in rows} == {("1", f"'{names[0]}"), ("2", "no")}
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "=\\u003cb\\u003e" in page
    assert "<b>車" not in page
    model = slotseg.load(photo_run)
    # Cars, because whether a duck's head is an object depends on the processor's int8 rounding.
    detections = model(generate_scenes(["car"], 1)[0].image).to_supervision()
    assert detections.class_id.tolist() == [0] * 4
    assert list(detections["class_name"]) == [CLASS_NAMES["car"]] * 4
    assert model.names == names


@pytest.mark.slow
def test_new_classes_keep_the_ids_of_earlier_ones(photo_run, tmp_path):
    examples = write_examples(tmp_path / "more", SCENES, {"teapot": "a teapot"})
    result = slotseg.finetune(examples, tmp_path / "run", model=photo_run)
    assert result.classes == [*sorted(CLASS_NAMES.values()), "a teapot"]
    assert (result.before.named_rightly, result.after.named_rightly) == (0, 100)
    expected = {"car": {CLASS_NAMES["car"]}, "duck": {"no"}, "teapot": {"a teapot"}}
    assert predict_class_names(tmp_path / "run") == expected


@pytest.mark.slow
def test_training_on_masks_and_boxes_scores_held_out_images_and_resumes_exactly(
    tmp_path, monkeypatch
):
    names = {"teapot": "teapot", "duck": "duck"}
    data = write_coco(tmp_path / "data", SCENES, names, boxes=["duck"])
    result = slotseg.finetune(data, tmp_path / "run", settings=SHORT_TRAINING)
    assert result.classes == ["teapot", "duck"]
    assert result.scored_on.startswith("1 image that")
    assert (result.after.recall, result.after.named_rightly) == (100, 100)
    assert result.before.precision < result.after.precision
    assert result.before.named_rightly is None
    expected = {"teapot": {"teapot"}, "duck": {"duck"}, "car": {None}}
    assert predict_class_names(tmp_path / "run") == expected

    step_calls = interrupt_training(monkeypatch, call_number=2)
    with pytest.raises(KeyboardInterrupt):
        slotseg.finetune(data, tmp_path / "resumed", settings=SHORT_TRAINING)
    with pytest.raises(slotseg.SlotsegError, match="Repeat its command to resume"):
        slotseg.load(tmp_path / "resumed")
    assert slotseg.finetune(data, tmp_path / "resumed", settings=SHORT_TRAINING) == result
    assert len(step_calls) == 4
    for name in "weights.safetensors", "records/classes.safetensors":
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "run" / name).read_bytes()


@pytest.mark.slow
def test_a_box_annotation_gets_its_objects_mask():
    config = InstanceConfig()
    model = InstanceModel.from_run(SHIPPED_RUN, config.model, select_hardware())
    expected = [encode_mask(SCENES[0].mask == label) for label in range(1, 5)]
    boxes = [LabelledObject("object", coco_mask.toBbox(rle)) for rle in expected]
    objects = add_box_masks(build_global_predictor(model, config.inference), SCENES[0].image, boxes)
    ious = coco_mask.iou([annotation.rle for annotation in objects], expected, [0] * 4)
    assert ious.diagonal().min() > 0.8


@pytest.mark.parametrize(
    ("labelled_count", "are_similar", "expected_label"),
    [(0, True, 0), (2, True, IGNORED), (2, False, 0), (9, True, 0)],
)
def test_predictions_are_ignored_only_in_a_partly_labelled_image(
    labelled_count, are_similar, expected_label
):
    slot_map = np.zeros((40, 200), np.uint8)
    for slot in range(1, 11):
        slot_map[10:20, 20 * slot - 15 : 20 * slot - 5] = slot
    labelled_slots = list(range(1, labelled_count + 1))
    objects = [
        LabelledObject.from_rle("cell", encode_mask(slot_map == slot)) for slot in labelled_slots
    ]
    image = AnnotatedImage(np.zeros((40, 200, 3), np.uint8), objects)
    embeddings = np.eye(2)[(np.arange(11) > labelled_count) * (1 - are_similar)]
    prediction = Prediction(slot_map, embeddings, np.ones(11), 0)
    (annotations,) = mark_unlabelled_regions([(image, prediction)], 0.5)
    labels = image._replace(objects=annotations).render_labels()
    expected = labelled_slots + [expected_label] * (10 - labelled_count)
    assert labels[15, 10::20].tolist() == expected
    assert not labels[30:].any()


@pytest.mark.parametrize(
    ("file_name", "content", "expected_names"),
    [
        ("data.yaml", "names: [no, 1.0]", ["no", "1.0"]),
        ("set.yml", "names:\n  1: Möwe\n  0: ' sea  gull '".encode("utf-16"), ["sea gull", "Möwe"]),
        ("classes.txt", "\ufeffa\r\nMo\u0308we\r\n\r\n", ["a", "Möwe"]),
        ("notes.txt", "", []),
    ],
)
def test_yolo_class_names_and_boxes_are_read(file_name, content, expected_names, tmp_path):
    training, validation = find_labelled_splits(write_yolo(tmp_path, file_name, content))
    assert training.read_classes() == expected_names
    assert not validation.samples
    name = expected_names[1] if expected_names else "class-1"
    assert training.samples[0].list_objects() == [LabelledObject(name, [60, 30, 40, 20])]


def test_label_maps_have_one_class_and_keep_their_splits(tmp_path):
    for split, scene in zip(("train", "val"), SCENES, strict=False):
        write_images(tmp_path / split / "images", [scene])
        (tmp_path / split / "masks").mkdir()
        Image.fromarray(scene.mask).save(tmp_path / split / "masks/0.png")
    (training,), (validation,) = (split.samples for split in find_labelled_splits(tmp_path))
    assert (training.path.parts[-3], validation.path.parts[-3]) == ("train", "val")
    masks = [(item.name, coco_mask.decode(item.rle).tolist()) for item in training.list_objects()]
    assert masks == [("object", (SCENES[0].mask == label).tolist()) for label in range(1, 5)]


@pytest.mark.slow
def test_equivalent_names_are_merged_and_similar_names_are_reported(run_command, tmp_path):
    scenes = generate_scenes(["duck", "car", "car", "car"], 1)
    for name in "duck", " DUCK", "dukc", "type 1", "type 2":
        write_examples(tmp_path / "in", scenes, {"duck": name})
    status, output, messages = run_command("finetune", tmp_path / "in", "--out", tmp_path / "run")
    assert status == 0
    assert "Classes: 1 DUCK, 2 dukc, 3 type 1, 4 type 2" in output
    assert messages.count("are two classes") == 1
    assert "'DUCK' and 'dukc'" in messages


@pytest.mark.parametrize(
    ("write_data", "message"),
    [
        (lambda path: write_coco(path, SCENES[:1], {"duck": " "}), "has no name"),
        (lambda path: write_coco(path, SCENES[:1], {"duck": "a\x1b[2J"}), "control characters"),
        (lambda path: write_coco(path, SCENES[:1], {"ring": "ring"}), "has a labelled object"),
        (lambda path: write_yolo(path, "classes.txt", "a\n\nb"), "has no name"),
        (lambda path: write_yolo(path, "classes.txt", "a"), "class 1, which has no name"),
        (lambda path: write_yolo(path, "classes.txt", "é".encode("cp1252")), "not UTF-8"),
        (lambda path: write_yolo(path, "data.yaml", "names: [a"), "is not valid YAML"),
        (lambda path: write_images(path, SCENES[:1]), "No labels were found"),
        (
            lambda path: write_images(write_examples(path, TEST_SCENES, CLASS_NAMES), TEST_SCENES),
            "has no class",
        ),
    ],
)
def test_invalid_labels_are_rejected_before_anything_is_written(write_data, message, tmp_path):
    with pytest.raises(slotseg.SlotsegError, match=message):
        slotseg.finetune(write_data(tmp_path / "data"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_is_replaced_only_with_overwrite(photo_run, blob_run, tmp_path):
    run = shutil.copytree(photo_run, tmp_path / "run")
    examples = write_examples(tmp_path / "more", SCENES[:1], {"teapot": "teapot"})
    for options, message in [
        ({}, "add overwrite=True"),
        ({"model": run, "overwrite": True}, "is the model to start from"),
        ({"model": blob_run}, "another method"),
    ]:
        with pytest.raises(slotseg.SlotsegError, match=message):
            slotseg.finetune(examples, run, **options)
    slotseg.segment(TEST_SCENES[0].image, tmp_path / "masks", model=run)
    assert slotseg.finetune(examples, run, overwrite=True).classes == ["teapot"]
    with pytest.raises(slotseg.SlotsegError, match="results of another model"):
        slotseg.segment(TEST_SCENES[0].image, tmp_path / "masks", model=run)

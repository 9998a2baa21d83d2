"""Fine-tuning scores use unseen, current data; images without objects count."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from skimage import draw

import slotseg
from slotseg.core.hardware import select_hardware
from slotseg.core.segmentation import Prediction
from slotseg.datasets import find_labelled_splits
from slotseg.datasets.base import LabelledObject
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.instance.refiner.inference import REFINER_RUN, load_refiner, refine_prediction
from slotseg.methods.instance.training.finetuning import FINETUNED, Finetuner
from slotseg.methods.instance.training.refiner_tuning import extract_refiner_examples, tune_refiner
from slotseg.methods.instance.training.sample_selection import (
    split_by_polarity,
    subsample_training_images,
)
from slotseg.methods.instance.training.supervision import AnnotatedImage
from slotseg.methods.model_digest import REFINER_STAGE
from slotseg.postprocess.classifier import ClassExamples
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer

SHAPE = 144, 192
CENTERS = [(40, 40), (40, 140), (104, 50), (104, 150)]
ONE_STEP = {"train.steps": 1, "train.batch_size": 1, "minutes": None, "views.fast": [[0.87, False]]}


def write_split(directory, split, object_counts, color=(230, 230, 230)):
    """Writes an image of four discs for each key, and annotates as many as its value."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    (directory / "annotations").mkdir(exist_ok=True)
    images, annotations = [], []
    for image_id, object_count in object_counts.items():
        pixels = np.full((*SHAPE, 3), 30 + image_id, np.uint8)
        for index, center in enumerate(CENTERS):
            mask = np.zeros(SHAPE, np.uint8, order="F")
            mask[draw.disk(center, 18)] = 1
            pixels[mask > 0] = color
            rle = coco_mask.encode(mask)
            annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1}
            annotation["segmentation"] = rle | {"counts": rle["counts"].decode()}
            if index < object_count:
                annotations.append(annotation)
        Image.fromarray(pixels).save(directory / f"images/{image_id}.png")
        size = {"height": SHAPE[0], "width": SHAPE[1]}
        images.append({"id": image_id, "file_name": f"{image_id}.png"} | size)
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "disc"}]}
    (directory / f"annotations/instances_{split}.json").write_text(json.dumps(coco))
    return directory


@pytest.mark.slow
def test_scores_follow_the_validation_split_without_retraining(tmp_path):
    data, run = write_split(tmp_path / "data", "train", {0: 4, 1: 4}), tmp_path / "run"
    write_split(data, "val", {2: 4, 3: 4})
    assert slotseg.finetune(data, run, settings=ONE_STEP).before.precision == 100
    modified_time = (run / "weights.safetensors").stat().st_mtime_ns

    write_split(data, "val", {2: 4, 3: 0, 4: 0, 5: 0})
    result = slotseg.finetune(data, run, settings=ONE_STEP)
    assert (result.before.precision, result.after.precision) == (25, 25)
    assert result.scored_on.startswith("4 images")
    assert (run / "weights.safetensors").stat().st_mtime_ns == modified_time


@pytest.mark.slow
def test_training_images_are_never_scored_again(tmp_path):
    data, parent = write_split(tmp_path / "data", "all", {0: 4, 1: 4}), tmp_path / "parent"
    assert slotseg.finetune(data, parent, settings=ONE_STEP).scored_on.startswith("1 image ")
    with pytest.raises(slotseg.SlotsegError, match="was trained on its 2 images"):
        slotseg.eval(parent, data)

    other_data = write_split(tmp_path / "other", "train", {2: 4})
    write_split(other_data, "val", {0: 4, 1: 4, 3: 4})
    result = slotseg.finetune(other_data, tmp_path / "child", model=parent, settings=ONE_STEP)
    assert result.scored_on.startswith("1 image ")


@pytest.mark.slow
def test_an_empty_annotation_trains_false_positives_away(tmp_path):
    data = write_split(tmp_path / "data", "train", {0: 4})
    coco = json.loads((data / "annotations/instances_train.json").read_text())
    write_split(data, "train", {1: 0}, color=(220, 30, 30))
    coco["images"].append(coco["images"][0] | {"id": 1, "file_name": "1.png"})
    (data / "annotations/instances_train.json").write_text(json.dumps(coco))
    assert len(slotseg.load()(data / "images/1.png").objects) == 4
    slotseg.finetune(data, tmp_path / "run", settings=ONE_STEP)
    results = slotseg.load(tmp_path / "run")(data / "images")
    assert [len(result.objects) for result in results] == [4, 0]


@pytest.mark.slow
def test_the_refiner_learns_the_annotated_outlines(tmp_path):
    pixels = np.full((96, 192, 3), 30, np.uint8)
    slot_map, objects = np.zeros((96, 192), np.uint8), []
    for slot, center in enumerate([(48, 48), (48, 144)], 1):
        pixels[draw.disk(center, 20)], slot_map[draw.disk(center, 20)] = 230, slot
        # The annotator includes a margin that has no visible edge.
        mask = np.zeros((96, 192), np.uint8, order="F")
        mask[draw.disk(center, 24)] = 1
        objects.append(LabelledObject.from_rle("disc", coco_mask.encode(mask)))
    prediction = Prediction(slot_map, np.eye(3), np.ones(3), 0)
    image, hardware = AnnotatedImage(pixels, objects), select_hardware("cpu")
    examples = list(extract_refiner_examples(image, [0, 1], prediction, {0: 1, 1: 2}))
    run = Run(tmp_path)
    run.start(InstanceConfig(), "digest")
    tune_refiner(run, SHIPPED_RUN, 24 * examples, Trainer(hardware, 0), 90, None)

    def measure_radius(refiner_run):
        refiner = load_refiner(refiner_run, hardware.device)
        area = (refine_prediction(refiner, pixels, prediction, 0.5)[0].slot_map == 1).sum()
        return np.sqrt(area / np.pi)

    assert measure_radius(REFINER_RUN) == pytest.approx(20, abs=1)
    assert measure_radius(run.get_stage(REFINER_STAGE)) == pytest.approx(24, abs=1)


def test_only_an_explicitly_empty_yolo_label_is_a_negative(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    for index in range(3):
        Image.new("L", (8, 8), index).save(tmp_path / f"images/{index}.png")
    (tmp_path / "labels/0.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "labels/1.txt").write_text("")
    positives, negatives = split_by_polarity(find_labelled_splits(tmp_path)[0].samples)
    assert [sample.path.name for sample in positives] == ["0.png"]
    assert [sample.path.name for sample in negatives] == ["1.png"]


@pytest.mark.parametrize(
    ("counts", "expected"), [((3, 100), (3, 17)), ((100, 100), (15, 5)), ((100, 1), (19, 1))]
)
def test_negatives_never_crowd_out_positives(counts, expected):
    selected = subsample_training_images(*(list(range(count)) for count in counts), 20)
    assert tuple(map(len, selected)) == expected


def test_a_declared_size_is_checked_before_masks_are_decoded(tmp_path):
    path = write_split(tmp_path / "data", "all", {0: 1}) / "annotations/instances_all.json"
    coco = json.loads(path.read_text())
    coco["images"][0] |= {"width": 60_000, "height": 60_000}
    coco["annotations"][0]["segmentation"] = {"size": [60_000, 60_000], "counts": "55"}
    path.write_text(json.dumps(coco))
    with pytest.raises(slotseg.SlotsegError, match=r"instances_all\.json|0\.png"):
        slotseg.finetune(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def build_examples(image_indices):
    """Each image has one example of the classes "a" and "b", near two orthogonal directions."""
    embeddings = np.concatenate(
        [np.eye(2, 384) + np.random.default_rng(i).normal(0, 0.01, (2, 384)) for i in image_indices]
    )
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    count = len(image_indices)
    indices = np.repeat(image_indices, 2).tolist()
    return ClassExamples(embeddings, ["a", "b"] * count, indices, [False] * 2 * count)


def train_on_review(directory, parent_run, examples):
    run = Run(directory)
    run.start(InstanceConfig(), "digest")
    Finetuner(run, parent_run, InstanceConfig(), select_hardware()).train_on_review(
        examples, {}, []
    )
    return run


@pytest.mark.slow
def test_a_second_review_scores_both_models_on_the_same_unseen_examples(tmp_path):
    parent_run = train_on_review(tmp_path / "first", SHIPPED_RUN, build_examples([0, 1, 2]))
    repeated = train_on_review(tmp_path / "repeated", parent_run, build_examples([0, 1]))
    result = repeated.require_record(FINETUNED)
    assert (result.before.named_rightly, result.after.named_rightly) == (None, None)

    examples = build_examples([0, 1, 2, 3])._replace(names=["a", "b"] * 3 + ["a", "a"])
    result = train_on_review(tmp_path / "second", parent_run, examples).require_record(FINETUNED)
    assert (result.before.named_rightly, result.after.named_rightly) == (50, 50)
    assert result.scored_on.startswith("2 examples")

"""Seeded random sequences of train, discover, finetune and eval, over every data layout.

Two properties hold after each command: no scored image was trained on, and the result does not
depend on what the output directory held before. Images are identified by their background level,
independently of the digests that runs record.
"""

import random
import tarfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import slotseg
from slotseg import SlotsegError
from slotseg.methods.segmenter import Segmenter
from tests.helpers.backbone import write_backbone
from tests.helpers.blobs import BlobsMethod, read_directory
from tests.helpers.layouts import LAYOUT_WRITERS
from tests.helpers.paths import STORED_RUNS

IMAGE_POOL = range(30)
EXPECTED_REFUSALS = (
    # The output directory belongs to another command or run.
    "Choose another",
    # The layout has no such data.
    "holds no images",
    "No labels were found",
    "has no single split",
    "has no splits",
    "Nothing is left to score",
)


class Data(NamedTuple):
    path: Path
    finetuning_images: set


class Recorder:
    """Collects the identities of the images that reach a model for training or scoring."""

    def __init__(self, monkeypatch):
        self.trained, self.scored = set(), set()
        self.is_evaluating = False
        train_on_images = BlobsMethod.train_on_images
        predict_mask_types, segment = Segmenter.predict_mask_types, Segmenter.segment

        def record_training(method, data):
            self.trained |= set(map(identify_image, data.iterate_images(None)))
            train_on_images(method, data)

        def record_mask_scoring(segmenter, images, *arguments):
            return predict_mask_types(segmenter, map(self.record_image, images), *arguments)

        def record_track_scoring(segmenter, images, *arguments, **options):
            images = map(self.record_image, images) if self.is_evaluating else images
            return segment(segmenter, images, *arguments, **options)

        monkeypatch.setattr(BlobsMethod, "train_on_images", record_training)
        monkeypatch.setattr(Segmenter, "predict_mask_types", record_mask_scoring)
        monkeypatch.setattr(Segmenter, "segment", record_track_scoring)

    def record_image(self, image):
        self.scored.add(identify_image(image.pixels))
        return image

    def reset(self, is_evaluating=False):
        self.trained, self.scored, self.is_evaluating = set(), set(), is_evaluating


@pytest.fixture(scope="module")
def toy_model(tmp_path_factory):
    """An instance run on a tiny backbone, and the settings that fine-tune it for one step."""
    directory = tmp_path_factory.mktemp("toy")
    with tarfile.open(STORED_RUNS.parent / "8b6ec84.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    settings = {
        "teacher.weights": write_backbone(directory / "backbone.safetensors"),
        "train.steps": 1,
        "train.batch_size": 1,
        "minutes": None,
        "image_scales": [1],
        "views.fast": [[0.87, False]],
        "scale.levels": [],
    }
    return directory / "8b6ec84/instance", settings


def identify_image(pixels):
    """Returns the background level, and whether the image has Super-CLEVR's size."""
    return int(np.median(pixels)), len(pixels) > 100


def write_data(path, layout, rng):
    indices = LAYOUT_WRITERS[layout](path, rng.sample(IMAGE_POOL, 12))
    return Data(path, {(index, layout == "super-clevr") for index in indices})


def run_training_command(command, data, output_directory, seed, parent, settings):
    """Returns everything that the command gives its user, apart from class ids."""
    if command == "train":
        result = slotseg.train("blobs", data.path, output_directory, seed=seed)
    elif command == "discover":
        options = {"recipe": "blobs", "seed": seed, "overwrite": True}
        results = slotseg.discover(data.path, output_directory, **options)
        result = results.scores, read_directory(output_directory / "masks")
    else:
        options = {"model": parent, "seed": seed, "overwrite": True, "settings": settings}
        result = slotseg.finetune(data.path, output_directory, **options)
    names = "weights.safetensors", "records/training-images.json"
    return result, [(output_directory / name).read_bytes() for name in names]


def call_unless_refused(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except SlotsegError as error:
        if not any(text in str(error) for text in EXPECTED_REFUSALS):
            raise
        return None


def check_evaluation(recorder, run, data, split, trained_images):
    """Returns how many images were scored."""
    recorder.reset(is_evaluating=True)
    call_unless_refused(slotseg.eval, run, data.path, split=split)
    assert recorder.scored.isdisjoint(trained_images)
    return len(recorder.scored)


@pytest.mark.slow
@pytest.mark.usefixtures("blob_run")
@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
def test_no_leakage_and_no_dependence_on_history(tmp_path, monkeypatch, toy_model, layout):
    rng, recorder = random.Random(layout), Recorder(monkeypatch)
    other_layout = rng.choice([name for name in LAYOUT_WRITERS if name != "super-clevr"])
    datasets = [
        write_data(tmp_path / "data", layout, rng),
        write_data(tmp_path / "other", other_layout, rng),
    ]
    first_commands = rng.sample(["train", "discover", "finetune"], 3)
    # Each command runs on this layout, and then two run again over earlier results.
    steps = [(command, datasets[0], tmp_path / command) for command in first_commands]
    for command in rng.choices(first_commands, k=2):
        output_name = rng.choice([command, command, command, *first_commands, "derived"])
        steps.append((command, rng.choice(datasets), tmp_path / output_name))
    toy_run, settings = toy_model
    trained_images, finetuned_runs, counts = {}, [], Counter()
    for index, (command, data, run) in enumerate(steps):
        parent = next((path for path in finetuned_runs if path != run), toy_run)
        arguments, was_used = (rng.randrange(2), parent, settings), run in trained_images
        recorder.reset()
        result = call_unless_refused(run_training_command, command, data, run, *arguments)
        if result is not None:
            counts["trained"] += 1
            trained_images[run] = recorder.trained
            finetuned_runs = [path for path in finetuned_runs if path != run]
            if command == "finetune":
                trained_images[run] = data.finetuning_images | trained_images.get(parent, set())
                finetuned_runs.append(run)
            if command == "train":
                assert recorder.scored.isdisjoint(trained_images[run])
            if was_used:
                fresh_directory = tmp_path / f"fresh-{index}"
                assert run_training_command(command, data, fresh_directory, *arguments) == result
        if run in trained_images:
            for scored_data in datasets:
                split = rng.choice([None, None, "val"])
                counts["scored"] += check_evaluation(
                    recorder, run, scored_data, split, trained_images[run]
                )
    assert counts["trained"] >= 2
    assert counts["scored"] > 0

"""The packaged `slots-scenes` model keeps its quality."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import slotseg
from slotseg.pretrained import PRETRAINED_DIRECTORY

pytestmark = pytest.mark.slow

NAME = "slots-scenes"


@pytest.fixture(scope="module")
def unseen_scenes(tmp_path_factory):
    return slotseg.scenes(tmp_path_factory.mktemp("unseen"), count=40, size=128, seed=5)


def test_the_package_has_at_most_15_megabytes():
    paths = (PRETRAINED_DIRECTORY / NAME).rglob("*")
    assert sum(path.stat().st_size for path in paths if path.is_file()) <= 15e6


def test_masks_keep_their_scores(unseen_scenes):
    model = slotseg.load(NAME)
    scores = slotseg.eval(lambda image: model(image).labels, unseen_scenes)
    assert scores.fg_ari > 78
    assert scores.mbo > 70


def test_ask_tells_present_colours_from_absent_ones(unseen_scenes):
    results = {"yes": [], "no": []}
    for scene in json.loads((unseen_scenes / "scenes.json").read_text())["scenes"][:10]:
        path = unseen_scenes / "images" / scene["image"]
        present_colours = {item["colour"] for item in scene["objects"]}
        for colour in "red", "blue", "yellow", "purple":
            expected = "yes" if colour in present_colours else "no"
            answer = slotseg.ask(NAME, path, f"Are there any {colour} objects?")
            results[expected].append(answer == expected)
    # Any answer that ignores the image has a balanced accuracy of about 0.5.
    assert np.mean([np.mean(matches) for matches in results.values()]) > 0.75


def test_reconstructions_keep_their_error(unseen_scenes):
    model = slotseg.load(NAME)
    size = model.module.input_size
    paths = sorted((unseen_scenes / "images").iterdir())
    images = np.stack([Image.open(path).resize((size, size), Image.BICUBIC) for path in paths])
    with torch.no_grad():
        reconstructions = model.decode(model.encode(images)).images.permute(0, 2, 3, 1).cpu()
    assert np.square(reconstructions.numpy() - images.astype(float)).mean() < 255

"""Encoders, groupings, decoders and priors from outside the package."""

import json
import os
import re
import subprocess
import sys
import zipfile
from typing import Literal

import pytest
import torch

import slotseg
from slotseg import SlotsegError, nn
from slotseg.api.methods import load_recipe
from slotseg.core.types import compute_grid_positions
from slotseg.methods.slots import components
from slotseg.runs.run import Run
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.settings import build_toy_settings, format_set_options

RECIPE = "scenes/predictive-prior"
PROJECT_FILE = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "toy-slots"
version = "1.0"

[project.entry-points."slotseg.components"]
decoder = "toy_slots:LinearDecoderConfig"
prior = "toy_slots:DistancePriorConfig"
"""
PLUGIN_SOURCE = """
from typing import Literal

import torch

from slotseg import nn


class LinearDecoder(nn.PixelDecoder):
    def __init__(self, slot_width, size):
        super().__init__()
        self.size = size
        self.linear = torch.nn.Linear(slot_width, 4 * size * size)

    def render_slots(self, slots):
        layers = self.linear(slots.vectors).unflatten(2, (4, self.size, self.size))
        masks = layers[:, :, 0].float().softmax(1)
        return (layers[:, :, 1:] * masks[:, :, None]).sum(1), masks


class LinearDecoderConfig(nn.DecoderConfig):
    kind: Literal["linear"] = "linear"

    def build(self, context):
        return LinearDecoder(context.slot_width, context.image_size)


class DistancePriorConfig(nn.PriorConfig):
    kind: Literal["distance"] = "distance"
    radius: float = 0.5

    @property
    def needs_teacher(self):
        return False

    def build_scorer(self, context):
        return lambda batch, pairs: self.radius - (pairs.first - pairs.second).norm(dim=-1)
"""


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    registry = {role: dict(kinds) for role, kinds in components._registry.items()}
    monkeypatch.setattr(components, "_registry", registry)


def install_plugin(directory):
    """Builds the plug-in's wheel, and returns a directory in which it is installed."""
    from hatchling.builders.wheel import WheelBuilder

    project = directory / "project"
    (project / "toy_slots").mkdir(parents=True)
    (project / "pyproject.toml").write_text(PROJECT_FILE)
    (project / "toy_slots/__init__.py").write_text(PLUGIN_SOURCE)
    (wheel,) = WheelBuilder(str(project)).build(directory=str(directory), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site-packages")
    return directory / "site-packages"


def run_python(site_directory, *arguments):
    paths = [str(site_directory), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_an_installed_plugin_trains_from_the_command_and_loads_in_a_new_process(
    three_scenes, tmp_path
):
    site_directory, run = install_plugin(tmp_path), tmp_path / "run"
    settings = build_toy_settings(RECIPE)
    settings = {key: value for key, value in settings.items() if "decoder.widths" not in key}
    settings |= {"decoder.kind": "linear", "prior.kind": "distance", "prior.radius": 0.25}
    options = format_set_options({key: json.dumps(value) for key, value in settings.items()})
    images = three_scenes / "images"
    run_python(site_directory, "-m", "slotseg", "train", RECIPE, images, "--out", run, *options)

    assert Run(run).read_settings()["training"]["prior"] == {"kind": "distance", "radius": 0.25}
    assert Run(run).read_metrics()[-1]["pairs"] != 0
    assert Run(run).read_weights()["decoder.linear.weight"].shape == (4 * 32 * 32, 64)
    program = (
        "import sys, slotseg; model = slotseg.load(sys.argv[1]); "
        "print(list(model.decode(model.encode(sys.argv[2])).images.shape))"
    )
    assert run_python(site_directory, "-c", program, run, images).strip() == "[3, 3, 32, 32]"
    # This process does not have the plug-in.
    with pytest.raises(SlotsegError, match="needs the decoder 'linear' from 'toy-slots'"):
        slotseg.load(run)


class PatchEncoder(torch.nn.Conv2d):
    def __init__(self, image_size):
        super().__init__(3, 8, 4, stride=4)
        self.channels, self.grid_size = 8, image_size // 4

    def forward(self, batch):
        features = super().forward(batch.images / 255).permute(0, 2, 3, 1)
        return nn.FeatureGrid(features, compute_grid_positions(features))


class PatchEncoderConfig(nn.EncoderConfig):
    kind: Literal["patches"] = "patches"

    def build(self, context):
        return PatchEncoder(context.image_size)


class SoftmaxGrouping(torch.nn.Linear):
    def __init__(self, channels, slot_count):
        super().__init__(channels, slot_count)
        self.width = channels

    def forward(self, grid, progress=None):
        attention = super().forward(grid.features).permute(0, 3, 1, 2).softmax(1)
        return nn.Slots(attention.flatten(2) @ grid.features.flatten(1, 2), attention)


class SoftmaxGroupingConfig(nn.GroupingConfig):
    kind: Literal["softmax"] = "softmax"

    def build(self, channels):
        return SoftmaxGrouping(channels, self.slots)


@pytest.mark.slow
def test_a_registered_encoder_and_grouping_train_and_segment(three_scenes, tmp_path):
    slotseg.register_component(PatchEncoderConfig)
    slotseg.register_component(SoftmaxGroupingConfig)
    settings = {"encoder.kind": "patches", "grouping.kind": "softmax", "grouping.slots": 3}
    slotseg.train("flat/bo-qsa", three_scenes / "images", tmp_path, steps=2, settings=settings)
    model = slotseg.load(tmp_path)
    assert model.encode(three_scenes / "images").vectors.shape == (3, 3, 8)
    assert model(three_scenes / "images/000000.png").labels.shape == (48, 48)


def test_a_kind_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_run.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SlotsegError, match="kind='named_by_a_run' is no known decoder; use one of"):
        load_recipe(RECIPE).apply_overrides({"decoder.kind": "named_by_a_run"})
    assert "named_by_a_run" not in sys.modules


def test_changing_the_prior_keeps_the_pairs_and_validates_the_new_settings():
    recipe = load_recipe(RECIPE)
    changed = recipe.apply_overrides({"prior.kind": "centred"})
    assert changed.training.pair_loss == recipe.training.pair_loss
    with pytest.raises(SlotsegError, match=r"'prior\.shift' cannot be 'high'"):
        changed.apply_overrides({"prior.shift": "high"})


def test_registration_errors_name_the_class():
    class UntaggedConfig(nn.PriorConfig):
        pass

    class DuplicateConfig(nn.PriorConfig):
        kind: Literal["cosine"] = "cosine"

    for config_class, message in (
        (dict, "config_class=<class 'dict'> must subclass"),
        (UntaggedConfig, "config_class=UntaggedConfig needs a field"),
        (DuplicateConfig, "kind='cosine', which is already the prior"),
    ):
        with pytest.raises(SlotsegError, match=message):
            slotseg.register_component(config_class)


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY_ROOT / "docs/extending.md").read_text("utf-8")
    namespace = {"__name__": "manual"}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert namespace["mixture"].masks.shape[:2] == (1, 11)
    assert Run(tmp_path / "color-run").read_metrics()[-1]["pairs"] != 0

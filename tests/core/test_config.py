"""Overrides, sections, identity and error messages of configs."""

from pathlib import Path

import pytest

from slotseg import SlotsegError
from slotseg.api.methods import RECIPES
from slotseg.core.config import flatten_settings
from tests.helpers.configs import ConvConfig, LinearConfig, OuterConfig, TrainingSection


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("seed", "training.seed"),
        ("train.steps", "training.train.steps"),
        ("training.train.steps", "training.train.steps"),
        ("model.width", "model.model.width"),
        ("labeller.threshold", "training.labeller.inference.threshold"),
        ("labeller.train.steps", "training.labeller.training.train.steps"),
    ],
)
def test_key_may_omit_its_sections(key, expected):
    config = OuterConfig()
    before = flatten_settings(config.model_dump())
    after = flatten_settings(config.apply_overrides({key: 7}).model_dump())
    assert config.resolve_key(key) == expected
    assert after == before | {expected: 7}


def test_new_kind_applies_before_its_other_keys():
    config = OuterConfig().apply_overrides({"model.kernel_size": 5, "model.kind": "conv"})
    assert config.model.model == ConvConfig(kernel_size=5)


def test_overrides_do_not_modify_the_callers_values():
    schedule = {"steps": 1, "batch_size": 1, "learning_rate": 1}
    config = OuterConfig().apply_overrides({"train": schedule, "train.steps": 3})
    assert (config.training.train.steps, schedule["steps"]) == (3, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.stepz": 1}, "Unknown setting 'train.stepz'. Did you mean 'train.steps'"),
        ({"steps": 1}, "Unknown setting 'steps'. Did you mean 'train.steps'"),
        ({"seed.value": 1}, "Unknown setting 'seed.value'"),
        ({"train.steps": -1}, "The setting 'train.steps' cannot be -1"),
        ({"model.weights": "~no-such-user/x"}, "'model.weights' cannot be '~no-such-user/x'"),
    ],
)
def test_errors_name_the_key_as_users_write_it(overrides, message):
    with pytest.raises(SlotsegError, match=message):
        OuterConfig().apply_overrides(overrides)


def test_replace_validates():
    schedule = TrainingSection().train
    assert schedule.replace(steps=3).model_dump() == schedule.model_dump() | {"steps": 3}
    with pytest.raises(SlotsegError, match="'batch_size' cannot be 0"):
        schedule.replace(batch_size=0)
    with pytest.raises(SlotsegError, match="Unknown setting 'stepz'"):
        schedule.replace(stepz=1)


@pytest.mark.parametrize(
    ("key", "is_in_identity"),
    [
        ("threshold", False),
        ("train.validate_every", False),
        ("labeller.train.cuda_graph", False),
        ("train.select_best_every", True),
        ("labeller.threshold", True),
        ("model.width", True),
    ],
)
def test_identity_holds_what_decides_the_weights(key, is_in_identity):
    config = OuterConfig()
    changed = config.apply_overrides({key: 1})
    assert (changed.get_identity() != config.get_identity()) == is_in_identity


def test_attribute_docstrings_describe_fields():
    assert LinearConfig.model_fields["width"].description == "The number of channels."


def test_every_weights_path_of_every_recipe_is_expanded_and_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checked_keys = set()
    for build_config in RECIPES.values():
        config = build_config()
        keys = {key for key in flatten_settings(config.model_dump()) if key.endswith(".weights")}
        for key in keys - checked_keys:
            for text, expected in ("~/x", Path.home() / "x"), ("x", tmp_path / "x"):
                settings = flatten_settings(config.apply_overrides({key: text}).model_dump())
                assert settings[key] == expected.resolve(), key
        checked_keys |= keys
    parents = {key.split(".")[-2] for key in checked_keys}
    assert parents >= {"teacher", "encoder", "lpips", "perception"}

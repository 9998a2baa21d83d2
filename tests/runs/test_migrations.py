"""The mechanism that converts format 1. `test_stored_runs.py` checks each task's conversion."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from slotseg.api.methods import get_method_class, load_recipe
from slotseg.runs import migrations
from slotseg.runs.migrations.conversion import Migration, add_defaults, move_keys, rename_tensors
from slotseg.runs.records import Record
from slotseg.runs.run import Run, RunMismatchError
from tests.helpers.configs import InnerConfig
from tests.helpers.paths import STORED_RUNS

RADIUS = Record("radius", float)
STORED_RUN_NAMES = sorted(path.parent.name for path in STORED_RUNS.glob("*/config.json"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    """A format-1 run in which a setting, a tensor key and a record have other names."""
    migration = Migration(
        migrate_settings=lambda settings: move_keys(settings, {"train": "training.train"}),
        migrate_tensors=lambda tensors, _: rename_tensors(tensors, {"old": "new"}),
        records={"diameter": ("radius", lambda diameter: diameter / 2)},
    )
    for kind in "inner", "basis":
        monkeypatch.setitem(migrations._MIGRATIONS, kind, migration)
    directory = tmp_path / "old"
    for name in "records", "stages/basis":
        (directory / name).mkdir(parents=True)
    schedule = {"steps": 10, "batch_size": 2, "learning_rate": 0.1, "validate_every": 5}
    header = {"format": 1, "data": "data", "settings": {"task": "inner", "train": schedule}}
    (directory / "config.json").write_text(json.dumps(header))
    (directory / "records/diameter.json").write_text("3")
    save_file({"old.weight": torch.ones(1)}, directory / "stages/basis/weights.safetensors")
    keys = "model/old.weight", "best/old.weight", "0/exp_avg"
    save_file({key: torch.ones(1) for key in keys}, directory / "checkpoint.safetensors")
    return Run(directory)


def assert_converted(run):
    schedule = run.read_config(InnerConfig).training.train
    assert (schedule.select_best_every, schedule.validate_every) == (5, None)
    assert run.read_record(RADIUS) == 1.5
    assert set(run.read_checkpoint()) == {"model/new.weight", "best/new.weight", "0/exp_avg"}
    assert list(run.read_weights()) == list(run.get_stage("basis").read_weights()) == ["new.weight"]


def test_reading_converts_in_memory_only(old_run):
    expected_files = read_files(old_run.directory)
    old_run.start(old_run.read_config(InnerConfig), "data")
    assert_converted(old_run)
    assert read_files(old_run.directory) == expected_files


def test_first_write_converts_the_directory(old_run):
    old_run.get_stage("basis").save_record(Record("count", int), 1)
    assert_converted(old_run)
    header = json.loads((old_run.directory / "config.json").read_text())
    assert (header["format"], header["data"]) == (2, "data")
    assert list(header["files"]) == [
        "checkpoint.safetensors",
        "records/radius.json",
        "stages/basis/records/count.json",
        "stages/basis/weights.safetensors",
    ]


def test_copy_converts_and_leaves_the_source(old_run, tmp_path):
    expected_files, copy = read_files(old_run.directory), Run(tmp_path / "copy")
    copy.copy_from(old_run)
    assert_converted(copy)
    assert read_files(old_run.directory) == expected_files


@pytest.mark.parametrize("name", STORED_RUN_NAMES)
def test_stored_settings_serve_as_a_recipe_in_every_form(name, tmp_path):
    run, copy = Run(STORED_RUNS / name), Run(tmp_path / "copy")
    expected = get_method_class(run.read_settings()).config_type.parse(run.read_settings())
    old_settings = json.loads((run.directory / "config.json").read_text())["settings"]
    (tmp_path / "old.json").write_text(json.dumps(old_settings))
    (tmp_path / "new.json").write_text(expected.model_dump_json())
    copy.copy_from(run)
    paths = [*tmp_path.glob("*.json"), *(r.directory / "config.json" for r in (run, copy))]
    assert [load_recipe(str(path)) for path in paths] == [expected] * 4
    torch.testing.assert_close(copy.read_weights(), run.read_weights(), rtol=0, atol=0)


def test_unverifiable_data_digest_is_not_reported_as_other_data(tmp_path):
    run = Run(shutil.copytree(STORED_RUNS / "vqa", tmp_path / "vqa"))
    config = load_recipe(str(run.directory / "config.json"))
    with pytest.raises(RunMismatchError, match="earlier release"):
        run.start(config, "a digest in today's form")


def test_move_keys_moves_subtrees_at_once_and_the_longest_key_wins():
    settings = {"model": {"width": 1, "seed": 2, "unused": 3}, "teacher": None}
    moves = {
        "model": "model.head",
        "model.seed": "training.seed",
        "model.unused": None,
        "teacher": "model.teacher",
        "teacher.name": "absent",
    }
    assert move_keys(settings, moves) == {
        "model": {"head": {"width": 1}, "teacher": None},
        "training": {"seed": 2},
    }
    assert settings["model"] == {"width": 1, "seed": 2, "unused": 3}


def test_add_defaults_fills_only_absent_keys_of_existing_parents():
    defaults = {"model.width": 9, "model.depth": 2, "branch.width": 3, "prior": {}, "prior.bias": 4}
    assert add_defaults({"model": {"width": 1}, "branch": None}, defaults) == {
        "model": {"width": 1, "depth": 2},
        "branch": None,
        "prior": {"bias": 4},
    }


def test_rename_tensors_matches_whole_components():
    tensors = {"head.weight": 1, "head.norm.bias": 2, "header": 3, "unused.weight": 4}
    renames = {"head": "decoder", "head.norm": "norm", "unused": None}
    assert rename_tensors(tensors, renames) == {"decoder.weight": 1, "norm.bias": 2, "header": 3}

"""Run format 2: identity, typed records, checksums and interrupted writes."""

import hashlib
import json
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import slotseg
from slotseg import SlotsegError
from slotseg.methods.model_digest import compute_model_digest
from slotseg.runs.records import Record
from slotseg.runs.run import Run, RunMismatchError
from slotseg.training.schedule import TrainConfig
from tests.helpers.configs import InnerConfig


class Threshold(NamedTuple):
    value: float
    histogram: list[int]


THRESHOLD = Record("threshold", Threshold)
SCHEDULE = TrainConfig(steps=1, batch_size=1, learning_rate=1)
LISTED_FILES = [
    "records/classes.safetensors",
    "records/masks.png",
    "records/threshold.json",
    "stages/basis/weights.safetensors",
    "stages/predictor/config.json",
    "stages/predictor/weights.safetensors",
    "weights.safetensors",
]


def write_run(directory):
    run = Run(directory)
    run.get_stage("basis").finish(nn.Linear(2, 2))
    run.start(InnerConfig(), "data")
    run.save_record(THRESHOLD, Threshold(0.5, [1, 2]))
    run.save_tensors("classes", {"embeddings": torch.ones(4)})
    run.save_image("masks", Image.new("RGB", (2, 2), "red"))
    run.get_stage("predictor").start(SCHEDULE, "data")
    run.get_stage("predictor").finish(nn.Linear(2, 2))
    run.log_metrics({"step": 1, "error": 0.5})
    run.save_checkpoint({"model/weight": torch.ones(1)})
    run.finish(nn.Linear(2, 2))
    return run


def test_run_lists_its_files_with_sha256_checksums(tmp_path):
    write_run(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    assert header["format"] == 2
    assert header["files"] == {
        name: hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in LISTED_FILES
    }


@pytest.mark.parametrize("name", LISTED_FILES)
def test_missing_file_is_named_when_the_run_is_opened(tmp_path, name):
    run = write_run(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(SlotsegError, match=re.escape(f"{tmp_path / name} is missing")):
        run.require_weights()


@pytest.mark.parametrize("name", [name for name in LISTED_FILES if "config" not in name])
def test_changed_byte_is_named_when_the_file_is_read(tmp_path, name):
    run = write_run(tmp_path / "run")
    content = bytearray((run.directory / name).read_bytes())
    content[-1] ^= 1
    (run.directory / name).write_bytes(content)
    with pytest.raises(SlotsegError, match=re.escape(f"{run.directory / name} is corrupt")):
        Run(tmp_path / "copy").copy_from(run)


def test_records_keep_their_type(tmp_path):
    run = write_run(tmp_path)
    assert run.require_record(THRESHOLD).histogram == [1, 2]
    assert run.read_record(Record("absent", int)) is None
    with pytest.raises(SlotsegError, match=r"absent\.json is missing"):
        run.require_record(Record("absent", int))
    with pytest.raises(SlotsegError, match=r"threshold\.json is corrupt"):
        run.read_record(Record("threshold", int))


def test_identity_ignores_inference_and_the_newest_is_stored(tmp_path):
    run, config = write_run(tmp_path), InnerConfig().apply_overrides({"threshold": 0.9})
    run.start(config, "data")
    assert run.read_config(InnerConfig) == config
    assert list(json.loads((tmp_path / "config.json").read_text())["files"]) == LISTED_FILES
    with pytest.raises(RunMismatchError, match="seed=0, not 1"):
        run.start(config.apply_overrides({"seed": 1}), "data")
    with pytest.raises(RunMismatchError, match="other images"):
        run.start(config, "other data")


def test_unfinished_run_gives_the_weights_of_its_checkpoint(tmp_path):
    run = Run(tmp_path)
    run.start(SCHEDULE, "data")
    with pytest.raises(SlotsegError, match="has not finished"):
        run.read_weights()
    digests = set()
    for value in 1.0, 2.0:
        run.save_checkpoint({"model/weight": torch.tensor(value), "best/weight": torch.zeros(1)})
        assert run.read_weights() == {"weight": value}
        digests.add(compute_model_digest(run))
    assert len(digests) == 2


def test_interruption_at_any_rename_leaves_the_old_or_the_new_record(tmp_path, monkeypatch):
    original_replace, values = Path.replace, set()
    for allowed_renames in range(4):
        run, rename_counter = write_run(tmp_path / f"{allowed_renames}"), count()

        def replace_or_interrupt(source, target, counter=rename_counter, limit=allowed_renames):
            if next(counter) == limit:
                raise KeyboardInterrupt
            return original_replace(source, target)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", replace_or_interrupt)
            run.save_record(THRESHOLD, Threshold(0.75, []))
        run.require_finished()
        values.add(run.require_record(THRESHOLD).value)
    assert values == {0.5, 0.75}


def test_delete_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_run(tmp_path).delete()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ([], "not a slotseg run"),
        ({"format": 3}, "Upgrade slotseg"),
        ({"format": 2, "data": "", "settings": []}, "incomplete"),
        ({"format": 2, "data": "", "settings": {}, "files": []}, "incomplete"),
        ({"format": 1, "data": "", "settings": {"task": "vqa"}}, "incomplete"),
    ],
)
def test_invalid_header_is_refused(tmp_path, header, message):
    (tmp_path / "config.json").write_text(json.dumps(header))
    with pytest.raises(SlotsegError, match=message):
        Run(tmp_path).read_settings()


@pytest.mark.slow
def test_segment_names_the_bad_file_of_a_finetuned_run(tmp_path):
    for name, color in {"red": (220, 30, 30), "blue": (30, 30, 220)}.items():
        pixels = np.full((64, 64, 3), 128, np.uint8)
        pixels[16:48, 16:48] = color
        (tmp_path / "examples" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "examples" / name / "0.png")
    slotseg.finetune(tmp_path / "examples", tmp_path / "run")
    for name in "records/classes.safetensors", "records/classes.json", "weights.safetensors":
        path = tmp_path / "run" / name
        content = path.read_bytes()
        path.unlink()
        if name == "weights.safetensors":
            path.write_bytes(content[: -(2**22)] + bytes(2**22))
        with pytest.raises(SlotsegError, match=re.escape(f"{path} is")):
            slotseg.segment([pixels], model=tmp_path / "run")
        path.write_bytes(content)

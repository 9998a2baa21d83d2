"""The command's output, exit status and error messages."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from slotseg.io.cache import ArrayCache
from slotseg.io.output_guard import lock_directory
from slotseg.pipeline.output_directory import DISCOVER_LAYOUT
from tests.helpers.blobs import write_blobs
from tests.helpers.settings import SMALL_SETTINGS, format_set_options

SLOTSEG = [sys.executable, "-m", "slotseg"]


@pytest.fixture
def get_error(run_command):
    """Runs a command that must fail without a traceback, and returns its error line."""

    def run_failing_command(*arguments):
        status, _, errors = run_command(*arguments)
        message = errors.splitlines()[-1]
        assert status == 1
        assert message.startswith("Error: ")
        assert "Traceback" not in errors
        return message

    return run_failing_command


@pytest.mark.slow
def test_help_does_not_import_torch():
    code = "import sys, slotseg.cli; assert not {'torch', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_nothing_is_printed_after_the_summary_line(scenes, tmp_path):
    arguments = [*SLOTSEG, "segment", scenes / "images/000000.png", "--out", tmp_path]
    output = subprocess.check_output(arguments, stderr=subprocess.STDOUT).decode()
    progress, summary = output.splitlines()
    assert progress.startswith("Segmenting")
    assert summary.startswith("Segmented 1 ")


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids control characters in file names")
def test_control_characters_in_paths_are_escaped(run_command, blob_run, tmp_path):
    images = sorted(write_blobs(tmp_path / "images", range(2)).iterdir())
    output_directory = tmp_path / "\x1b[2J"
    status, output, _ = run_command(
        "segment", *images, "--model", blob_run, "--out", output_directory
    )
    assert status == 0
    assert "Segmented 2 images: " in output
    assert "\\x1b[2J/masks" in output


@pytest.mark.slow
def test_characters_outside_the_terminal_encoding_are_escaped(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "SLOTSEG_CACHE": str(tmp_path / "猫")}
    assert b"\\u732b" in subprocess.check_output([*SLOTSEG, "cache"], env=environment)


def test_invalid_paths_are_rejected_before_any_output(get_error, scenes, tmp_path):
    output = ["--out", tmp_path / "out"]
    assert "holds no images" in get_error("discover", tmp_path, *output)
    assert "does not exist" in get_error("discover", tmp_path / "typo", *output)
    assert "not a slotseg run" in get_error("segment", scenes, "--model", tmp_path, *output)
    assert "No annotations" in get_error("eval", "shipped", tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=train.step=3", "Unknown setting 'train.step'. Did you mean 'train.steps'?"),
        ("--set=prior.treshold=3", "Did you mean 'prior.threshold'?"),
        ("--set=trian.steps=3", "Did you mean 'train.steps'?"),
        ("--set=train.steps=many", "'train.steps' cannot be 'many'"),
        ("--set=prior.kind=magic", "predictive, cosine"),
        ("--set=prior.kind=none", "decoder.kind=features"),
        ("--set=seed", "has no value"),
        ("--set=teacher.weights=missing.safetensors", "does not hold the weights"),
        ("--slots=1000", "less than or equal to 100"),
        ("--minutes=0", "greater than 0"),
        ("--kinds=0", "greater than or equal to 1"),
        ("--recipe=quick-video", "gives no masks"),
        ("--device=tpu", "Unknown device"),
    ],
)
def test_invalid_options_are_named(get_error, scenes, tmp_path, option, message):
    assert message in get_error("discover", scenes, "--out", tmp_path, "--recipe=quick", option)


def test_a_failed_download_names_the_setting_for_a_local_file(
    get_error, scenes, tmp_path, monkeypatch
):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("slotseg.backbones.hub.find_cached_file", lambda *_: None)
    monkeypatch.setattr("slotseg.backbones.hub.hf_hub_download", raise_connection_error)
    message = get_error("discover", scenes, "--out", tmp_path)
    assert "could not be downloaded" in message
    assert "no route" in message
    assert "teacher.weights=FILE" in message
    assert not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_existing_output_is_never_replaced(get_error, trained_run, scenes, tmp_path):
    run = trained_run[0]
    same_options = ["--out", run, "--slots=11", "--recipe=quick"]
    same_options += format_set_options(SMALL_SETTINGS)
    (tmp_path / "report.html").write_text("mine")
    assert "did not write it" in get_error("discover", scenes, "--out", tmp_path)
    assert "seed=0, not 1" in get_error("discover", scenes, *same_options, "--seed=1")
    assert "another recipe" in get_error("discover", scenes, "--out", run)
    assert "other images" in get_error("discover", scenes / "images/000000.png", *same_options)
    assert "results of" in get_error("segment", scenes, "--model", run, "--out", run)
    with lock_directory(run, DISCOVER_LAYOUT):
        assert "Another slotseg job" in get_error("discover", scenes, *same_options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("weights.safetensors", b"\x80\x04 a pickle", "weights.safetensors"),
        ("records/teacher.json", b'"another digest"', "teacher.json"),
        ("config.json", b'{"format": 99}', "Upgrade slotseg"),
    ],
)
def test_a_corrupt_or_newer_run_is_rejected(
    get_error, trained_run, scenes, tmp_path, file_name, content, message
):
    run = shutil.copytree(trained_run[0], tmp_path / "run")
    (run / file_name).write_bytes(content)
    assert message in get_error("segment", scenes, "--model", run, "--out", tmp_path / "out")


def test_clearing_the_cache_keeps_other_files(run_command, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path))
    (tmp_path / "mine.txt").write_text("kept")
    ArrayCache("features").put("key", np.zeros(250_000))
    assert run_command("cache")[1].startswith("2 MB")
    assert run_command("cache", "--clear")[1].startswith("0 MB")
    assert (tmp_path / "mine.txt").exists()


@pytest.mark.slow
def test_training_checks_the_free_cache_space(get_error, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    options = ["--out", tmp_path / "out", *format_set_options(SMALL_SETTINGS)]
    assert "The cache needs 3 MB" in get_error("train", "quick", scenes / "images", *options)


def test_describe_prints_each_setting_with_its_docstring(run_command, get_error):
    status, output, _ = run_command("recipes", "scenes/vqa", "--describe")
    assert status == 0
    assert "model.dropout = 0.0\n    The dropout probability in the transformer.\n" in output
    assert "need a recipe name" in get_error("recipes", "--describe")

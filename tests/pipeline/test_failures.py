"""Crashes, interrupts, full disks and missing files lose no work and leave nothing stale."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import slotseg
from slotseg.backbones import pretrained
from slotseg.backbones.vit import VitConfig
from slotseg.io.cache import ArrayCache, get_cache_directory
from slotseg.runs.run import Run
from slotseg.training import loop
from tests.helpers.settings import build_toy_settings, format_set_options


class SimulatedCrash(BaseException):
    pass


def read_weight_files(directory):
    paths = directory.rglob("weights.safetensors")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("shipped", {}),
        ("scenes/lsd", {"lpips.weight": 0}),
        ("super-clevr/vqa", {"slots.lpips.weight": 0}),
        ("quick-video", {}),
        ("scenes/svg-lp", {}),
    ],
)
def test_crash_during_any_write_does_not_change_the_weights(
    recipe, overrides, clips, tmp_path, monkeypatch
):
    if recipe in ("quick-video", "scenes/svg-lp"):
        data = clips / "videos/000000.mp4"
    else:
        data = slotseg.scenes(tmp_path / "data", count=3, size=48)
    settings = build_toy_settings(recipe) | overrides
    original_replace = Path.replace
    written_paths = []
    fatal_writes = set()

    def replace_or_crash(partial_path, path):
        written_paths.append(path)
        if len(written_paths) in fatal_writes:
            # A killed process leaves its temporary file behind.
            partial_path.with_name(f".{len(written_paths):032}.partial").write_bytes(b"truncated")
            raise SimulatedCrash
        return original_replace(partial_path, path)

    def train_run(name):
        monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path / f"{name}-cache"))
        slotseg.train(recipe, data, tmp_path / name, settings=settings, device="cpu")

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Path, "replace", replace_or_crash)
    train_run("expected")
    write_count = len(written_paths)
    fatal_writes.update(random.Random(recipe).sample(range(write_count + 1, 2 * write_count), 3))
    for _ in fatal_writes:
        with pytest.raises(SimulatedCrash):
            train_run("actual")
    train_run("actual")
    assert read_weight_files(tmp_path / "actual") == read_weight_files(tmp_path / "expected") != {}
    assert not list(tmp_path.glob("actual/**/*.partial"))


@pytest.mark.slow
def test_full_disk_keeps_the_last_checkpoint(run_command, clips, tmp_path, monkeypatch):
    original_write = Path.write_bytes
    checkpoint_count = 0

    def write_until_full(path, content):
        nonlocal checkpoint_count
        checkpoint_count += b"progress/step" in content
        if checkpoint_count > 2:
            original_write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write(path, content)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    options = format_set_options(build_toy_settings("quick-video") | {"train.steps": 5})
    status, _, errors = run_command("train", "quick-video", clips, "--out", tmp_path, *options)
    assert status == 1
    assert "no space left on device" in errors.lower()
    assert Run(tmp_path).read_checkpoint()["progress/step"] == 2


@pytest.mark.slow
def test_sigint_saves_a_checkpoint_that_resumes_exactly(clips, tmp_path):
    settings = build_toy_settings("quick-video") | {"train.steps": 100}
    data, run = clips / "videos/000000.mp4", Run(tmp_path / "actual")
    arguments = ["train", "quick-video", data, "--out", run.directory, "--device=cpu"]
    process = subprocess.Popen(
        [sys.executable, "-m", "slotseg", *arguments, *format_set_options(settings)],
        stderr=subprocess.PIPE,
        # Shells start background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not run.read_metrics():
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1].decode()
    assert process.returncode == 130
    assert "Rerun the command to resume" in errors
    assert "Traceback" not in errors
    assert run.read_checkpoint()["progress/step"] >= 10
    for directory in run.directory, tmp_path / "expected":
        slotseg.train("quick-video", data, directory, settings=settings, device="cpu")
    assert read_weight_files(run.directory) == read_weight_files(tmp_path / "expected") != {}


@pytest.mark.slow
def test_sigint_that_a_library_converts_still_exits_130(run_command, scenes, tmp_path, monkeypatch):
    def load_file(path):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError("could not determine the shape") from None

    monkeypatch.setattr(pretrained, "load_file", load_file)
    status, _, errors = run_command("segment", scenes, "--out", tmp_path)
    assert status == 130
    assert errors.startswith("Stopped.")


@pytest.mark.slow
def test_run_opens_without_its_local_backbone_file(scenes, tmp_path):
    downloaded = pretrained.download_file(f"timm/{VitConfig().name}", "model.safetensors", "")
    weights_path = shutil.copy(downloaded, tmp_path)
    image = scenes / "images/000000.png"
    settings = build_toy_settings("adapt") | {"teacher.weights": weights_path}
    expected = slotseg.discover(image, tmp_path / "run", settings=settings)[0].labels
    Path(weights_path).unlink()
    moved_run = (tmp_path / "run").rename(tmp_path / "moved")
    assert np.array_equal(slotseg.segment(image, model=moved_run)[0].labels, expected)


@pytest.mark.slow
def test_video_run_refuses_other_backbone_weights(clips, tmp_path, monkeypatch):
    recipe, clip = "scenes/vgg-control", clips / "videos/000000.mp4"
    slotseg.train(recipe, clip, tmp_path, settings=build_toy_settings(recipe))
    monkeypatch.setattr(pretrained, "_compute_weights_digest", lambda _: "another")
    with pytest.raises(slotseg.SlotsegError, match=r"perception\.weights': 'FILE'"):
        slotseg.predict(tmp_path, clip)


def test_cache_deletes_only_old_partial_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path))
    old, new = (get_cache_directory() / f"features/.{name}.partial" for name in ("old", "new"))
    old.parent.mkdir(parents=True)
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    ArrayCache("features")
    assert (old.exists(), new.exists()) == (False, True)


def test_concurrent_cache_writers_read_complete_arrays(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTSEG_CACHE", str(tmp_path))
    array = np.arange(500_000)

    def write_and_verify(_):
        cache = ArrayCache("shared")
        cache.put("key", array)
        return np.array_equal(cache.require_array("key"), array)

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(write_and_verify, range(40)))

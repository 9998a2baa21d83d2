"""Fixtures and process-wide setup for all tests."""

import os
import sys
from functools import partial

import numpy as np
import pillow_heif
import pytest
import torch

import slotseg
from slotseg import cli
from slotseg.api.methods import METHODS, RECIPES
from slotseg.core import hardware
from tests.helpers.blobs import BlobsConfig, BlobsMethod
from tests.helpers.paths import REPOSITORY_ROOT, SHARED_DIRECTORY
from tests.helpers.settings import SMALL_SETTINGS

# Subprocesses import this checkout, whichever one is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(REPOSITORY_ROOT / "src"), os.environ.get("PYTHONPATH")])
)

# So that tests can write HEIC files.
pillow_heif.register_heif_opener()

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # Each worker, with the commands that it starts, is limited to its fraction of the cores.
    os.environ["OMP_NUM_THREADS"] = str(threads := max(1, os.cpu_count() // int(workers)))
    torch.set_num_threads(threads)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SLOTSEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return slotseg.scenes(tmp_path_factory.mktemp("scenes"), count=10, size=128)


@pytest.fixture(scope="session")
def three_scenes(tmp_path_factory):
    return slotseg.scenes(tmp_path_factory.mktemp("three"), count=3, size=48)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return slotseg.scenes(tmp_path_factory.mktemp("clips"), count=10, size=32, frames=8)


@pytest.fixture(scope="session")
def trained_run(scenes, tmp_path_factory):
    """A finished run on `scenes`, and its results. Tests leave it unchanged."""
    directory = tmp_path_factory.mktemp("run")
    return directory, slotseg.discover(
        scenes, directory, recipe="quick", slots=11, settings=SMALL_SETTINGS
    )


@pytest.fixture(scope="session")
def shared_data():
    directory = SHARED_DIRECTORY / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is absent")
    return directory


@pytest.fixture
def fp32_cpu(monkeypatch):
    """Computes on the CPU in fp32, so that results agree closely across processors."""
    monkeypatch.setattr(hardware, "_select_cpu_precision", lambda: "fp32")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Runs the command in this process; returns its status, output and error output."""

    def invoke_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["slotseg", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return invoke_main


@pytest.fixture
def blob_run(tmp_path_factory, monkeypatch):
    """A run of the method in blobs.py, which is also the recipe "blobs" while the test lasts."""
    monkeypatch.setitem(METHODS, "blobs", BlobsMethod)
    monkeypatch.setitem(RECIPES, "blobs", BlobsConfig)
    directory = tmp_path_factory.mktemp("blobs")
    slotseg.train("blobs", [np.zeros((4, 4, 3), np.uint8)], directory)
    for calls in "segmented", "trained":
        monkeypatch.setattr(BlobsMethod, calls, [])
    return directory


@pytest.fixture
def segment(blob_run):
    """`slotseg.segment`, with a model that costs nothing."""
    return partial(slotseg.segment, model=blob_run)

"""Two CPU processes on loopback give the results of one."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import slotseg
from slotseg.runs.run import Run
from tests.helpers.settings import build_toy_settings, format_set_options

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.cpu_count() < 2, reason="two processes need two cores"),
]
CHECKPOINT_EVERY_STEP_SCRIPT = """
import warnings
from slotseg import cli
from slotseg.training import loop
warnings.filterwarnings("error", message=".*broadcast_buffers")
loop.CHECKPOINT_INTERVAL_SECONDS = 0
cli.main()
"""


@pytest.fixture(autouse=True)
def single_thread(monkeypatch):
    """Rounding depends on the thread count, and Adam amplifies rounding errors to whole steps."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    original_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original_count)


def start_two_processes(*arguments, program=("-m", "slotseg")):
    command = [sys.executable, *program, *arguments, "--devices=2", "--device=cpu"]
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def test_training_matches_one_process_after_a_kill_and_inside_a_slurm_job(
    three_scenes, tmp_path, monkeypatch
):
    for name, value in {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 7, "PROCID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    script_path = tmp_path / "script.py"
    script_path.write_text(CHECKPOINT_EVERY_STEP_SCRIPT)
    name, images, run = "scenes/stego", three_scenes / "images", Run(tmp_path / "two")
    settings = build_toy_settings(name) | {
        "train.steps": 30,
        "train.batch_size": 5,
        "train.muon": False,
        "train.learning_rate": 1e-4,
        "teacher.precision": "fp32",
    }
    arguments = ["train", name, images, "--out", run.directory, *format_set_options(settings)]
    process = start_two_processes(*arguments, program=[script_path])
    while process.poll() is None and not (run.directory / "checkpoint.safetensors").exists():
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert not run.is_finished
    process = start_two_processes(*arguments, "--set=train.validate_every=30", "--logger=csv")
    assert process.communicate()[0] == f"The run is in {run.directory}\n"
    assert len(list(run.directory.glob("logs/csv/*"))) == 1

    expected = Run(tmp_path / "one")
    settings |= {"train.accumulate": 2, "train.validate_every": 30}
    slotseg.train(name, images, expected.directory, settings=settings, device="cpu")
    torch.testing.assert_close(run.read_weights(), expected.read_weights(), rtol=0, atol=2e-4)
    assert run.read_metrics() == [pytest.approx(row, rel=0.02) for row in expected.read_metrics()]


def test_discover_writes_each_image_once(scenes, tmp_path):
    settings = {
        "train.steps": 0,
        "train.select_best_every": None,
        "max_images": 1,
        "labels.inference.quality": "fast",
        "views.fast": [[0.87, False]],
    }
    options = format_set_options({key: json.dumps(value) for key, value in settings.items()})
    images = scenes / "images"
    assert start_two_processes("discover", images, "--out", tmp_path / "two", *options).wait() == 0
    slotseg.discover(images, tmp_path / "one", settings=settings, device="cpu")
    actual, expected = (tmp_path / name / "annotations.json" for name in ("two", "one"))
    assert actual.read_text() == expected.read_text()


def test_eval_under_torchrun_counts_each_frame_once(tmp_path):
    clips = slotseg.scenes(tmp_path, count=3, size=64, frames=2)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "-m", "slotseg", "eval", "shipped", clips, "--json"]
    scores = json.loads(subprocess.check_output([*command, "--device=cpu"]))
    expected = slotseg.eval("shipped", clips, device="cpu")
    assert (scores["images"], scores["whole_clip"]["images"]) == (6, 3)
    assert [scores["fg_ari"], scores["ap50"]] == pytest.approx([expected.fg_ari, expected.ap50])


def test_too_many_devices_are_refused(three_scenes):
    with pytest.raises(slotseg.SlotsegError, match="allows `devices` from 1 to"):
        slotseg.segment(three_scenes, devices=10_000)

"""Times each command in a new process, and then its function in this one."""

import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

import slotseg
from slotseg.io.frames import DEFAULT_FRAME_RATE
from slotseg.io.video_writer import open_video_writer
from slotseg.reporting.tables import Table

PHOTO_COUNT = 100
LARGE_PHOTO_COUNT = 8
FRAME_COUNT = 60
STEP_COUNT = 20
POSITIONAL = "images", "recipe", "run", "data", "clip"


def time_subprocess(*arguments: object) -> list[str]:
    """Runs a command in a new process, and returns its seconds and peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "slotseg", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    # A child starts with its parent's peak, so its own is read while it runs.
    status, peak = Path(f"/proc/{process.pid}/status"), 0
    while process.poll() is None:
        lines = status.read_text().splitlines()
        peak = next((int(line.split()[1]) for line in lines if "VmHWM" in line), peak)
        time.sleep(0.02)
    assert process.returncode == 0, arguments
    return [f"{time.perf_counter() - start:.2f}", f"{peak / 1024:.0f}"]


def link_photos(photos: list[Path], count: int, directory: Path) -> Path:
    """Creates and returns a directory of `count` symbolic links that cycle through `photos`."""
    directory.mkdir()
    for index, photo in enumerate(islice(cycle(photos), count)):
        (directory / f"{index}{photo.suffix}").symlink_to(photo.resolve())
    return directory


def write_large_inputs(photos: list[Path], directory: Path) -> tuple[Path, Path]:
    """Writes a directory of 12-megapixel photos and a 1080p video, and returns both paths."""
    (directory / "large").mkdir()
    for index, photo in enumerate(photos[-LARGE_PHOTO_COUNT:]):
        Image.open(photo).convert("RGB").resize((4000, 3000)).save(directory / f"large/{index}.jpg")
    write_panning_video(directory / "video.mp4", photos[-1], FRAME_COUNT, 1080)
    return directory / "large", directory / "video.mp4"


def write_panning_video(path: Path, photo: Path, frame_count: int, height: int) -> None:
    """Writes a 16:9 video that pans across `photo`."""
    width = height * 16 // 9
    panorama = np.asarray(
        Image.open(photo).convert("RGB").resize((width + 4 * frame_count, height))
    )
    with open_video_writer(path, DEFAULT_FRAME_RATE) as add_frame:
        for frame in range(frame_count):
            add_frame(np.ascontiguousarray(panorama[:, 4 * frame : 4 * frame + width]))


def time_commands(photos: list[Path], directory: Path) -> Table:
    """Times each command, with inputs made from `photos` and all files under `directory`."""
    large, video = write_large_inputs(photos, directory)
    small_set, large_set = (
        link_photos(photos, count, directory / str(count))
        for count in (PHOTO_COUNT, 10 * PHOTO_COUNT)
    )
    scenes = slotseg.scenes(directory / "scenes", count=40, size=64)
    clips = slotseg.scenes(directory / "clips", count=10, size=64, frames=15)
    rows = [["--help", *time_subprocess("--help"), ""]]

    def time_job(label: str, name: str, **values: object) -> Path:
        """Adds a table row, and returns the command's output path."""
        outputs = (
            [] if name == "eval" else [directory / f"{len(rows)}-{suffix}" for suffix in ("a", "b")]
        )
        arguments = [
            value if key in POSITIONAL else f"--{key.replace('_', '-')}={value}"
            for key, value in values.items()
        ]
        os.environ["SLOTSEG_CACHE"] = str(directory / f"cache-{len(rows)}-a")
        row = [label, *time_subprocess(name, *arguments, *(f"--out={out}" for out in outputs[:1]))]
        os.environ["SLOTSEG_CACHE"] = str(directory / f"cache-{len(rows)}-b")
        inputs = [values.pop(key) for key in list(values) if key in POSITIONAL]
        start = time.perf_counter()
        getattr(slotseg, name)(*inputs, **values, **({"out": outputs[1]} if outputs else {}))
        rows.append([*row, f"{time.perf_counter() - start:.2f}"])
        print(*rows[-1], flush=True)
        return outputs[0] if outputs else directory

    time_job("segment, one photo", "segment", images=photos[0])
    time_job("segment, one photo, best", "segment", images=photos[0], quality="best")
    time_job(f"segment, {PHOTO_COUNT} photos", "segment", images=small_set)
    time_job(f"segment, {10 * PHOTO_COUNT:,} photos", "segment", images=large_set)
    time_job(f"segment, {LARGE_PHOTO_COUNT} photos of 12 megapixels", "segment", images=large)
    time_job(f"segment, {FRAME_COUNT} frames at 1080p", "segment", images=video)
    time_job(f"discover, {PHOTO_COUNT} photos", "discover", images=small_set)
    time_job("eval, 40 scenes", "eval", run="shipped", data=scenes)
    run = time_job(
        f"train scenes/bo-qsa, {STEP_COUNT} steps",
        "train",
        recipe="scenes/bo-qsa",
        data=scenes,
        steps=STEP_COUNT,
    )
    time_job("compose", "compose", run=run, data=scenes)
    time_job("report", "report", run=run)
    questions = {"recipe": "scenes/vqa", "data": scenes, "steps": STEP_COUNT, "slots_from": run}
    time_job(f"train scenes/vqa, {STEP_COUNT} steps", "train", **questions)
    run = time_job(
        f"train quick-video, {STEP_COUNT} steps",
        "train",
        recipe="quick-video",
        data=clips,
        steps=STEP_COUNT,
    )
    time_job("predict", "predict", run=run, clip=clips / "videos/000000.mp4")
    header = ["Job", "Command, s", "Peak memory, MB", "Function, s"]
    return Table("Commands", header, rows)

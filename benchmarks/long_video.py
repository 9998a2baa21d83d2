"""Measures the speed and peak memory of tracking a video, and of the same video repeated.

python benchmarks/long_video.py RUN VIDEO [--repeats 1 10]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import slotseg
from slotseg.io.frames import read_frame_rate
from slotseg.io.sources import Source
from slotseg.io.video_writer import open_video_writer

LIVE_FRAME_COUNT = 150


def measure_command(run: str, video_path: Path, repeat_count: int) -> str:
    """Returns the table row for `slotseg segment` in a new process, on the repeated video."""
    source = Source(video_path)
    with tempfile.TemporaryDirectory() as directory:
        repeated_path = Path(directory, "repeated.mp4")
        with open_video_writer(repeated_path, read_frame_rate(video_path)) as add_frame:
            for _ in range(repeat_count):
                for image in source:
                    add_frame(image.pixels)
        command = [sys.executable, "-m", "slotseg", "segment", repeated_path, "--model", run]
        command += ["--out", Path(directory, "out")]
        start_time = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"slotseg segment failed with wait status {status}.")
    frame_count = repeat_count * len(source)
    return (
        f"| segment | {frame_count} | {frame_count / seconds:.1f} | {usage.ru_maxrss / 1024:.0f} |"
    )


def measure_live_tracker(run: str, video_path: Path) -> str:
    """Returns the table row for `model.tracker()`, on frames that are already decoded."""
    tracker = slotseg.load(run).tracker()
    frames = [image.pixels for image in islice(Source(video_path), LIVE_FRAME_COUNT)]
    start_time = time.perf_counter()
    for pixels in frames:
        tracker.update(pixels)
    seconds = time.perf_counter() - start_time
    return f"| model.tracker() | {len(frames)} | {len(frames) / seconds:.1f} | |"


def main() -> None:
    """Prints the measurements as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("video", type=Path)
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    print("| Job | Frames | Frames/s | Peak memory, MB |\n| --- | --- | --- | --- |")
    for repeat_count in arguments.repeats:
        print(measure_command(arguments.run, arguments.video, repeat_count), flush=True)
    print(measure_live_tracker(arguments.run, arguments.video))


if __name__ == "__main__":
    main()

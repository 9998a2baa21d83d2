"""Times `slotseg segment` against another version of slotseg, in new processes that alternate.

git worktree add BASELINE 8b6ec84
python benchmarks/release_ratio.py BASELINE/src INPUT [INPUT ...] --out RESULTS [--moving]

Each version's results stay under RESULTS, for `benchmarks/tracking.py`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import slotseg


def time_segment(source_directory: Path, arguments: list[str], output: Path) -> tuple[float, float]:
    """Returns the wall and CPU seconds of `segment` from the package in `source_directory`."""
    command = [sys.executable, "-m", "slotseg", "segment", *arguments, "--out", output]
    environment = os.environ | {"PYTHONPATH": str(source_directory)}
    start_time = time.perf_counter()
    process = subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"slotseg segment from {source_directory} failed with wait status {status}.")
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime


def main() -> None:
    """Prints one table row for each input."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("inputs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="A directory that does not exist.")
    parser.add_argument("--moving", action="store_true")
    options = parser.parse_args()
    # An earlier run's cache would make a job instant.
    options.out.mkdir()
    versions = {"current": Path(slotseg.__file__).parents[1], "baseline": options.baseline}
    print("| Input | Seconds | Baseline | Ratio | Ratio of CPU time |")
    for index, path in enumerate(options.inputs):
        arguments = [str(path), "--moving"] if options.moving else [str(path)]
        (seconds, cpu_seconds), (base_seconds, base_cpu_seconds) = (
            time_segment(directory, arguments, options.out / f"{index}-{name}")
            for name, directory in versions.items()
        )
        ratios = f"{base_seconds / seconds:.2f} | {base_cpu_seconds / cpu_seconds:.2f}"
        print(f"| {path} | {seconds:.1f} | {base_seconds:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

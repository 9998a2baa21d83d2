"""Kills `slotseg segment` at random, and compares its files with an uninterrupted job's.

python benchmarks/kills.py PHOTOS [--count 300] [--frames 200] [--kills 20]

The input is `count` of the photos, and a video that pans over one of them.
"""

import argparse
import filecmp
import random
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from speed_commands import linked, write_pan

from slotseg.io.images import IMAGE_SUFFIXES
from slotseg.io.listing import list_files

# Runs the command, and prints a line for each image that the model has segmented.
INSTRUMENTED_COMMAND = """
from slotseg import cli
from slotseg.methods.segmenter import Segmenter
original_segment = Segmenter.segment
def segment_and_print(*arguments):
    print("ready", flush=True)
    for image, result in original_segment(*arguments):
        print("image", flush=True)
        yield image, result
Segmenter.segment = segment_and_print
cli.run()
"""


def run_segment(
    inputs: Path, output_directory: Path, kill_after: int | None = None, delay: float = 0
) -> tuple[int, bool]:
    """Runs the command, and kills it `delay` seconds after `kill_after` images.

    Returns:
        The number of images that it segmented, and whether it was killed before it ended.
    """
    command = [sys.executable, "-c", INSTRUMENTED_COMMAND]
    command += ["segment", str(inputs), "--yolo", "--out", str(output_directory)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        lines = list(islice(process.stdout, None if kill_after is None else 1 + kill_after))
        if kill_after is not None:
            time.sleep(delay)
            process.kill()
        lines += process.stdout
    assert process.returncode <= 0, "segment failed"
    return lines.count(b"image\n"), process.returncode < 0


def list_file_names(directory: Path) -> set[str]:
    """Returns the relative path of every file below `directory`."""
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def main() -> None:
    """Prints the comparison, and exits with status 1 if a file differs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    for name, default in ("count", 300), ("frames", 200), ("kills", 20), ("seed", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    photos = list_files(options.photos, IMAGE_SUFFIXES)
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as root:
        expected, actual = Path(root, "expected"), Path(root, "actual")
        inputs = linked(photos, options.count, Path(root, "in"))
        write_pan(inputs / f"{options.count // 2}-pan.mp4", photos[-1], options.frames, 360)
        image_count, _ = run_segment(inputs, expected)
        segmented_count = kill_count = 0
        # Kill points count images, so they do not depend on the machine's speed. Those beyond the
        # last image fall into the export stage.
        kill_points = [rng.randrange(round(1.15 * image_count)) for _ in range(options.kills)]
        for kill_point in sorted(kill_points):
            delay = rng.uniform(0, 0.1 if kill_point < image_count else 1.5)
            kill_after = max(0, min(kill_point, image_count) - segmented_count)
            new_count, was_killed = run_segment(inputs, actual, kill_after, delay)
            segmented_count += new_count
            kill_count += was_killed
        segmented_count += run_segment(inputs, actual)[0]
        names = list_file_names(expected) | list_file_names(actual)
        equal_names, _, _ = filecmp.cmpfiles(expected, actual, names, shallow=False)
    repeated_count = segmented_count - image_count
    print(f"{kill_count} kills; {repeated_count} of {image_count} images were segmented twice")
    print(f"{len(equal_names)} of {len(names)} files equal those of the uninterrupted job")
    sys.exit(len(equal_names) != len(names))


if __name__ == "__main__":
    main()

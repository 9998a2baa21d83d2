"""Times slotseg against its baselines in one run, and every command on small and large inputs.

python benchmarks/speed.py [PHOTOS] [--only segment best muon steps commands] [--device cuda]

Without PHOTOS it uses generated images. `steps` uses random weights, and needs no download.
`best` runs only if it is named, and needs the extra `peers`.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import timm
import torch
from speed_commands import time_commands
from speed_steps import RECIPES, time_muon, time_steps

import slotseg
from slotseg.core.hardware import Hardware, select_hardware
from slotseg.io.images import IMAGE_SUFFIXES, read_image
from slotseg.io.listing import list_files
from slotseg.io.sources import subsample_indices
from slotseg.reporting.tables import Table

BASELINE = "vit_small_patch14_dinov2.lvd142m"
SECTIONS = "segment", "muon", "steps", "commands"
BEST_QUALITY_PHOTO_COUNT = 72


@torch.inference_mode()
def measure_baseline_throughput(hardware: Hardware) -> float:
    """Returns the baseline's images per second, at the faster of two batch sizes."""
    model = timm.create_model(BASELINE, img_size=224).to(hardware.device).eval()
    rates = []
    sizes = (64, 256) if hardware.device.type == "cuda" else (1, 8)
    images = torch.zeros(3 * max(sizes), 3, 224, 224, device=hardware.device)
    for size in 2 * sizes:
        start = time.perf_counter()
        for batch in images.split(size):
            model(batch).cpu()
        rates.append(len(images) / (time.perf_counter() - start))
    return max(rates)


def time_segment(photos: Path, directory: Path, hardware: Hardware) -> Table:
    """Times `segment`, and the baseline before and after it, since a machine's speed drifts."""
    before = measure_baseline_throughput(hardware)
    start = time.perf_counter()
    count = len(slotseg.segment(photos, directory / "masks", device=hardware.device.type))
    rate = count / (time.perf_counter() - start)
    after = measure_baseline_throughput(hardware)
    row = [
        str(count),
        *(f"{value:.1f}" for value in (rate, before, after)),
        f"{rate / max(before, after):.2f}",
    ]
    header = ["Photos", "Images/s", "timm before", "timm after", "Ratio to the faster"]
    return Table("segment, from JPEG to all files written", header, [row])


def time_best(photos: list[Path], directory: Path, hardware: Hardware) -> Table:
    """Times quality `best` on many photos, and SAM, whose cost is constant, on one."""
    from peers import load_sam

    subset = [photos[index] for index in subsample_indices(len(photos), BEST_QUALITY_PHOTO_COUNT)]
    predict_masks = load_sam()
    pixels = read_image(subset[0])
    start = time.perf_counter()
    predict_masks(pixels)
    sam_seconds = time.perf_counter() - start
    start = time.perf_counter()
    slotseg.segment(subset, directory / "best", quality="best", device=hardware.device.type)
    seconds = (time.perf_counter() - start) / len(subset)
    row = [
        str(len(subset)),
        *(f"{value:.2f}" for value in (seconds, sam_seconds, sam_seconds / seconds)),
    ]
    return Table("segment --quality best", ["Photos", "Seconds each", "SAM", "Ratio"], [row])


def main() -> None:
    """Prints a Markdown table for each selected section."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*SECTIONS, "best"], default=SECTIONS)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    hardware = select_hardware(options.device)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["SLOTSEG_CACHE"] = name
        photos = options.photos
        if photos is None and options.only != ["steps"]:
            photos = slotseg.scenes(directory / "photos", count=200) / "images"
        jobs = {
            "segment": lambda: time_segment(photos, directory, hardware),
            "best": lambda: time_best(list_files(photos, IMAGE_SUFFIXES), directory, hardware),
            "muon": lambda: time_muon(photos, hardware),
            "steps": lambda: time_steps(options.recipes, directory, hardware),
            "commands": lambda: time_commands(list_files(photos, IMAGE_SUFFIXES), directory),
        }
        for section in options.only:
            table = jobs[section]()
            print(f"### {table.title}\n\n{table.to_markdown()}\n", flush=True)


if __name__ == "__main__":
    main()

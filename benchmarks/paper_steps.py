"""Builds every paper-size recipe at its true size, and takes real training steps in each stage.

python benchmarks/paper_steps.py [RECIPE ...]

Only the batch size, the step counts and the data are small. DINOv2 replaces DINO's weights.
"""

import argparse
import tempfile
import time
from pathlib import Path

import slotseg
from slotseg.api.methods import RECIPES, load_recipe
from slotseg.core.config import flatten_settings
from slotseg.runs.run import Run

DINO = "vit_small_patch8_224.dino"
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
PAPER_DATASETS = "movi-c", "super-clevr", "ptr", "bair"


def build_short_overrides(name: str) -> dict[str, object]:
    """Returns the overrides that cut the recipe `name` to two steps of two examples."""
    overrides: dict[str, object] = {}
    for key, value in flatten_settings(load_recipe(name).model_dump()).items():
        if key.endswith(("train.steps", "train.batch_size")):
            overrides[key] = 2
        elif value == DINO:
            overrides[key] = DINOV2
    return overrides


def run_recipe(name: str, data: Path) -> None:
    """Trains the shortened recipe `name`, and prints its size, time and losses."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        slotseg.train(name, data, directory, settings=build_short_overrides(name))
        seconds = time.perf_counter() - start
        run = Run(Path(directory))
        millions = sum(tensor.numel() for tensor in run.read_weights().values()) / 1e6
        losses = {key: round(value, 3) for key, value in run.read_metrics()[-1].items()}
    print(f"{name}: {millions:.1f}M weights, {seconds:.0f} s, {losses}", flush=True)


def main() -> None:
    """Runs the selected recipes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*")
    paper_size_names = [name for name in RECIPES if name.partition("/")[0] in PAPER_DATASETS]
    with tempfile.TemporaryDirectory() as directory:
        images = slotseg.scenes(Path(directory, "scenes"), count=3)
        clips = slotseg.scenes(Path(directory, "clips"), count=2, size=64, frames=15)
        for name in parser.parse_args().recipes or paper_size_names:
            run_recipe(name, clips if load_recipe(name).task == "video" else images)


if __name__ == "__main__":
    main()

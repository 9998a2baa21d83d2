"""Trains the mask refiner on unlabelled photos. The same command resumes.

python scripts/train_refiner.py PHOTOS [PHOTOS ...] --out RUN [--ship]
"""

import argparse
from pathlib import Path

from slotseg.core.hardware import select_hardware
from slotseg.io.sources import Source
from slotseg.methods.instance.refiner.inference import REFINER_RUN
from slotseg.methods.instance.refiner.network import MaskRefiner
from slotseg.methods.instance.refiner.training import RefinerRecipe, train_refiner
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run


def main() -> None:
    """Trains the run that the command line names, and packages it on request."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--ship", action="store_true", help="Replaces the packaged refiner.")
    options = parser.parse_args()
    recipe, run = RefinerRecipe(), Run(options.out)
    train_refiner(recipe, run, TrainingData(Source(options.photos)), select_hardware())
    if options.ship:
        model = run.load_model(lambda: MaskRefiner(recipe.model))
        REFINER_RUN.delete()
        REFINER_RUN.start(recipe, run.read_data_digest())
        REFINER_RUN.finish(model.half())


if __name__ == "__main__":
    main()

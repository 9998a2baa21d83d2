"""Trains the paper's predictor without labels, and measures how well it separates objects.

python benchmarks/pair_auc.py TRAINING_IMAGES... --score DATA --out DIRECTORY [--set KEY=JSON ...]

The teacher and the predictor are those of scenes/predictive-prior; no slot model is trained. Pairs
are uniform continuous positions, as in the pair loss. The same command resumes.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from slotseg.api.methods import load_recipe
from slotseg.core.hardware import select_hardware
from slotseg.datasets import open_dataset
from slotseg.evaluation.pairs import compute_roc_auc
from slotseg.evaluation.protocols import get_protocol
from slotseg.io.sources import Source
from slotseg.methods.slots.pair_evaluation import LabelledPairs, PairEvaluator
from slotseg.methods.slots.priors.threshold import compute_score_histogram, find_valleys
from slotseg.methods.slots.training.stages import SlotStages
from slotseg.methods.training_data import TrainingData
from slotseg.reporting import plots
from slotseg.runs.run import Run


def parse_arguments() -> argparse.Namespace:
    """Returns the command line's options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--score", nargs="+", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=JSON")
    parser.add_argument("--max-images", type=int, default=300, help="of each scored data set")
    return parser.parse_args()


def print_scores(name: str, scores: np.ndarray, pairs: LabelledPairs) -> None:
    """Prints the AUCs of `scores`, and the valleys of their histogram."""
    on_objects = compute_roc_auc(scores[pairs.on_objects], pairs.same[pairs.on_objects])
    anywhere = compute_roc_auc(scores, pairs.same)
    histogram = compute_score_histogram(scores)
    valleys = (find_valleys(histogram) + 0.5) * 2 / len(histogram) - 1
    print(
        f"{name}: AUC {on_objects:.3f} on objects, {anywhere:.3f} on all pairs; "
        f"valleys at {valleys.round(2).tolist()}"
    )


def main() -> None:
    """Trains the predictor, and scores it on each data set."""
    options = parse_arguments()
    overrides = {key: json.loads(value) for key, value in (s.split("=", 1) for s in options.set)}
    config = load_recipe("scenes/predictive-prior").apply_overrides(overrides)
    run, hardware = Run(options.out / "run"), select_hardware()
    stages = SlotStages(config, run, hardware)
    stages.start(TrainingData(Source(options.images)))
    stages.train_predictor()
    evaluator = PairEvaluator(config, run, hardware, get_protocol("dinosaur"), stages.reader)
    for path in options.score:
        pairs = evaluator.score_pairs(open_dataset(path).subsample(options.max_images).samples)
        print(path)
        print_scores("predictor", pairs.prior, pairs)
        print_scores("cosine", pairs.cosine, pairs)
        np.savez_compressed(options.out / f"{path.name}-pairs.npz", **pairs._asdict())
        threshold = config.training.prior.choose_threshold(
            compute_score_histogram(pairs.prior), config.model.grouping.slots
        )
        svg = plots.plot_pair_histogram(pairs.prior, pairs.same, threshold)
        (options.out / f"{path.name}-histogram.svg").write_bytes(svg)


if __name__ == "__main__":
    main()

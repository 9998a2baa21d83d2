"""Compares the priors of the quick recipe on one annotated data set, as a Markdown table.

python benchmarks/priors.py IMAGES DATA --out DIRECTORY [--slots K]

Each row trains on IMAGES without labels and is scored on DATA. The same command resumes.
"""

import argparse
from pathlib import Path
from statistics import mean

from rows import format_mean

from slotseg.core.hardware import select_hardware
from slotseg.datasets import open_dataset
from slotseg.datasets.base import Dataset
from slotseg.evaluation.pairs import compute_roc_auc
from slotseg.evaluation.protocols import get_protocol
from slotseg.io.sources import Source
from slotseg.methods.mask_scores import score_masks
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.slots.pair_evaluation import PairEvaluator
from slotseg.methods.slots.segmenter import SlotSegmenter
from slotseg.methods.slots.teacher import FeatureReader
from slotseg.methods.slots.training.stages import SlotStages
from slotseg.methods.training_data import TrainingData
from slotseg.runs.records import Record
from slotseg.runs.run import Run

ROWS = {
    "Untrained": {"prior.kind": "cosine", "train.steps": 0},
    "No prior": {"prior.kind": "none", "decoder.kind": "features"},
    "Cosine": {"prior.kind": "cosine"},
    "Neighbour predictor": {},
}
SCORES = Record("scores", list[float])


def score_run(
    config: SlotsConfig, run: Run, dataset: Dataset, reader: FeatureReader
) -> list[float]:
    """Returns the pair AUC, FG-ARI, mBO and segment count of a trained run."""
    hardware = select_hardware()
    scores = score_masks(SlotSegmenter(run, config, hardware, reader), dataset)
    evaluator = PairEvaluator(config, run, hardware, get_protocol(dataset.protocol), reader)
    pairs = evaluator.score_pairs(dataset.samples)
    auc = compute_roc_auc(pairs.prior[pairs.on_objects], pairs.same[pairs.on_objects])
    return [auc, scores.fg_ari, scores.mbo, scores.segments]


def format_row(name: str, results: list[list[float]]) -> str:
    """Returns the Markdown row of the results of `score_run` for each seed."""
    auc, fg_ari, mbo, segment_counts = map(list, zip(*results, strict=True))
    cells = [
        name,
        "" if name in ("Untrained", "No prior") else f"{mean(auc):.3f}",
        format_mean(fg_ari, "FG-ARI"),
        format_mean(mbo, "mBO"),
        f"{mean(segment_counts):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Trains and scores each row."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--slots", type=int, default=7)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    hardware, dataset = select_hardware(), open_dataset(options.data)
    protocol = get_protocol(dataset.protocol)
    reader = FeatureReader(SlotsConfig().model.teacher.build(hardware))
    images = (protocol.crop_array(sample.read_image()) for sample in dataset.samples)
    reader.cache_layers(images, len(dataset.samples))

    print("| Prior | Pair AUC | FG-ARI | mBO | Segments |\n| --- | --- | --- | --- | --- |")
    for index, (name, overrides) in enumerate(ROWS.items()):
        results = []
        for seed in range(1 if name == "Untrained" else options.seeds):
            row_overrides = overrides | {"seed": seed, "grouping.slots": options.slots}
            config = SlotsConfig().apply_overrides(row_overrides)
            run = Run(options.out / f"row-{index}-seed-{seed}")
            if run.read_record(SCORES) is None:
                SlotStages(config, run, hardware).train(TrainingData(Source(options.images)))
                run.save_record(SCORES, score_run(config, run, dataset, reader))
            results.append(run.require_record(SCORES))
        print(format_row(name, results), flush=True)


if __name__ == "__main__":
    main()

"""Scores a model on a whole data set, on its tuning half and on its held-out half.

python benchmarks/tuning_splits.py DATA [--model RUN] [--quality fast best] [--protocol coco]
    [--set KEY=VALUE ...]

The halves are `slotseg eval --subset 0::2` and `--subset 1::2`; this script predicts each image
once for all rows. Under the coco protocol, AP is given both with and without the cap of 100 masks
an image. Images that the run was trained on are scored too.
"""

import argparse
import sys

import slotseg
from slotseg.cli.options import parse_settings
from slotseg.evaluation.protocols import PROTOCOLS
from slotseg.io.cache import hash_array
from slotseg.reporting.tables import Table

SUBSETS = {"tuning": "0::2", "held out": "1::2", "both": None}
COLUMNS = {
    "FG-ARI": "fg_ari",
    "mBO": "mbo",
    "mIoU": "miou",
    "AP50": "ap50",
    "Precision": "precision",
    "Recall": "recall",
    "Segments": "segments",
}
COCO_COLUMNS = {"AP": "ap", "AP50 uncapped": "all_ap50", "AP uncapped": "all_ap", "AR": "ar"} | {
    f"{metric.upper()} {size}": f"{metric}_{size}"
    for metric in ("ap", "ar")
    for size in ("small", "medium", "large")
}


def cache_predictions(model):
    """Returns a callable that runs `model` once for each distinct image."""
    results = {}

    def predict(pixels):
        digest = hash_array(pixels)
        if digest not in results:
            results[digest] = model(pixels)
        return results[digest]

    return predict


def score_subset(predict, data, protocol, subset):
    """Returns the table cells of one subset, by column title."""
    scores = slotseg.eval(predict, data, protocol=protocol, subset=subset)._asdict()
    columns = COLUMNS
    if scores["protocol"] == "coco":
        uncapped = slotseg.eval(
            predict, data, protocol=protocol, subset=subset, max_detections=sys.maxsize
        )
        scores |= {"all_ap50": uncapped.ap50, "all_ap": uncapped.ap}
        columns = COLUMNS | COCO_COLUMNS
    return {
        title: "" if scores[key] is None else f"{scores[key]:.1f}" for title, key in columns.items()
    }


def main():
    """Prints one Markdown row for each quality and subset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="shipped")
    parser.add_argument("--quality", nargs="+", default=["fast", "best"])
    parser.add_argument("--protocol", choices=PROTOCOLS, help="By default, the data set's own.")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    rows = []
    for quality in options.quality:
        model = slotseg.load(options.model, quality=quality, settings=parse_settings(options.set))
        predict = cache_predictions(model)
        for name, subset in SUBSETS.items():
            cells = score_subset(predict, options.data, options.protocol, subset)
            rows.append([quality, name, *cells.values()])
    print(Table("", ["Quality", "Half", *cells], rows).to_markdown())


if __name__ == "__main__":
    main()

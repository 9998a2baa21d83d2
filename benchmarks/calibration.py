"""Tabulates precision by confidence, and fits `grouping.calibration`.

python benchmarks/calibration.py DATA... [--model RUN]

Each data set has equal weight. The fit uses the tuning halves, and the table the held-out halves.
"""

import argparse

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import slotseg
from slotseg.datasets import open_dataset
from slotseg.evaluation.coco import CocoImage
from slotseg.io.sources import Source
from slotseg.reporting.tables import Table

BIN_EDGES = 0.3, 0.5, 0.7, 0.9
DATASET_WEIGHT = 1000


def match_detections(segmenter, samples):
    """Returns the confidence of each detection in `samples`, and whether it is a true positive."""
    detections = []
    predictions = segmenter.predict(Source([sample.path for sample in samples]))
    for sample, (_, prediction) in zip(samples, predictions, strict=True):
        image = CocoImage.from_prediction(sample.read_annotations(), prediction)
        detections += image.match_detections().detections
    return detections


def format_bins(detections):
    """Returns the precision and the detection count of each confidence bin."""
    confidences, is_match = np.transpose(detections)
    bin_indices = np.digitize(confidences, BIN_EDGES) - 1
    bins = [is_match[bin_indices == index] for index in range(len(BIN_EDGES))]
    return [f"{matches.mean():.0%} of {len(matches)}" if len(matches) else "" for matches in bins]


def main():
    """Prints the table, and the calibration that composes the current one with a logistic fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--model", default="shipped")
    options = parser.parse_args()
    segmenter = slotseg.load(options.model).segmenter
    weighted_detections, rows = [], []
    for data in options.data:
        samples = open_dataset(data).samples
        tuning = match_detections(segmenter, samples[0::2])
        weighted_detections += [(*pair, DATASET_WEIGHT / len(tuning)) for pair in tuning]
        rows.append([data, *format_bins(match_detections(segmenter, samples[1::2]))])
    print(Table("", ["Data", *(f"From {edge}" for edge in BIN_EDGES)], rows).to_markdown())
    confidences, is_match, weights = np.transpose(weighted_detections)
    fit = LogisticRegression(alpha=1e-6).fit(logit(confidences)[:, None], is_match, weights)
    slope, offset = segmenter.config.inference.grouping.calibration
    gain, intercept = fit.coef_.item(), fit.intercept_.item()
    print(f"grouping.calibration=[{gain * slope:.2f},{gain * offset + intercept:.2f}]")


if __name__ == "__main__":
    main()

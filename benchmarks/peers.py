"""Speed and mask AP of slotseg, SAM 2.1 tiny and Otsu's threshold, on the same images.

pip install ".[peers]"
python benchmarks/peers.py DATA [DATA ...] [--images 5] [--only NAME ...]

The methods are interleaved, and timed from pixels to masks with their models in memory.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from skimage import filters, measure, morphology, segmentation

import slotseg
from slotseg.core.hardware import select_hardware
from slotseg.core.segmentation import Prediction, Proposal
from slotseg.datasets import open_dataset
from slotseg.evaluation.coco import CocoImage, score_coco
from slotseg.reporting.tables import Table

ScoredMasks = list[tuple[np.ndarray, float]]
"""Each mask with its confidence."""
Method = Callable[[np.ndarray], ScoredMasks]

SAM = "facebook/sam2.1-hiera-tiny"
BLUR_SIGMA = 1.5
MIN_PEAK_PROMINENCE = 1
MIN_AREA = 15


def load_slotseg(quality: str) -> Method:
    """Returns the shipped model at `quality`."""
    model = slotseg.load(quality=quality)

    def predict_masks(pixels: np.ndarray) -> ScoredMasks:
        result = model(pixels)
        return [(result.labels == segment.id, segment.confidence) for segment in result.objects]

    return predict_masks


def load_sam() -> Method:
    """Returns SAM in automatic mode, with its default grid of 32 x 32 points."""
    from transformers import pipeline

    device, precision = select_hardware()
    generate = pipeline("mask-generation", SAM, device=device)
    # On a CPU, larger batches exceed the cache.
    points_per_batch = 256 if device.type == "cuda" else 2

    def predict_masks(pixels: np.ndarray) -> ScoredMasks:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            predicted = generate(Image.fromarray(pixels), points_per_batch=points_per_batch)
        masks = (torch.as_tensor(mask).cpu().numpy() for mask in predicted["masks"])
        return list(zip(masks, predicted["scores"].tolist(), strict=True))

    return predict_masks


def segment_with_otsu(pixels: np.ndarray) -> ScoredMasks:
    """Thresholds and splits by watershed. The foreground is the class with fewer border pixels."""
    grey = ndimage.gaussian_filter(pixels.mean(2, np.float32), BLUR_SIGMA)
    foreground = grey > filters.threshold_otsu(grey)
    foreground ^= (
        np.concatenate([foreground[0], foreground[-1], foreground[:, 0], foreground[:, -1]]).mean()
        > 0.5
    )
    foreground = ndimage.binary_fill_holes(foreground)
    distance = ndimage.distance_transform_edt(foreground)
    # Shallow peaks are merged, since the watershed would otherwise oversegment rods.
    flattened = morphology.reconstruction(distance - MIN_PEAK_PROMINENCE, distance)
    markers = measure.label(morphology.local_maxima(flattened))
    labels = segmentation.watershed(-distance, markers, mask=foreground)
    areas = np.bincount(labels.ravel())
    return [
        (labels == label, areas[label])
        for label in range(1, len(areas))
        if areas[label] >= MIN_AREA
    ]


METHODS = {
    "slotseg": partial(load_slotseg, "fast"),
    "slotseg-best": partial(load_slotseg, "best"),
    "sam": load_sam,
    "otsu": lambda: segment_with_otsu,
}


def build_prediction(predicted: ScoredMasks, shape: tuple[int, int]) -> Prediction:
    """Wraps masks as proposals, since SAM's overlap and do not fit in a label map."""
    image_box = (0, 0, shape[1], shape[0])
    placeholder = np.zeros(1)
    proposals = [
        Proposal(image_box, mask, confidence, placeholder) for mask, confidence in predicted
    ]
    return Prediction(np.zeros(shape, np.uint8), placeholder, placeholder, 0, proposals)


def compare_methods(data: Path, count: int, methods: dict[str, Method]) -> list[list[str]]:
    """Returns a table row for each method, on `count` evenly spaced images of `data`."""
    seconds, scored = defaultdict(float), defaultdict(list)
    samples = open_dataset(data).subsample(count).samples
    for sample in samples:
        pixels, read_annotations = sample.read_image(), sample.read_annotations
        ground_truth = (
            read_annotations()
            if read_annotations
            else sample.read_checked_ground_truth(pixels.shape[:2])
        )
        for name, predict_masks in methods.items():
            start = time.perf_counter()
            predicted = predict_masks(pixels)
            seconds[name] += (time.perf_counter() - start) / len(samples)
            prediction = build_prediction(predicted, pixels.shape[:2])
            scored[name].append(CocoImage.from_prediction(ground_truth, prediction))
    scores = {name: score_coco(images, sys.maxsize) for name, images in scored.items()}
    return [
        [
            data.name,
            name,
            f"{seconds[name]:.3f}",
            *(f"{metrics[key]:.1f}" for key in ("ap50", "ap")),
        ]
        for name, metrics in scores.items()
    ]


def main() -> None:
    """Prints one table for each data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--images", type=int, default=5, help="evenly spaced, of each set")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    methods = {name: METHODS[name]() for name in options.only}
    for data in options.data:
        rows = compare_methods(data, options.images, methods)
        print(
            Table("", ["Data", "Method", "Seconds", "AP50", "AP"], rows).to_markdown(), flush=True
        )


if __name__ == "__main__":
    main()

"""Scores the shipped model's default masks on annotated sets, generated scenes and clean shapes.

python benchmarks/outlines.py [DATA ...] [--scenes] [--shapes] [--set KEY=JSON ...]

Each cell gives the whole set, then its tuning half and its held-out half. The area error is the
median over the ground-truth objects that a mask matches at IoU 0.5.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

import slotseg
from slotseg.datasets import open_dataset
from slotseg.evaluation.coco import CocoImage, score_coco
from slotseg.evaluation.segmentation import score_image
from slotseg.methods.instance.predictor import wrap_arrays
from slotseg.synthetic.scenes.render import generate_scene

SUBSETS = slice(None), slice(0, None, 2), slice(1, None, 2)
MAX_DETECTIONS = 300
# Settings were chosen on the scenes of seed 5.
SCENE_SEED = 3
SCENE_COUNT = 200
SCENE_SIZE = 128
SHAPE_SIZES = 20, 30, 45, 70, 120, 200, 300


def list_area_errors(image):
    """Returns the relative area error of each matched object of a `CocoImage`."""
    expected = [item["segmentation"] for item in image.ground_truth if not item["iscrowd"]]
    actual = [item["segmentation"] for item in image.detections]
    if not (expected and actual):
        return []
    ious = coco_mask.iou(actual, expected, [0] * len(expected))
    # pycocotools cannot measure a list of over 255 masks.
    areas, expected_areas = (np.array([*map(coco_mask.area, rles)]) for rles in (actual, expected))
    ratios = areas[ious.argmax(0)] / expected_areas
    return (ratios[ious.max(0) >= 0.5] - 1).tolist()


def format_scores(images):
    """Returns AP50, AP and the area error in percent as Markdown cells."""
    rows = []
    for subset in SUBSETS:
        scores = score_coco(images[subset], MAX_DETECTIONS)
        errors = [error for image in images[subset] for error in list_area_errors(image)]
        rows.append((scores["ap50"], scores["ap"], 100 * np.median(errors or [np.nan])))
    return " | ".join("{:.1f} ({:.1f}, {:.1f})".format(*cell) for cell in zip(*rows, strict=True))


def score_dataset(model, path):
    """Prints the row of the data set at `path`."""
    samples = open_dataset(path).samples
    predictions = model.segmenter.predict(wrap_arrays(sample.read_image() for sample in samples))
    images = [
        CocoImage.from_prediction(sample.read_annotations(), prediction)
        for sample, (_, prediction) in zip(samples, predictions, strict=True)
    ]
    print(f"| {path.name} | {format_scores(images)} |", flush=True)


def score_scenes(model):
    """Prints the mean FG-ARI and mBO on generated scenes."""
    scenes = [generate_scene(SCENE_SEED, index, SCENE_SIZE) for index in range(SCENE_COUNT)]
    results = zip(scenes, model([scene.image for scene in scenes]), strict=True)
    scores = [score_image(scene.mask, result.labels) for scene, result in results]
    fg_ari, mbo = np.mean([(score.fg_ari, score.mbo) for score in scores], 0)
    print(f"{SCENE_COUNT} scenes: FG-ARI {fg_ari:.1f}, mBO {mbo:.1f}", flush=True)


def score_clean_shapes(model):
    """Prints the IoU of a lone disc and a lone box of each size, in random colours."""
    rng = np.random.default_rng(0)
    for size in SHAPE_SIZES:
        side = max(160, round(1.8 * size))
        y, x = np.indices((side, side)) - side * rng.uniform(0.4, 0.6, (2, 1, 1))
        masks = {
            "disc": np.hypot(x, y) < size / 2,
            "box": (abs(x) < size / 2) & (abs(y) < size / 2 * rng.uniform(0.6, 1)),
        }
        for name, expected in masks.items():
            colors = rng.permutation([rng.integers(0, 100, 3), rng.integers(150, 256, 3)])
            actual = model(colors.astype(np.uint8)[expected.astype(int)]).labels > 0
            iou = (actual & expected).sum() / (actual | expected).sum()
            print(f"{name} of {size} px: IoU {iou:.3f}")


def main():
    """Scores the data sets on the command line, and the generated images on request."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--scenes", action="store_true", help="Also scores generated scenes.")
    parser.add_argument("--shapes", action="store_true", help="Also scores clean discs and boxes.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON")
    options = parser.parse_args()
    pairs = (setting.split("=", 1) for setting in options.set)
    model = slotseg.load(settings={key: json.loads(value) for key, value in pairs})
    print("| Data | AP50 | AP | Area error, % |")
    for path in options.data:
        score_dataset(model, path)
    if options.scenes:
        score_scenes(model)
    if options.shapes:
        score_clean_shapes(model)


if __name__ == "__main__":
    main()

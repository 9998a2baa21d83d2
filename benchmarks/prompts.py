"""Scores box, point and example prompts on an annotated data set and on both of its halves.

python benchmarks/prompts.py DATA [DATA ...] [--prompts box point example] [--objects N]

The tuning half is the first, third, fifth image and so on. A box is the ground-truth mask's, a
point is the mask's innermost pixel, and the example is the image's first annotation.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask
from scipy import ndimage

import slotseg
from slotseg.core.segmentation import compute_box, crop_to_box
from slotseg.datasets import open_dataset
from slotseg.evaluation.coco import CocoImage, score_coco
from slotseg.io.sources import subsample_indices

SUBSETS = {"all": slice(None), "tuning": slice(0, None, 2), "held-out": slice(1, None, 2)}
MAX_DETECTIONS = 300


def list_masks(sample):
    """Returns the RLE of each of the sample's objects other than crowds."""
    return [item.rle for item in sample.list_objects() if item.rle and not item.is_crowd]


def find_innermost_point(mask):
    """Returns the (x, y) of the pixel of `mask` that is furthest from its boundary."""
    box = compute_box(mask)
    distances = ndimage.distance_transform_edt(np.pad(crop_to_box(mask, box), 1))
    row, column = np.unravel_index(distances.argmax(), distances.shape)
    return box[0] + column - 1, box[1] + row - 1


def run_mask_prompts(segmenter, sample, prompt_type, max_objects):
    """Returns the IoU and the CPU seconds of each box or point prompt on one image."""
    encoded_image, rles = segmenter.encode_image(sample.read_image()), list_masks(sample)
    results = []
    for index in subsample_indices(len(rles), max_objects):
        expected = coco_mask.decode(rles[index]) > 0
        if prompt_type == "box":
            prompts = {"boxes": [compute_box(expected)]}
        else:
            prompts = {"points": [find_innermost_point(expected)]}
        start_time = time.process_time()
        (proposal,) = encoded_image.predict(**prompts)
        seconds = time.process_time() - start_time
        intersection = (crop_to_box(expected, proposal.box) & proposal.mask).sum()
        union = expected.sum() + proposal.mask.sum() - intersection
        results.append((intersection / union, seconds))
    return results


def format_mask_scores(image_results):
    """Returns the mean IoU, and the time of the prompts after each image's first, as text."""
    ious = [iou for results in image_results for iou, _ in results]
    later_seconds = [seconds for results in image_results for _, seconds in results[1:]] or [np.nan]
    median, maximum = np.quantile(later_seconds, [0.5, 1])
    return (
        f"mean IoU {np.mean(ious):.3f} on {len(ious)} objects; a further prompt takes "
        f"{median:.3f} CPU s (maximum {maximum:.3f})"
    )


def run_example_prompt(segmenter, sample):
    """Returns the result of searching one image for objects like its first, in a list."""
    if not (rles := list_masks(sample)):
        return []
    pixels = sample.read_image()
    example = segmenter.encode_image(pixels).describe_example(coco_mask.toBbox(rles[0]))
    prediction = segmenter.find_similar(pixels, [example])
    return [CocoImage.from_prediction(sample.read_annotations(), prediction)]


def format_example_scores(image_results):
    """Returns the class-agnostic AP as text."""
    images = [image for results in image_results for image in results]
    scores = score_coco(images, MAX_DETECTIONS)
    return f"AP50 {scores['ap50']:.1f}, AP {scores['ap']:.1f} on {len(images)} images"


def main():
    """Prints one line for each data set, prompt type and subset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument(
        "--prompts", nargs="+", choices=["box", "point", "example"], default=["box"]
    )
    parser.add_argument(
        "--objects", type=int, default=sys.maxsize, help="The maximum object count per image."
    )
    options = parser.parse_args()
    segmenter = slotseg.load().segmenter
    for path in options.data:
        samples = open_dataset(path).samples
        for prompt_type in options.prompts:
            if prompt_type == "example":
                results = [run_example_prompt(segmenter, sample) for sample in samples]
                format_scores = format_example_scores
            else:
                arguments = prompt_type, options.objects
                results = [run_mask_prompts(segmenter, sample, *arguments) for sample in samples]
                format_scores = format_mask_scores
            for name, subset in SUBSETS.items():
                text = format_scores(results[subset])
                print(f"{path.name}, {prompt_type}, {name}: {text}", flush=True)


if __name__ == "__main__":
    main()

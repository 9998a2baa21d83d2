"""Compares the objects of examples/onnx_tiles.py with those of the Python model.

python benchmarks/onnx_parity.py MODEL.ONNX IMAGES [--subset 0::2]

MODEL.ONNX is the export of the shipped model. Two objects match at an IoU above 0.5.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from PIL import Image

import slotseg

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/onnx_tiles.py"


def count_matches(first, second):
    """Returns how many objects two label maps have in common."""
    overlaps = np.zeros((int(first.max()) + 1, int(second.max()) + 1))
    np.add.at(overlaps, (first, second), 1)
    unions = overlaps.sum(1, keepdims=True) + overlaps.sum(0) - overlaps
    return int((2 * overlaps > unions)[1:, 1:].sum())


def main():
    """Prints the counts of each image, and their totals."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--subset", default="::", help="A slice of the sorted images.")
    options = parser.parse_args()
    subset = slice(*(int(part) if part else None for part in options.subset.split(":")))
    exported_model = runpy.run_path(str(EXAMPLE_PATH))["TiledModel"](options.model)
    model, totals = slotseg.load(), np.zeros(3, int)
    for path in sorted(options.images.iterdir())[subset]:
        image = Image.open(path).convert("RGB")
        expected = model(image)
        labels, objects = exported_model.segment_image(image)
        counts = len(expected.objects), len(objects), count_matches(expected.labels, labels)
        print("{}: Python {}, ONNX {}, matched {}".format(path.name, *counts), flush=True)
        totals += counts
    print("All: Python {}, ONNX {}, matched {}".format(*totals))


if __name__ == "__main__":
    main()

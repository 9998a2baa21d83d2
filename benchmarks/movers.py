"""Writes approximate masks for clips of a fixed camera, by median background subtraction.

python benchmarks/movers.py CLIPS --out DATA

People who touch become one object, and those who stand still become none. The masks serve to
compare models on video that has no ground truth.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from slotseg.core.palette import build_label_image
from slotseg.io.frames import VIDEO_SUFFIXES
from slotseg.io.listing import list_files
from slotseg.io.sources import Source

BACKGROUND_FRAME_COUNT = 40
LABELLED_FRAME_COUNT = 4
MIN_DIFFERENCE = 18
MIN_AREA = 60


def label_foreground(frame: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Returns the label map of the large components in which `frame` differs from `background`."""
    is_foreground = np.abs(frame - background).max(2) > MIN_DIFFERENCE
    components, _ = ndimage.label(ndimage.binary_closing(is_foreground, np.ones((5, 3))))
    is_large = np.bincount(components.ravel()) >= MIN_AREA
    labels, _ = ndimage.label(is_large[components] & (components > 0))
    return labels


def main() -> None:
    """Writes `images/` and `masks/` for a few frames of each clip."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for name in "images", "masks":
        (arguments.out / name).mkdir(parents=True)
    for path in list_files(arguments.clips, VIDEO_SUFFIXES):
        images = Source(path).subsample(BACKGROUND_FRAME_COUNT)
        frames = np.stack([image.pixels for image in images])
        background = np.median(frames, 0)
        for index, frame in enumerate(frames[:: BACKGROUND_FRAME_COUNT // LABELLED_FRAME_COUNT]):
            name = f"{path.stem}-{index}.png"
            Image.fromarray(frame).save(arguments.out / "images" / name)
            labels = label_foreground(frame, background)
            build_label_image(labels).save(arguments.out / "masks" / name)


if __name__ == "__main__":
    main()

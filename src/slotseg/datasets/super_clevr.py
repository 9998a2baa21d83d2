"""Super-CLEVR: the first 20,000 images train, the next 5,000 validate, the last 5,000 test."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json
from slotseg.core.types import Labels
from slotseg.datasets.base import Dataset, DatasetLoaders, Sample, find_numbered_images

_SPLIT_RANGES = {
    "train": range(20_000),
    "validation": range(20_000, 25_000),
    "test": range(25_000, 30_000),
}
_IMAGE_SIZE = 480, 640


def find_splits(path: Path) -> DatasetLoaders:
    """Returns the splits of the Super-CLEVR images in `path`."""
    images = find_numbered_images(path, "superCLEVR_new_")
    if not images:
        return {}
    return {
        name: partial(_load_split, path, [images[index] for index in images if index in indices])
        for name, indices in _SPLIT_RANGES.items()
    }


def _load_split(root: Path, images: list[Path]) -> Dataset:
    # The scene file is large, and training does not need it.
    read_masks = cache(partial(_read_masks, root))
    samples = [
        Sample.from_file(image, root, partial(_decode_labels, read_masks, image.name))
        for image in images
    ]
    # The standard question file ends in "30k". Its variants append a suffix.
    questions = min(
        root.glob("superCLEVR_questions*.json"),
        key=lambda path: (not path.stem.endswith("30k"), len(path.name)),
        default=None,
    )
    return Dataset(samples, "square-128", questions)


def _read_masks(root: Path) -> dict[str, Any]:
    path = root / "superCLEVR_scenes.json"
    if not path.is_file():
        raise SlotsegError(f"{path}, which holds the masks, is missing. Download it.")
    scenes = read_json(path)["scenes"]
    return {scene["image_filename"]: scene.get("obj_mask_box") for scene in scenes}


def _decode_labels(read_masks: Callable[[], dict[str, Any]], image_name: str) -> Labels:
    labels = np.zeros(_IMAGE_SIZE, np.int32)
    try:
        for object_index, masks in read_masks()[image_name].items():
            # Runs alternate from 0 in row-major order, unlike COCO's.
            runs = np.array(masks["obj"][1].split(","), int)
            if runs.min() < 0 or sum(runs.tolist()) != labels.size:
                raise ValueError("the runs do not cover the image")
            mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(_IMAGE_SIZE)
            labels[mask] = int(object_index) + 1
    except (LookupError, AttributeError, TypeError, ValueError, OverflowError):
        raise SlotsegError(
            f"superCLEVR_scenes.json has no valid masks for {image_name}. Use the released file."
        ) from None
    return labels

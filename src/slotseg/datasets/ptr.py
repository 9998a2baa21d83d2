"""PTR: for each split, a directory of images and a directory of scene files."""

from functools import partial
from pathlib import Path

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json
from slotseg.core.types import Labels
from slotseg.datasets.base import Dataset, DatasetLoaders, Sample
from slotseg.datasets.coco_schema import parse_rle
from slotseg.datasets.instances import encode_segmentation, render_label_map


def find_splits(path: Path) -> DatasetLoaders:
    """Returns one split for each directory of PTR images in `path`."""
    return {
        directory.name: partial(_load_split, directory)
        for directory in sorted(path.glob("*images"))
        if any(directory.glob("PTR_*.png"))
    }


def _load_split(image_directory: Path) -> Dataset:
    root = image_directory.parent
    scene_directory = root / image_directory.name.replace("images", "scenes")
    samples = [
        Sample.from_file(image, root, partial(_read_labels, scene_directory / f"{image.stem}.json"))
        for image in sorted(image_directory.glob("PTR_*.png"))
    ]
    return Dataset(samples, "square-128")


def _read_labels(scene_path: Path) -> Labels:
    try:
        rles = [parse_rle(entry["obj_mask"]) for entry in read_json(scene_path)["objects"]]
        size = rles[0]["size"]
    except (FileNotFoundError, KeyError, IndexError, TypeError, ValueError):
        raise SlotsegError(
            f"{scene_path} is missing or has no valid masks. Download PTR's scenes."
        ) from None
    return render_label_map([encode_segmentation(rle, size, scene_path.name) for rle in rles], size)

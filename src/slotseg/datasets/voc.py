"""PASCAL VOC instance masks."""

from functools import partial
from pathlib import Path

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.core.types import IGNORED, Labels
from slotseg.datasets.annotation_files import read_text
from slotseg.datasets.base import Dataset, DatasetLoaders, Sample
from slotseg.datasets.splits import UNNAMED_SPLIT
from slotseg.io.images import read_label_map
from slotseg.io.listing import list_files

_VOID_LABEL = 255


def find_splits(path: Path) -> DatasetLoaders:
    """Returns one split for each list in ImageSets/Segmentation, or else one for all masks.

    Raises:
        SlotsegError: If `path` holds several years of VOC.
    """
    roots = [
        mask_directory.parent
        for prefix in ("", "VOC*/", "VOCdevkit/VOC*/")
        for mask_directory in sorted(path.glob(f"{prefix}SegmentationObject"))
    ]
    if not roots:
        return {}
    if len(roots) > 1:
        raise SlotsegError(f"{path} holds several years of VOC. Pass one, such as {roots[-1]}.")
    list_paths = sorted(roots[0].glob("ImageSets/Segmentation/[!.]*.txt"))
    if not list_paths:
        return {UNNAMED_SPLIT: partial(_load_split, roots[0], None)}
    return {list_path.stem: partial(_load_split, roots[0], list_path) for list_path in list_paths}


def _load_split(root: Path, list_path: Path | None) -> Dataset:
    mask_directory = root / "SegmentationObject"
    if list_path:
        stems = list(dict.fromkeys(read_text(list_path).split()))
    else:
        stems = [mask.stem for mask in list_files(mask_directory, {".png"})]
    samples = []
    for stem in stems:
        read_labels = partial(_read_labels, mask_directory / f"{stem}.png")
        samples.append(Sample.from_file(root / f"JPEGImages/{stem}.jpg", root, read_labels))
    return Dataset(samples)


def _read_labels(path: Path) -> Labels:
    labels = read_label_map(path)
    return np.where(labels == _VOID_LABEL, IGNORED, labels)

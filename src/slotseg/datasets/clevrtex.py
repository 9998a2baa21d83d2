"""CLEVRTex: the first tenth is the test split and the second validates. `outd` is all test."""

from functools import partial
from pathlib import Path

from slotseg.datasets.base import Dataset, DatasetLoaders, Sample, find_numbered_images
from slotseg.io.images import read_label_map


def find_splits(path: Path) -> DatasetLoaders:
    """Returns the splits of the CLEVRTex variant in `path`."""
    images = list(find_numbered_images(path, "CLEVRTEX_*_").values())
    if not images:
        return {}
    splits = {"test": images}
    if "_outd_" not in images[0].name:
        test_end, validation_end = len(images) // 10, len(images) // 5
        splits = {
            "test": images[:test_end],
            "validation": images[test_end:validation_end],
            "train": images[validation_end:],
        }
    return {name: partial(_load_split, path, members) for name, members in splits.items()}


def _load_split(root: Path, images: list[Path]) -> Dataset:
    samples = []
    for image in images:
        mask_path = image.with_stem(f"{image.stem}_flat")
        samples.append(Sample.from_file(image, root, partial(read_label_map, mask_path)))
    return Dataset(samples, "clevrtex")

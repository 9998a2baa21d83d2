"""Reads a directory that has one subdirectory of example photos for each class."""

from pathlib import Path

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import log_skipped
from slotseg.datasets.class_names import normalize_class_name
from slotseg.datasets.splits import parse_split_roles, select_split
from slotseg.io.images import IMAGE_SUFFIXES
from slotseg.io.listing import scan_directory


def list_class_examples(directory: Path) -> list[tuple[str, Path]]:
    """Returns each photo's class name and path, or nothing if `directory` has another layout.

    If the subdirectories are named like splits, the training split is read.

    Raises:
        SlotsegError: If a photo is outside the class directories, or one of them is empty.
    """
    files = scan_directory(directory, IMAGE_SUFFIXES) if directory.is_dir() else []
    photos = [path.relative_to(directory) for path, ignore_reason in files if not ignore_reason]
    class_directories = {photo.parts[0] for photo in photos if len(photo.parts) > 1}
    # An `images` directory belongs to a data set whose labels are missing.
    if not class_directories or "images" in class_directories:
        return []
    has_split_names = all(parse_split_roles(name) for name in class_directories)
    if has_split_names and all(len(photo.parts) > 2 for photo in photos):
        return list_class_examples(directory / select_split(class_directories, "train", directory))
    for photo in photos:
        if len(photo.parts) == 1:
            raise SlotsegError(f"{directory / photo} has no class. Move it into a class directory.")
    for path, ignore_reason in files:
        if ignore_reason:
            log_skipped(str(path), ignore_reason)
    for subdirectory in sorted(directory.glob("[!._@]*/")):
        if subdirectory.name not in class_directories and not any(subdirectory.iterdir()):
            raise SlotsegError(f"{subdirectory} has no photos. Add some, or remove it.")
    return [
        (normalize_class_name(photo.parts[0], directory), directory / photo) for photo in photos
    ]

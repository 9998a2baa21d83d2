"""COCO instance annotations, as published and as labelling tools export them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path, PureWindowsPath

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json
from slotseg.datasets.annotation_files import validate_content
from slotseg.datasets.base import Dataset, DatasetLoaders
from slotseg.datasets.class_names import UNNAMED_CLASS, normalize_class_name
from slotseg.datasets.coco_schema import CocoFile
from slotseg.datasets.instances import AnnotatedImage, Instance
from slotseg.datasets.path_index import SuffixIndex
from slotseg.datasets.splits import parse_split_roles
from slotseg.io.images import IMAGE_SUFFIXES
from slotseg.io.listing import is_prediction_output, list_files, normalize_name

_FILE_PATTERNS = (
    "annotations/instances*.json",
    "annotations/*.json",
    "instances*.json",
    "*coco*.json",
    "*/*.coco.json",
    "annotations.json",
)
_LABEL_STUDIO_FILE = "result.json"


def find_splits(path: Path) -> DatasetLoaders:
    """Returns one split for each annotation file in `path`, or for `path` if it is a JSON file."""
    if path.is_file():
        return {path.name: partial(_load_split, path)} if path.suffix.lower() == ".json" else {}
    patterns = list(_FILE_PATTERNS)
    if (path / "images").is_dir():
        patterns.append(_LABEL_STUDIO_FILE)
    for pattern in patterns:
        loaders: DatasetLoaders = {
            file.relative_to(path).as_posix(): partial(_load_split, file)
            for file in sorted(path.glob(pattern))
            if not file.name.startswith(".") and not is_prediction_output(file)
        }
        if loaders:
            return loaders
    return {}


def _load_split(file: Path) -> Dataset:
    content = validate_content(CocoFile, read_json(file), file, "COCO instances")
    root = file.parent.parent if file.parent.name == "annotations" else file.parent
    paths = _ImageResolver(root, file, [image.file_name for image in content.images]).resolve_all()
    instances_by_image: dict[int | str, list[Instance]] = defaultdict(list)
    for annotation in content.annotations:
        instances_by_image[annotation.image_id].append(annotation.to_instance())
    # Scoring is class-agnostic, so it must not fail on class names.
    read_names = cache(partial(_read_class_names, content, file))

    def get_class_name(category_id: int | str | None) -> str:
        return read_names()[category_id]

    samples = []
    for entry, path in zip(content.images, paths, strict=True):
        instances = instances_by_image[entry.id]
        image = AnnotatedImage(path, instances, file, get_class_name, entry.declared_size)
        sample = image.to_sample(path.relative_to(root).as_posix())
        samples.append(sample._replace(read_annotations=image.list_annotations, id=entry.id))
    no_masks_reason = None
    if content.annotations and not any(entry.segmentation for entry in content.annotations):
        no_masks_reason = f"No annotation in {file} has a `segmentation`."
    return Dataset(
        samples, read_classes=lambda: list(read_names().values()), no_masks_reason=no_masks_reason
    )


def _read_class_names(content: CocoFile, file: Path) -> dict[int | str | None, str]:
    """Returns the name of each category id, in ascending order of ids."""
    used_ids = {annotation.category_id for annotation in content.annotations}
    if not content.categories and len(used_ids) == 1:
        return dict.fromkeys(used_ids, UNNAMED_CLASS)
    names: dict[int | str | None, str] = {}
    for category in sorted(content.categories or [], key=lambda c: (isinstance(c.id, str), c.id)):
        # Roboflow's category 0 only stands for the data set.
        is_placeholder = category.id == 0 and category.supercategory == "none"
        if category.id in used_ids or not is_placeholder:
            names[category.id] = normalize_class_name(category.name, file)
    if unlisted_ids := sorted(used_ids - names.keys(), key=str):
        raise SlotsegError(
            f"{file} uses the category id {unlisted_ids[0]!r}, which `categories` lacks. Add it."
        )
    return names


class _ImageResolver:
    """Finds the file under `root` that shares the longest path suffix with each `file_name`."""

    def __init__(self, root: Path, annotation_path: Path, file_names: list[str]) -> None:
        self._root, self._annotation_path, self._file_names = root, annotation_path, file_names
        self._split_name = annotation_path.stem.removeprefix("instances_")
        paths = list_files(root, IMAGE_SUFFIXES)
        self._index = SuffixIndex((self._get_local_parts(path), path) for path in paths)
        self._local_directories = _index_directories(list(map(self._get_local_parts, paths)))
        listed_parts = [PureWindowsPath(file_name).parts for file_name in file_names]
        self._listed_directories = _index_directories(listed_parts)
        self._has_split_directory = any(map(self._is_in_split_directory, paths))

    def resolve_all(self) -> list[Path]:
        file_names_by_path: dict[Path, str] = {}
        for file_name in self._file_names:
            path = self._resolve_path(file_name)
            if path in file_names_by_path:
                raise SlotsegError(
                    f"{self._annotation_path} names {file_names_by_path[path]} and {file_name}, "
                    f"and {path} is the only match for both. Add the missing image, or remove "
                    "the duplicate entry."
                )
            file_names_by_path[path] = file_name
        return list(file_names_by_path)

    def _resolve_path(self, file_name: str) -> Path:
        parts = PureWindowsPath(file_name).parts
        matches, depth = self._index.find_longest_matches(parts)
        matches = [path for path in matches if not self._is_other_image(path, parts, depth)]
        if not matches:
            raise SlotsegError(
                f"{self._annotation_path} names {file_name}, which is missing under {self._root}. "
                "Add the image, or remove its entry."
            )
        tie_breakers: list[Callable[[Path], bool]] = [
            lambda path: path.parts[-len(parts) :] == parts,
            lambda path: path.name == parts[-1],
            self._is_in_split_directory,
            lambda path: "images" in path.relative_to(self._root).parts,
            lambda path: path.relative_to(self._root).parts in (parts, ("images", *parts)),
        ]
        for is_preferred in tie_breakers:
            matches = list(filter(is_preferred, matches)) or matches
        if len(matches) > 1:
            raise SlotsegError(
                f"{self._annotation_path} names {file_name}, which matches both {matches[0]} and "
                f"{matches[1]}. Add the directory to its `file_name`."
            )
        return matches[0]

    def _is_other_image(self, path: Path, parts: Sequence[str], depth: int) -> bool:
        """Tells whether `path`, which shares `depth` final components, is a namesake elsewhere.

        Directories of the labelling machine are ignored, unless they correspond to local ones.
        """
        local_parts = self._get_local_parts(path)
        if depth < len(parts) and depth < len(local_parts):
            listed_key = depth, normalize_name(parts[-1 - depth])
            local_key = depth, normalize_name(local_parts[-1 - depth])
            if listed_key in self._local_directories or local_key in self._listed_directories:
                return True
        if not self._has_split_directory or self._is_in_split_directory(path):
            return False
        return any(map(parse_split_roles, local_parts[1:-depth]))

    def _is_in_split_directory(self, path: Path) -> bool:
        return self._split_name in path.relative_to(self._root).parent.parts

    def _get_local_parts(self, path: Path) -> tuple[str, ...]:
        return self._root.absolute().name, *path.relative_to(self._root).parts


def _index_directories(paths: list[tuple[str, ...]]) -> set[tuple[int, str]]:
    """Returns each directory name of `paths` with its distance from the file name."""
    return {
        (depth, normalize_name(name))
        for directories in {parts[:-1] for parts in paths}
        for depth, name in enumerate(reversed(directories), start=1)
    }

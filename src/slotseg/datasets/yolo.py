"""YOLO data sets: one text file for each image, with a polygon, box or pose on each line."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple

import numpy as np
import yaml
from pydantic import BaseModel, Field

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import log_message
from slotseg.datasets.annotation_files import read_text, validate_content
from slotseg.datasets.base import Dataset, DatasetLoaders
from slotseg.datasets.class_names import normalize_class_name
from slotseg.datasets.instances import AnnotatedImage, Instance
from slotseg.datasets.splits import UNNAMED_SPLIT, parse_split_roles
from slotseg.io.images import IMAGE_SUFFIXES
from slotseg.io.listing import is_prediction_output, list_files, list_ground_truth_files

_MAX_YAML_BYTES = 256 * 1024
_MAX_YAML_DEPTH = 20
_YAML_SUFFIXES = ".yaml", ".yml"
_YAML_NULLS = "", "~", "null", "None"
_DESCRIPTION_STEMS = "data", "dataset"
_SPLIT_KEYS = "train", "val", "valid", "test"
# Tools round outwards a little. Coordinates in pixels lie far beyond this range.
_MIN_COORDINATE = -0.1
_MAX_COORDINATE = 1.1
_BOX_VALUE_COUNT = 4


class _Description(BaseModel):
    """The YAML file of Ultralytics, Roboflow and CVAT."""

    path: str = ""
    train: list[str] | str = ""
    val: list[str] | str = ""
    valid: list[str] | str = ""
    test: list[str] | str = ""
    names: list[str] | dict[int, str] | str = ""
    kpt_shape: tuple[Annotated[int, Field(gt=0)], Annotated[int, Field(ge=2, le=3)]] | None = None


class _YamlLoader(yaml.BaseLoader):
    """Leaves `no` and `1.0` as text, and shares aliased nodes without copying them."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner's time is quadratic in the depth, so Python's own limit comes too late.
        if self.flow_level == _MAX_YAML_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


class _ImageEntry(NamedTuple):
    name: str
    path: Path
    label_path: Path


class _Layout(NamedTuple):
    root: Path
    description_path: Path | None
    description: _Description


def find_splits(path: Path) -> DatasetLoaders:
    """Returns the splits that the YAML file declares, or else those that directories form.

    Args:
        path: The data set's directory or its YAML file.

    Raises:
        SlotsegError: If the YAML file is invalid or past a limit.
    """
    if path.is_file() and path.suffix.lower() not in _YAML_SUFFIXES:
        return {}
    root = path.parent if path.is_file() else path
    directory_splits = _find_directory_splits(root)
    layout = _read_layout(path, root, has_labels=bool(directory_splits))
    splits = _find_declared_splits(layout) or directory_splits
    return {name: partial(_load_split, layout, lister) for name, lister in splits.items()}


def _find_directory_splits(root: Path) -> dict[str, Callable[[], list[_ImageEntry]]]:
    pairs = {path.name: (path / "images", path / "labels") for path in root.glob("*/")}
    pairs |= {path.name: (path, root / "labels" / path.name) for path in root.glob("images/*/")}
    pairs = {
        name: pair
        for name, pair in sorted(pairs.items())
        if parse_split_roles(name) and _has_labels(*pair)
    }
    if not pairs and _has_labels(root / "images", root / "labels"):
        pairs = {UNNAMED_SPLIT: (root / "images", root / "labels")}
    return {name: partial(_list_directory_pair, *pair) for name, pair in pairs.items()}


def _has_labels(image_directory: Path, label_directory: Path) -> bool:
    label_paths = list_ground_truth_files(label_directory)
    return image_directory.is_dir() and any(path.suffix == ".txt" for path in label_paths)


def _list_directory_pair(image_directory: Path, label_directory: Path) -> list[_ImageEntry]:
    entries = []
    for path in list_files(image_directory, IMAGE_SUFFIXES):
        relative_path = path.relative_to(image_directory)
        label_path = label_directory / relative_path.with_suffix(".txt")
        entries.append(_ImageEntry(relative_path.as_posix(), path, label_path))
    return entries


def _read_layout(path: Path, root: Path, has_labels: bool) -> _Layout:
    """Reads the first YAML file with `names`, or else a `data.yaml` without them."""
    candidates = [path] if path.is_file() else sorted(root.glob("[!.]*.y*ml"))
    layout = _Layout(root, None, _Description())
    for candidate in candidates:
        is_description = candidate == path or candidate.stem in _DESCRIPTION_STEMS
        if candidate != path and is_prediction_output(candidate):
            continue
        try:
            content = _read_yaml(candidate)
        except SlotsegError:
            # A directory of unlabelled images may hold any YAML file.
            if has_labels or is_description:
                raise
            continue
        has_names = isinstance(content, dict) and "names" in content
        if has_names or (is_description and (has_labels or isinstance(content, dict))):
            description = validate_content(_Description, content, candidate, "YOLO data set")
            layout = _Layout(root, candidate, description)
        if has_names:
            break
    return layout


def _read_yaml(path: Path) -> Any:
    if (size := path.stat().st_size) > _MAX_YAML_BYTES:
        raise SlotsegError(f"{path} has {size:,} bytes, past the limit of {_MAX_YAML_BYTES:,}.")
    try:
        return yaml.load(path.read_bytes(), _YamlLoader)
    except RecursionError:
        raise SlotsegError(f"{path} is nested too deeply for a data set description.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise SlotsegError(f"{path} is not valid YAML ({cause}). Correct it.") from None


def _find_declared_splits(layout: _Layout) -> dict[str, Callable[[], list[_ImageEntry]]]:
    """Exporters declare splits that they omit, so a split with no existing source is skipped.

    A missing training split is kept, and fails when it is loaded: otherwise the validation split
    would be the only one, and be trained on.
    """
    sources_by_split, skipped = {}, {}
    for key in _SPLIT_KEYS:
        value = getattr(layout.description, key)
        names = dict.fromkeys([value] if isinstance(value, str) else value)
        sources = {name: _locate_path(name, layout) for name in names if name not in _YAML_NULLS}
        if any(sources.values()):
            sources_by_split[key] = sources
        elif sources:
            skipped[key] = sources
    if sources_by_split and "train" in skipped:
        sources_by_split["train"] = skipped.pop("train")
    for key, sources in skipped.items():
        name = next(iter(sources))
        log_message(f"Skipped `{key}` in {layout.description_path}: {name} does not exist.")
    return {
        key: partial(_list_declared_images, sources, layout)
        for key, sources in sources_by_split.items()
    }


def _locate_path(name: str, layout: _Layout, base_directory: Path | None = None) -> Path | None:
    """Resolves a declared path. If it is from another machine, its longest local suffix is used."""
    declared = PureWindowsPath(name)
    candidates = [layout.root / layout.description.path / declared.as_posix()]
    if base_directory:
        candidates.insert(0, base_directory / declared.as_posix())
    parts = [part for part in declared.parts if part not in ("..", declared.anchor)]
    # The relative path "valid/images" must not fall back to "images", which has every split.
    min_length = 1 if declared.anchor else min(2, len(parts))
    for start in range(len(parts) - min_length + 1):
        candidates.append(layout.root.joinpath(*parts[start:]))
    return next((_normalize_path(path, layout.root) for path in candidates if path.exists()), None)


def _normalize_path(path: Path, root: Path) -> Path:
    """Spells a path inside `root` one way, so that two splits that list it compare equal."""
    real_path, real_root = path.parent.resolve() / path.name, root.resolve()
    if path.is_relative_to(root) and ".." not in path.relative_to(root).parts:
        return path
    return (
        root / real_path.relative_to(real_root)
        if real_path.is_relative_to(real_root)
        else real_path
    )


def _list_declared_images(sources: dict[str, Path | None], layout: _Layout) -> list[_ImageEntry]:
    names: dict[Path, str] = {}
    for source_name, source in sources.items():
        if source is None:
            raise SlotsegError(f"{layout.description_path} names {source_name}, which is missing.")
        if source.is_dir():
            paths = list_files(source, IMAGE_SUFFIXES)
        elif source.suffix.lower() in IMAGE_SUFFIXES:
            paths = [source]
        else:
            paths = list(_read_image_list(source, layout))
        base_directory = source if source.is_dir() and len(sources) == 1 else layout.root
        for path in paths:
            is_inside = path.is_relative_to(base_directory)
            names[path] = (path.relative_to(base_directory) if is_inside else path).as_posix()
    return [_ImageEntry(name, path, _get_label_path(path)) for path, name in names.items()]


def _read_image_list(list_path: Path, layout: _Layout) -> Iterator[Path]:
    for number, line in enumerate(read_text(list_path).splitlines(), start=1):
        if not line.strip():
            continue
        path = _locate_path(line.strip(), layout, list_path.parent)
        if path is None or not path.is_file():
            raise SlotsegError(f"Line {number} of {list_path} names {line}, which is missing.")
        yield path


def _get_label_path(image_path: Path) -> Path:
    """Replaces the last `images` directory with `labels`, unless the label is beside the image."""
    sibling = image_path.with_suffix(".txt")
    parts = list(sibling.parts)
    if "images" not in parts:
        return sibling
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    label_path = Path(*parts)
    return sibling if sibling.is_file() and not label_path.is_file() else label_path


def _load_split(layout: _Layout, list_entries: Callable[[], list[_ImageEntry]]) -> Dataset:
    # Scoring is class-agnostic, so it must not fail on class names.
    read_names = cache(partial(_read_class_names, layout))
    samples, instance_count, mask_count = [], 0, 0
    for name, path, label_path in list_entries():
        is_annotated = label_path.is_file() and not is_prediction_output(label_path)
        instances = _read_instances(label_path, layout) if is_annotated else []
        get_class_name = partial(_get_class_name, read_names, label_path)
        image = AnnotatedImage(path, instances, label_path, get_class_name, is_normalized=True)
        sample = image.to_sample(name)._replace(is_annotated=is_annotated)
        if any(instance.box for instance in instances):
            sample = sample._replace(read_annotations=image.list_annotations)
        samples.append(sample)
        instance_count += len(instances)
        mask_count += sum(instance.segmentation is not None for instance in instances)
    no_masks_reason = None
    if layout.description.kpt_shape:
        no_masks_reason = f"{layout.description_path} has `kpt_shape`: its labels are poses."
    elif instance_count and not mask_count:
        no_masks_reason = f"Every label in {layout.root} is a box, not a polygon."
    return Dataset(
        samples, read_classes=lambda: list(read_names().values()), no_masks_reason=no_masks_reason
    )


def _read_class_names(layout: _Layout) -> dict[int, str]:
    """Reads `names` from the YAML file, or else Label Studio's classes.txt."""
    names, source = layout.description.names, layout.description_path
    if isinstance(names, str):
        candidates = layout.root / "classes.txt", layout.root / "labels/classes.txt"
        source = next(filter(Path.is_file, candidates), None)
        names = read_text(source).rstrip().splitlines() if source else []
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {class_id: normalize_class_name(name, source) for class_id, name in sorted(pairs)}


def _get_class_name(read_names: Callable[[], dict[int, str]], path: Path, class_id: int) -> str:
    names = read_names()
    if names and class_id not in names:
        raise SlotsegError(f"{path} has the class {class_id}, which has no name. Correct it.")
    return names.get(class_id, f"class-{class_id}")


def _read_instances(label_path: Path, layout: _Layout) -> list[Instance]:
    instances = []
    for number, line in enumerate(read_text(label_path).splitlines(), start=1):
        try:
            if line.strip():
                instances.append(_parse_row(line, layout.description.kpt_shape))
        except ValueError as error:
            raise SlotsegError(f"Line {number} of {label_path} {error}.") from None
    return instances


def _parse_row(line: str, keypoint_shape: tuple[int, int] | None) -> Instance:
    """Parses one label row. The keypoints of a pose are dropped, which leaves its box."""
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        raise ValueError(
            "is not a class followed by x y pairs. Separate numbers with spaces, and use decimal "
            "points"
        ) from None
    if not class_id.is_integer() or class_id < 0:
        raise ValueError(f"has the class {class_id:g}. Classes are integers from 0")
    if keypoint_shape:
        expected_count = _BOX_VALUE_COUNT + keypoint_shape[0] * keypoint_shape[1]
        if len(values) not in (_BOX_VALUE_COUNT, expected_count):
            raise ValueError(f"has {len(values)} values, and `kpt_shape` implies {expected_count}")
        values = values[:_BOX_VALUE_COUNT]
    if len(values) % 2:
        raise ValueError(f"has {len(values)} values, not x y pairs. Keypoints need `kpt_shape`")
    for value in values:
        if not _MIN_COORDINATE <= value <= _MAX_COORDINATE:
            raise ValueError(f"has the coordinate {value:g}. Coordinates run from 0 to 1")
    if len(values) == _BOX_VALUE_COUNT:
        x, y, width, height = values
        return Instance(int(class_id), None, (x - width / 2, y - height / 2, width, height))
    return Instance(int(class_id), [np.reshape(values, (-1, 2))])

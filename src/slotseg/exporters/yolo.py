"""YOLO's segmentation format, in which each object is one polygon."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import yaml
from PIL import Image

from slotseg.core.drawing import downscale_image
from slotseg.core.files import write_atomically
from slotseg.core.segmentation import Segment, Segmentation
from slotseg.core.types import Pixels
from slotseg.exporters.layout import YOLO
from slotseg.postprocess.polygons import mask_to_polygon

DATA_YAML = f"{YOLO}/data.yaml"
TRAIN = "train"
VAL = "val"
TEST = "test"
SPLITS = TRAIN, VAL, TEST
_MAX_JPEG_SIZE = 65_500
_JPEG_QUALITY = 95
_MIN_COORDINATE_DIGITS = 5


def escape_stem(stem: str) -> str:
    """Renames directories called `images` in `stem`.

    YOLO finds an image's labels by replacing the last `images` directory of its path.
    """
    *directories, name = stem.split("/")
    escaped = [f"{part}_" if part.rstrip("_") == "images" else part for part in directories]
    return "/".join([*escaped, name])


def get_file_names(stem: str, split: str) -> tuple[str, str]:
    """Returns the paths of an image's copy and label file, relative to the output directory."""
    name = f"{split}/{escape_stem(stem)}"
    return f"{YOLO}/images/{name}.jpg", f"{YOLO}/labels/{name}.txt"


def format_data_yaml(class_names: list[str], used_splits: Collection[str]) -> str:
    """Returns `data.yaml`, which lists `test` only if it is among `used_splits`."""
    splits = [split for split in SPLITS if split != TEST or split in used_splits]
    content = {split: f"images/{split}" for split in splits} | {"names": class_names}
    return yaml.safe_dump(content, allow_unicode=True, sort_keys=False)


def format_polygon(result: Segmentation, segment: Segment) -> str:
    """Returns the outline of `segment` as x and y coordinates, normalized to the image size."""
    shape = result.labels.shape
    polygon = mask_to_polygon(result.crop_mask(segment), segment.box[:2])
    coordinates = (polygon / shape[::-1]).clip(0, 1).ravel().tolist()
    digits = max(_MIN_COORDINATE_DIGITS, len(str(max(shape))) + 1)
    return " ".join(f"{coordinate:.{digits}f}" for coordinate in coordinates)


def format_label_file(class_ids: Iterable[int], polygons: Sequence[str]) -> str:
    """Returns one line for each object, given `class_ids` from 1 and `format_polygon` strings."""
    pairs = zip(class_ids, polygons, strict=True)
    return "".join(f"{class_id - 1} {polygon}\n" for class_id, polygon in pairs)


def write_image_copy(path: Path, pixels: Pixels) -> None:
    """Writes `pixels`, of shape (height, width, 3), as a JPEG file."""
    with write_atomically(path) as partial_path:
        image = downscale_image(Image.fromarray(pixels), _MAX_JPEG_SIZE)
        image.save(partial_path, "JPEG", quality=_JPEG_QUALITY)

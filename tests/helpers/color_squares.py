"""Images of colored squares, which the blob model segments exactly and clusters by color."""

import json

import numpy as np
from PIL import Image

COLORS = {"red": (250, 20, 20), "green": (20, 250, 20), "blue": (20, 20, 250), "dim": (95, 95, 95)}
"""The blob model does not detect a dim square."""
IMAGE_SHAPE = 60, 120
SQUARE_TOP = 10


def get_square_box(position):
    """Returns the box of the square at `position`. Sizes descend, so its id is `position + 1`."""
    size = 20 - 2 * position
    return 5 + 28 * position, SQUARE_TOP, size, size


def write_squares(path, color_names):
    """Writes up to four squares in a row. The background depends on the file name."""
    pixels = np.full((*IMAGE_SHAPE, 3), sum(path.name.encode()) % 64, np.uint8)
    for position, color_name in enumerate(color_names):
        left, top, width, height = get_square_box(position)
        pixels[top : top + height, left : left + width] = COLORS[color_name]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_square_images(directory, count=6):
    """Writes images whose squares are, from the left, red, red, green and alternately blue."""
    for index in range(count):
        color_names = ["red", "red", "green", "blue"][: 4 - index % 2]
        write_squares(directory / f"{index}.png", color_names)
    return directory


def read_exported_objects(output_directory):
    """Returns the class name and box of each object in annotations.json, by file name."""
    coco = json.loads((output_directory / "annotations.json").read_text("utf-8"))
    class_names = {category["id"]: category["name"] for category in coco["categories"]}
    return {
        image["file_name"]: [
            (class_names[annotation["category_id"]], tuple(annotation["bbox"]))
            for annotation in coco["annotations"]
            if annotation["image_id"] == image["id"]
        ]
        for image in coco["images"]
    }

"""Writes small annotated data sets. Each image shows bright squares that a threshold finds."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask
from scipy import ndimage

HEIGHT, WIDTH = 32, 48
BOXES = (4, 4, 8, 8), (28, 18, 10, 10)
"""The left, top, width and height of each square."""


def draw_labels(boxes=BOXES, size=(HEIGHT, WIDTH)):
    labels = np.zeros(size, np.uint8)
    for label, (left, top, width, height) in enumerate(boxes, start=1):
        labels[top : top + height, left : left + width] = label
    return labels


def draw_image(index=0, boxes=BOXES, size=(HEIGHT, WIDTH)):
    """Returns an image whose background has the grey level `index`, which identifies it."""
    is_object = draw_labels(boxes, size)[..., None] > 0
    return np.where(is_object, (230, 190, 60), index).astype(np.uint8)


def label_bright_regions(pixels):
    """A predictor that is exact on `draw_image`."""
    return ndimage.label(pixels.max(2) > 100)[0]


def save_image(path, pixels, image_format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, image_format)


def save_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)


def encode_mask(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


def convert_to_polygon(box):
    left, top, width, height = box
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def build_coco(file_names, size=(HEIGHT, WIDTH)):
    """Returns COCO content in which image n has the id n and the objects `BOXES`."""
    images, annotations = [], []
    for image_id, name in enumerate(file_names):
        images.append({"id": image_id, "file_name": name, "height": size[0], "width": size[1]})
        for box in BOXES:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1}
            annotations.append(ids | {"bbox": box, "segmentation": [convert_to_polygon(box)]})
    return {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "tile"}]}


def save_coco(root, content, split="val"):
    path = root / f"annotations/instances_{split}.json"
    save_text(path, json.dumps(content))
    return path


def format_yolo_polygons(size=(HEIGHT, WIDTH)):
    rows = (np.divide(convert_to_polygon(box), size[::-1] * 4) for box in BOXES)
    return "\n".join("0 " + " ".join(map(str, row)) for row in rows)


def write_split(root, layout, split, indices, size=(HEIGHT, WIDTH)):
    """Writes images named NN.png, annotated in the layout "coco", "yolo", "masks" or "none"."""
    names = [f"{index:02}.png" for index in indices]
    image_directory = root / "images" / split if layout == "coco" else root / split / "images"
    for index, name in zip(indices, names, strict=True):
        save_image(image_directory / name, draw_image(index, size=size))
        if layout == "masks":
            save_image(root / split / "masks" / name, draw_labels(size=size))
        elif layout == "yolo":
            save_text(root / split / f"labels/{index:02}.txt", format_yolo_polygons(size))
    if layout == "coco":
        save_coco(root, build_coco(names, size), split)
    return root


def list_image_indices(dataset):
    """Returns the `index` of `draw_image` for each sample."""
    return [int(sample.read_image()[0, 0, 0]) for sample in dataset.samples]

"""Writes the images of `draw_image` as a data set in each layout that slotseg reads.

Each writer takes a directory and twelve image indices. It returns the indices that `finetune` may
train on: the training split, or all of them if there is one split.
"""

import io
import itertools
from functools import partial

import numpy as np
import tifffile
from PIL import Image
from tfrecord.writer import TFRecordWriter

from slotseg.core.files import write_json
from tests.helpers.annotations import (
    BOXES,
    build_coco,
    draw_image,
    draw_labels,
    encode_mask,
    save_coco,
    save_image,
    save_text,
    write_split,
)
from tests.helpers.video import write_video

SUPER_CLEVR_SIZE = 480, 640


def encode_png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def write_single_split(layout, root, indices):
    write_split(root, layout, "", indices)
    return indices


def write_two_splits(layout, root, indices):
    write_split(root, layout, "train", indices[:8])
    write_split(root, layout, "val", indices[8:])
    return indices[:8]


def write_overlapping_coco(root, indices):
    write_split(root, "none", "", indices)
    for split, members in ("trainval", indices), ("val", indices[8:]):
        save_coco(root, build_coco([f"{index:02}.png" for index in members]), split)
    return indices[:8]


def write_yolo_lists(root, indices):
    write_split(root, "yolo", "", indices)
    save_text(root / "data.yaml", "train: first.txt\nval: second.txt\nnames: [tile]")
    for name, members in ("first", indices[:8]), ("second", indices[8:]):
        save_text(root / f"{name}.txt", "\n".join(f"./images/{i:02}.png" for i in members))
    return indices[:8]


def write_voc(root, indices):
    for index in indices:
        # Lossless content, so that an image equals its copies in other layouts.
        save_image(root / f"JPEGImages/{index}.jpg", draw_image(index), "PNG")
        save_image(root / f"SegmentationObject/{index}.png", draw_labels())
    for split, members in ("train", indices[:8]), ("val", indices[8:]), ("trainval", indices):
        save_text(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(map(str, members)))
    return indices[:8]


def write_videos(root, indices):
    for split, pair in zip(["train"] * 4 + ["val"] * 2, itertools.batched(indices, 2), strict=True):
        (root / split / "videos").mkdir(parents=True, exist_ok=True)
        write_video(root / split / f"videos/{pair[0]}.mp4", list(map(draw_image, pair)))
        for frame in range(2):
            save_image(root / split / f"masks/{pair[0]}/{frame}.png", draw_labels())
    return indices[:8]


def write_stacks(root, indices):
    for split, pair in zip(["train"] * 4 + ["val"] * 2, itertools.batched(indices, 2), strict=True):
        stacks = {"images": list(map(draw_image, pair)), "masks": [draw_labels()] * 2}
        for name, axes in ("images", "ZYXS"), ("masks", "ZYX"):
            (root / name / split).mkdir(parents=True, exist_ok=True)
            path = root / name / split / f"{pair[0]}.tif"
            tifffile.imwrite(path, np.stack(stacks[name]), imagej=True, metadata={"axes": axes})
    return indices[:8]


def write_movi(root, indices):
    root.mkdir()
    for split, members in ("train", indices[:8]), ("validation", indices[8:]):
        writer = TFRecordWriter(str(root / f"movi_c-{split}.tfrecord-00000-of-00001"))
        for pair in itertools.batched(members, 2):
            frames = [encode_png(draw_image(index)) for index in pair]
            masks = [encode_png(draw_labels())] * 2
            writer.write({"video": (frames, "byte"), "segmentations": (masks, "byte")})
        writer.close()
    return indices[:8]


def write_ptr(root, indices):
    objects = [{"obj_mask": encode_mask(draw_labels() == label)} for label in (1, 2)]
    for split, members in ("train", indices[:8]), ("val", indices[8:]):
        for index in members:
            save_image(root / f"{split}_images/PTR_{index}.png", draw_image(index))
            write_json(root / f"{split}_scenes/PTR_{index}.json", {"objects": objects})
    return indices[:8]


def write_clevrtex(root, indices):
    for number, index in enumerate(indices):
        save_image(root / f"CLEVRTEX_full_{number:06}.png", draw_image(index))
        save_image(root / f"CLEVRTEX_full_{number:06}_flat.png", draw_labels())
    return indices[2:]


def write_super_clevr(root, indices):
    scenes, masks = [], {"0": {"obj": [[0, 0, 640, 2], "0,1280,305920"]}}
    for number, index in enumerate(indices, start=19_992):
        name = f"superCLEVR_new_{number:06}.png"
        save_image(root / "images" / name, draw_image(index, size=SUPER_CLEVR_SIZE))
        scenes.append({"image_filename": name, "obj_mask_box": masks})
    write_json(root / "superCLEVR_scenes.json", {"scenes": scenes})
    return indices[:8]


def write_mot(root, indices):
    """`finetune` reads no MOTChallenge labels, but may take the directories for classes."""
    left, top, width, height = BOXES[0]
    for sequence, members in enumerate(itertools.batched(indices, 3)):
        for frame, index in enumerate(members, start=1):
            save_image(root / f"{sequence}/img1/{frame:06}.png", draw_image(index))
        rows = (f"{frame},1,{left + 1},{top + 1},{width},{height}" for frame in (1, 2, 3))
        save_text(root / f"{sequence}/gt/gt.txt", "\n".join(rows))
    return indices


LAYOUT_WRITERS = {
    "coco": partial(write_two_splits, "coco"),
    "coco-single": partial(write_single_split, "coco"),
    "coco-overlapping": write_overlapping_coco,
    "yolo": partial(write_two_splits, "yolo"),
    "yolo-single": partial(write_single_split, "yolo"),
    "yolo-lists": write_yolo_lists,
    "masks": partial(write_two_splits, "masks"),
    "masks-single": partial(write_single_split, "masks"),
    "videos": write_videos,
    "stacks": write_stacks,
    "voc": write_voc,
    "movi": write_movi,
    "ptr": write_ptr,
    "clevrtex": write_clevrtex,
    "super-clevr": write_super_clevr,
    "mot": write_mot,
}

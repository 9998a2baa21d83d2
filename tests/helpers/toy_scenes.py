"""Generated scenes of chosen categories, and their annotations in the formats that users have."""

import json
from collections import defaultdict

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from slotseg.synthetic.scenes.catalogue import COLOURS
from slotseg.synthetic.scenes.layout import SceneObject
from slotseg.synthetic.scenes.render import SceneRenderer


def generate_scenes(categories, count, seed=0, size=160):
    """Returns `count` scenes of four separated objects, which cycle through `categories`."""
    scenes = []
    for scene_index in range(count):
        rng = np.random.default_rng([seed, scene_index])
        objects = []
        for index in range(4):
            category = categories[(4 * scene_index + index) % len(categories)]
            colour = rng.choice(list(COLOURS))
            x, y = np.array([index % 2, index // 2]) * 0.45 + rng.uniform(0.24, 0.3, 2)
            objects.append(
                SceneObject(
                    kind=category,
                    colour=colour,
                    size="large",
                    material="matte",
                    x=x,
                    y=y,
                    radius=rng.uniform(0.13, 0.17),
                    tilt=rng.uniform(-0.2, 0.2),
                    mirrored=bool(rng.integers(2)),
                )
            )
        scenes.append(SceneRenderer(rng, size).render_objects(objects))
    return scenes


def collect_predicted_names(scenes, results):
    """Maps each ground-truth category to its predicted class names, with None for a miss."""
    predicted_names = defaultdict(set)
    for scene, result in zip(scenes, results, strict=True):
        names = {segment.id: segment.name for segment in result.objects}
        for label, item in enumerate(scene.objects, 1):
            segment_id = np.bincount(result.labels[scene.mask == label]).argmax()
            predicted_names[item.kind].add(names.get(segment_id))
    return dict(predicted_names)


def write_images(directory, scenes):
    """Writes the scenes as 0.png, 1.png and so on, and returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(scenes):
        Image.fromarray(scene.image).save(directory / f"{index}.png")
    return directory


def iterate_labels(scenes, names):
    """Yields (image index, class name, mask) for each object whose category is in `names`."""
    for index, scene in enumerate(scenes):
        for label, item in enumerate(scene.objects, 1):
            if item.kind in names:
                yield index, names[item.kind], scene.mask == label


def write_coco(directory, scenes, names, boxes=()):
    """Writes a COCO data set, in which the classes in `boxes` have no masks."""
    write_images(directory / "images", scenes)
    category_ids = {name: 7 * index for index, name in enumerate(names.values(), 1)}
    annotations = []
    for image_id, name, mask in iterate_labels(scenes, names):
        encoded = rle.encode(np.asfortranarray(mask))
        segmentation = [] if name in boxes else encoded | {"counts": encoded["counts"].decode()}
        annotations.append(
            {
                "image_id": image_id,
                "category_id": category_ids[name],
                "bbox": rle.toBbox(encoded).tolist(),
                "segmentation": segmentation,
            }
        )
    content = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(len(scenes))],
        "categories": [{"id": value, "name": name} for name, value in category_ids.items()],
        "annotations": annotations,
    }
    (directory / "annotations.json").write_text(json.dumps(content))
    return directory


def write_examples(directory, scenes, names):
    """Writes a crop of each object into the subdirectory of its class."""
    for index, (image_index, name, mask) in enumerate(iterate_labels(scenes, names)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        box = np.add(Image.fromarray(mask).getbbox(), (-6, -6, 6, 6)).clip(0, len(mask))
        crop = Image.fromarray(scenes[image_index].image).crop(box.tolist())
        crop.save(directory / name / f"{index}.png")
    return directory

"""Renders the docs' image of `slots-scenes`, on scenes of a seed that it was not trained on.

python benchmarks/slots_image.py docs/images/slots-scenes.jpg
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sheets import stack_labelled_rows

import slotseg
from slotseg.core.drawing import concatenate_horizontally, draw_overlay
from slotseg.io.images import resize_image
from slotseg.synthetic.scenes.render import generate_scene

SCENE_SEED = 3
SCENE_COUNT = 7
SIZE = 128


def main() -> None:
    """Writes the first scenes of the seed, their masks, reconstructions and compositions."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    scenes = [generate_scene(SCENE_SEED, index, SIZE).image for index in range(SCENE_COUNT)]
    model = slotseg.load("slots-scenes")
    with torch.no_grad():
        reconstructions = model.decode(model.encode(scenes)).images.permute(0, 2, 3, 1).cpu()
    rows = {
        "Scenes": scenes,
        "Slots": [np.asarray(draw_overlay(scene, model(scene).labels)) for scene in scenes],
        "Reconstructions": reconstructions.numpy(),
        "Compositions": slotseg.compose("slots-scenes", scenes, count=SCENE_COUNT),
    }
    strips = [
        (name, concatenate_horizontally([resize_image(image, SIZE, SIZE) for image in images]))
        for name, images in rows.items()
    ]
    stack_labelled_rows(strips).save(output, quality=90)


if __name__ == "__main__":
    main()

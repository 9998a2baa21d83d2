"""Renders the docs' image of `video-scenes`, on clips of a seed that it was not trained on.

python benchmarks/video_image.py docs/images/video-scenes.jpg
"""

import argparse
from pathlib import Path

import numpy as np
from sheets import stack_labelled_rows

import slotseg
from slotseg.core.drawing import concatenate_horizontally
from slotseg.io.images import resize_image
from slotseg.synthetic.scenes.motion import generate_clip

CLIP_SEED = 3
CLIP_COUNT = 2
SAMPLE_COUNT = 3
HORIZONS = (2, 5, 10)
SIZE = 112


def main() -> None:
    """Writes the first clips of the seed side by side: the last given frame, then the futures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    predictor = slotseg.load("video-scenes")
    model = predictor.config.model
    names = ["True: t, +2, +5, +10", *(f"Sample {index + 1}" for index in range(SAMPLE_COUNT))]
    rows: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for index in range(CLIP_COUNT):
        scenes = generate_clip(CLIP_SEED, index, model.image_size, model.window_length)
        context, future = np.split(np.stack([scene.image for scene in scenes]), [model.context])
        samples = predictor.predict(context, sample_count=SAMPLE_COUNT, seed=index).frames
        for name, frames in zip(names, [future, *samples], strict=True):
            shown = [context[-1], *(frames[horizon - 1] for horizon in HORIZONS)]
            rows[name] += [resize_image(frame, SIZE, SIZE) for frame in shown]
    strips = [(name, concatenate_horizontally(frames)) for name, frames in rows.items()]
    stack_labelled_rows(strips).save(output, quality=90)


if __name__ == "__main__":
    main()

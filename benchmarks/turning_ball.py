"""Checks that SVG-LP samples both futures of a ball that turns left or right at random.

python benchmarks/turning_ball.py --out DIRECTORY [ROW ...]

The same command resumes.
"""

from pathlib import Path

import numpy as np
from rows import build_row_parser, parse_rows

import slotseg
from slotseg.reporting.tables import Table
from slotseg.synthetic.scenes.flat import generate_turning_clip

IMAGE_SIZE = 32
CLIP_LENGTH = 15
CONTEXT_LENGTH = 5
TRAINING_CLIP_COUNT = 400
TEST_CLIP_COUNT = 12
TEST_SEED = 1
SAMPLE_COUNT = 100
ROWS = {"svg-lp": {}, "no-latent": {"model.latent": 0}}
SETTINGS = {
    "image_size": IMAGE_SIZE,
    "model.decoder": "pixels",
    "model.copies": True,
    "model.width": 16,
    "model.embedding_dim": 128,
    "model.lstm_hidden_dim": 128,
    "reconstructed_frames": None,
    "train.steps": 1500,
    "train.batch_size": 4,
    "train.weight_decay": 0.01,
}


def measure_turn_fractions(run_directory: Path, clip_index: int) -> list[float]:
    """Returns the fractions of one test clip's samples that turn left and right."""
    scenes = generate_turning_clip(TEST_SEED, clip_index, IMAGE_SIZE, CLIP_LENGTH)
    context = np.stack([scene.image for scene in scenes])[:CONTEXT_LENGTH]
    last_frames = slotseg.predict(run_directory, context, samples=SAMPLE_COUNT)[:, -1]
    start_profile = context[-1].max(2).sum(0)
    offsets = np.arange(IMAGE_SIZE) - np.average(np.arange(IMAGE_SIZE), weights=start_profile)
    profiles = last_frames.max(3).sum(1).astype(float)
    brightness = profiles.sum(1)
    # A turn counts if a ball of at least half the brightness lies on that side alone.
    has_ball = brightness > start_profile.sum() / 2
    fractions = []
    for direction in -1, 1:
        side_brightness = profiles[:, direction * offsets > IMAGE_SIZE / 8].sum(1)
        fractions.append(float(np.mean(has_ball & (side_brightness > 0.9 * brightness))))
    return fractions


def main() -> None:
    """Trains each row, and prints its percentages of turns."""
    options, names = parse_rows(build_row_parser(__doc__), list(ROWS))
    clips = slotseg.scenes(
        options.out / "turns",
        count=TRAINING_CLIP_COUNT,
        size=IMAGE_SIZE,
        frames=CLIP_LENGTH,
        style="turns",
    )
    rows = []
    for name in names:
        run_directory = options.out / name
        slotseg.train("scenes/svg-lp", clips, run_directory, settings=SETTINGS | ROWS[name])
        fractions = np.array(
            [measure_turn_fractions(run_directory, index) for index in range(TEST_CLIP_COUNT)]
        )
        means = *fractions.mean(0), fractions.min(1).mean()
        rows.append([name, *(f"{100 * mean:.1f}" for mean in means)])
    header = ["Model", "Left, %", "Right, %", "A clip's rarer turn, %"]
    print(Table("Turns", header, rows).to_markdown())


if __name__ == "__main__":
    main()

"""Writes the clips of the video comparison as arrays, on all cores.

python benchmarks/video_clips.py ROBOT --out DIRECTORY [--clip-count 2000]

ROBOT holds train/ and test/. The generated clips have three seeds: one for training, one on which
settings and the packaged row are chosen, and one that is only scored.
"""

import argparse
import os
from collections.abc import Iterable
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np

from slotseg.datasets.clips import find_clips, raise_unless_too_short
from slotseg.io.cache import hash_array
from slotseg.io.sources import Clip
from slotseg.methods.leakage import hash_image
from slotseg.methods.video_prediction.dataset import (
    ClipDataset,
    ClipSpan,
    PackedClips,
    resize_center_squares,
)
from slotseg.synthetic.scenes.motion import generate_clip

IMAGE_SIZE = 64
CLIP_LENGTH = 15
TRAINING_SEED = 11
SCORING_SEEDS = {"tuning": 12, "test": 13}
SCORED_CLIP_COUNT = 100


def render_clip(seed: int, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames and the ground-truth label maps of one generated clip."""
    scenes = list(generate_clip(seed, index, IMAGE_SIZE, CLIP_LENGTH))
    return np.stack([scene.image for scene in scenes]), np.stack([scene.mask for scene in scenes])


def save_clips(directory: Path, clips: Iterable[np.ndarray]) -> None:
    """Writes the centre squares of `clips`, each uint8 of shape (time, height, width, 3)."""
    squares, index = [], []
    for frames in clips:
        is_resized = frames.shape[1:3] == (IMAGE_SIZE, IMAGE_SIZE)
        squares.append(
            frames if is_resized else np.stack(list(resize_center_squares(frames, IMAGE_SIZE)))
        )
        index.append((hash_array(squares[-1]), [hash_image(pixels) for pixels in frames]))
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "frames.npy", np.concatenate(squares))
    np.savez(
        directory / "index.npz",
        lengths=[len(frames) for frames in squares],
        clip_digests=[clip_digest for clip_digest, _ in index],
        frame_digests=[digest for _, frame_digests in index for digest in frame_digests],
    )


def load_clips(directory: Path) -> ClipDataset:
    """Opens what `save_clips` wrote, as `pack_clips` would return it."""
    index = np.load(directory / "index.npz")
    stops = np.cumsum(index["lengths"]).tolist()
    rows = zip([0, *stops], stops, index["clip_digests"].tolist(), strict=False)
    spans = [
        ClipSpan(start, stop, digest, Clip(digest, digest, [])) for start, stop, digest in rows
    ]
    frames = np.load(directory / "frames.npy", mmap_mode="r")
    return ClipDataset(PackedClips(frames, spans), index["frame_digests"])


def save_generated_clips(directory: Path, clip_count: int) -> None:
    """Writes the three generated splits, and the ground truth of the two that are scored."""
    with Pool(len(os.sched_getaffinity(0))) as pool:
        clips = pool.imap(partial(render_clip, TRAINING_SEED), range(clip_count), chunksize=16)
        save_clips(directory / "train", (frames for frames, _ in clips))
        for split, seed in SCORING_SEEDS.items():
            indices = range(min(SCORED_CLIP_COUNT, clip_count))
            frames, labels = zip(*pool.map(partial(render_clip, seed), indices), strict=True)
            save_clips(directory / split, frames)
            np.save(directory / split / "labels.npy", np.concatenate(labels))


def main() -> None:
    """Writes DIRECTORY/scenes and DIRECTORY/robot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--clip-count", type=int, default=2000)
    options = parser.parse_args()
    save_generated_clips(options.out / "scenes", options.clip_count)
    for split in "train", "test":
        clips = find_clips(options.robot / split, raise_unless_too_short)
        frames = (np.stack(list(clip.read(range(clip.length)))) for clip in clips)
        save_clips(options.out / "robot" / split, frames)


if __name__ == "__main__":
    main()

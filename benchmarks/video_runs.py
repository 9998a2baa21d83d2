"""Trains and scores one run of the video comparison. The same command resumes.

python benchmarks/video_runs.py RECIPE CLIPS --out RUN [--seed N] [--set KEY=JSON ...]

CLIPS is `scenes` or `robot` in the output of video_clips.py. RUN.json receives the scores of each
test window and step, and RUN.png some of their futures and slots.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from video_clips import load_clips

from slotseg.api.methods import DefaultVideoMethod, load_recipe
from slotseg.core.allocator import retain_freed_memory
from slotseg.core.drawing import draw_overlay
from slotseg.core.hardware import select_hardware
from slotseg.core.types import to_image_tensor
from slotseg.evaluation.image_quality import compute_ssim
from slotseg.evaluation.segmentation import average_scores, score_image
from slotseg.io.sources import subsample_indices
from slotseg.layers.lpips import Lpips, LpipsConfig
from slotseg.methods.video_prediction.dataset import PackedClips
from slotseg.methods.video_prediction.predictor import FramePredictor
from slotseg.methods.video_prediction.scoring import score_samples
from slotseg.methods.video_prediction.training import INITIALIZATION_SEED_NAME, build_video_task
from slotseg.runs.run import Run
from slotseg.training.trainer import Trainer

MAX_WINDOW_COUNT = 100
SAMPLE_BATCH_SIZE = 20
EXAMPLE_COUNT = 6
EXAMPLE_SAMPLE_COUNT = 2


def list_scored_windows(
    packed: PackedClips, length: int, count: int = MAX_WINDOW_COUNT
) -> np.ndarray:
    """Returns the rows of up to `count` evenly spaced, disjoint windows, as (windows, length)."""
    starts = packed.list_window_starts(length, stride=length)
    return starts[subsample_indices(len(starts), count), None] + np.arange(length)


def read_windows(
    predictor: FramePredictor, directory: Path, count: int = MAX_WINDOW_COUNT
) -> np.ndarray:
    """Returns the frames of `list_scored_windows`, as (windows, time, height, width, 3)."""
    packed = load_clips(directory).packed
    return packed.frames[list_scored_windows(packed, predictor.config.model.window_length, count)]


def train_run(method: DefaultVideoMethod, directory: Path) -> None:
    """Trains as `slotseg train` does, on the arrays in `directory`."""
    config, run, hardware = method.config, method.run, method.hardware
    build_task = partial(
        build_video_task,
        config,
        run,
        load_clips(directory),
        hardware,
        method.load_default_segmenter,
    )
    trainer = Trainer(hardware, config.training.seed)
    trainer.fit(build_task, config.training.train, run, INITIALIZATION_SEED_NAME)


def select_best_sample(
    predictor: FramePredictor, window: np.ndarray, sample_count: int, seed: int
) -> Tensor:
    """Returns the sampled future of `window` with the highest mean SSIM."""
    model = predictor.config.model
    target = to_image_tensor(window[model.context :]).to(predictor.hardware.device) / 255
    futures = []
    for start in range(0, sample_count, SAMPLE_BATCH_SIZE):
        count = min(SAMPLE_BATCH_SIZE, sample_count - start)
        context = window[None, : model.context]
        futures += predictor.sample_futures(context, model.future, seed, start, sample_count=count)
    return max(futures, key=lambda future: float(compute_ssim(future / 255, target).mean()))


def score_best_samples(
    predictor: FramePredictor, windows: np.ndarray, sample_count: int
) -> dict[str, Any]:
    """Returns each metric as (windows, steps), for the baseline and the best sample by SSIM."""
    lpips = Lpips(LpipsConfig()).to(predictor.hardware.device)
    scores = []
    for index, window in enumerate(windows):
        best = select_best_sample(predictor, window, sample_count, index)
        scores.append(score_samples(window[None], [best[None]], predictor, lpips))
    results = {}
    for name in scores[0]:
        last_frame, best = torch.cat([score[name] for score in scores], 1).tolist()
        results[name] = {"last_frame": last_frame, "model": best}
    return results


def score_single_samples(predictor: FramePredictor, windows: np.ndarray) -> dict[str, Any]:
    """Returns the mean SSIM of two samples as (windows, steps), and their RMS difference."""
    model = predictor.config.model
    ssim, squared_differences = [], []
    for start in range(0, len(windows), SAMPLE_BATCH_SIZE // 2):
        batch = windows[start : start + SAMPLE_BATCH_SIZE // 2]
        context = batch[:, : model.context]
        first, second = predictor.sample_futures(
            context, model.future, start, sample_count=2
        ).chunk(2)
        ssim.append(score_samples(batch, [first, second], predictor, None)["ssim"])
        squared_differences.append((first[:, -1].float() - second[:, -1]).square())
    scores = torch.cat(ssim, 1)
    return {
        "ssim": {"last_frame": scores[0].tolist(), "model": scores[1:].mean(0).tolist()},
        "sample_difference": float(torch.cat(squared_differences).mean().sqrt()),
    }


def predict_slot_labels(predictor: FramePredictor, context: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the slot index at each pixel of each clip's last frame, by layer."""
    return {
        layer: F.interpolate(masks, context.shape[2:4], mode="bilinear").argmax(1).cpu().numpy()
        for layer, masks in predictor.compute_slot_masks(context).items()
    }


def score_slots(predictor: FramePredictor, directory: Path) -> dict[str, Any]:
    """Scores each layer's attention in the last context frame against the ground truth."""
    packed, model = load_clips(directory).packed, predictor.config.model
    rows = list_scored_windows(packed, model.window_length)[:, : model.context]
    ground_truth = np.load(directory / "labels.npy")[rows[:, -1]].astype(int)
    return {
        layer: average_scores(map(score_image, ground_truth, labels), "64 px")._asdict()
        for layer, labels in predict_slot_labels(predictor, packed.frames[rows]).items()
    }


def draw_examples(predictor: FramePredictor, directory: Path) -> Image.Image:
    """Draws the true future and the first samples of the first windows, and then the slots."""
    model = predictor.config.model
    windows = read_windows(predictor, directory, model.future + 1)
    context = windows[:, : model.context]
    futures = predictor.sample_futures(
        context[:EXAMPLE_COUNT], model.future, sample_count=EXAMPLE_SAMPLE_COUNT
    )
    samples = futures.unflatten(0, (EXAMPLE_SAMPLE_COUNT, -1)).movedim(3, -1).cpu().numpy()
    rows = [
        np.hstack([window[model.context - 1], *future])
        for index, window in enumerate(windows[:EXAMPLE_COUNT])
        for future in (window[model.context :], *samples[:, index])
    ]
    context = context[np.arange(model.future + 1) % len(context)]
    for labels in predict_slot_labels(predictor, context).values():
        overlays = map(draw_overlay, context[:, -1], labels + 1)
        rows.append(np.hstack([np.asarray(overlay) for overlay in overlays]))
    return Image.fromarray(np.vstack(rows))


def score_split(predictor: FramePredictor, directory: Path) -> dict[str, Any]:
    """Returns the scores of single samples, and those of the slots if there is ground truth."""
    results = {"single": score_single_samples(predictor, read_windows(predictor, directory))}
    if (directory / "labels.npy").is_file():
        results["slots"] = score_slots(predictor, directory)
    return results


def main() -> None:
    """Trains the run unless it is finished, and scores it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("clips", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=100, help="the N of best-of-N")
    parser.add_argument("--windows", type=int, default=16, help="the windows scored for best-of-N")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=JSON")
    options = parser.parse_args()
    overrides = {"seed": options.seed}
    for setting in options.set:
        key, _, value = setting.partition("=")
        overrides[key] = json.loads(value)
    config = load_recipe(options.recipe).apply_overrides(overrides)
    method = DefaultVideoMethod(Run(options.out), config, select_hardware())
    if not method.run.is_finished:
        train_run(method, options.clips / "train")
    predictor, test_directory = method.load_predictor({}), options.clips / "test"
    with retain_freed_memory():
        draw_examples(predictor, test_directory).save(options.out.with_suffix(".png"))
        results = score_split(predictor, test_directory)
        if (options.clips / "tuning").is_dir():
            results["tuning"] = score_split(predictor, options.clips / "tuning")
        windows = read_windows(predictor, test_directory, options.windows)
        results["best"] = score_best_samples(predictor, windows, options.samples)
    options.out.with_suffix(".json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()

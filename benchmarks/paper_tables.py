"""Repeats Tables 1 to 4 of the Predictive Prior paper at small scale, on generated scenes.

python benchmarks/paper_tables.py --out DIRECTORY [--tune] [ROW ...]

Models train on the scenes of one seed. With --tune, each compared method first gets the same
number of short trials on a second seed, and its rows take the best. Scores come from a third seed.
The same command resumes, and several processes can share the rows. DIRECTORY receives the runs,
tables.md, comparison.html and the image grids.
"""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from rows import build_row_parser, parse_rows
from sheets import stack_labelled_rows
from sklearn.cluster import KMeans

import slotseg
from slotseg.api.methods import load_recipe, open_method
from slotseg.core.hardware import select_hardware
from slotseg.datasets import open_dataset
from slotseg.evaluation.protocols import get_protocol
from slotseg.evaluation.segmentation import average_scores
from slotseg.io.output_guard import lock_directory
from slotseg.io.ownership import DirectoryLayout
from slotseg.io.sources import Source
from slotseg.methods.mask_scores import score_masks
from slotseg.methods.slots.generation_scores import score_generation
from slotseg.methods.slots.recipes import ROWS
from slotseg.methods.slots.training.stages import SlotStages
from slotseg.methods.training_data import TrainingData, pack_samples
from slotseg.reporting.comparison import build_image_grid
from slotseg.reporting.tables import Table, build_paper_tables, group_by_method
from slotseg.runs.records import EVALUATION
from slotseg.runs.run import Run
from slotseg.runs.storage import RUN_FILES

IMAGE_SIZE = 128
SLOT_COUNT = 11
TRIAL_STEPS = 1500
GENERATION_IMAGE_COUNT = 200
SCENE_SETS = {
    "training": {"count": 2000, "seed": 1},
    "tuning": {"count": 300, "seed": 2},
    "test": {"count": 500, "seed": 3},
    "questions": {"count": 10_000, "seed": 4},
}

TRIALS = {
    "predictive-prior": [{}, {"pair_loss.weight": 0.08}, {"prior.joined": 0.3}],
    "bo-qsa": [{}, {"train.learning_rate": 4e-3}, {"train.learning_rate": 1e-3}],
    "stego": [{}, {"pair_loss.weight": 0.4}, {"prior.shift": 0.08}],
    "smooseg": [{}, {"pair_loss.weight": 0.4}, {"prior.shift": 0.03}],
}
"""Each method's recipe, and two changes to it that leave the stored pair scores valid."""
SLOT_ROWS = {method: (method, {}) for method in [*ROWS["scenes"], "instance-prior"]}
for method, seed in product(TRIALS, (1, 2)):
    SLOT_ROWS[f"{method}-seed-{seed}"] = method, {"seed": seed}
for threshold in 0.6, 0.7, 0.8:
    SLOT_ROWS[f"threshold-{threshold}"] = "predictive-prior", {"prior.threshold": threshold}
SLOT_ROWS["mae-teacher"] = "predictive-prior", {"teacher.kind": "mae", "teacher.patches": 256}
QUESTION_ROWS = {
    f"vqa-{method}": method for method in ("predictive-prior", "bo-qsa", "invariant-sa", "lsd")
}


def generate_scene_set(directory: Path, name: str) -> Path:
    """Returns the directory of one of `SCENE_SETS`, writing it if necessary."""
    return slotseg.scenes(directory / "data" / name, size=IMAGE_SIZE, **SCENE_SETS[name])


def copy_prior_stages(method: str, run: Run, directory: Path) -> None:
    """Gives `run` the predictor and pair scores of `method`, which are computed once."""
    shared = Run(directory / "priors" / method)
    stages = SlotStages(load_recipe(f"scenes/{method}"), shared, select_hardware())
    stages.start(TrainingData(Source(generate_scene_set(directory, "training") / "images")))
    stages.prepare_task()
    with lock_directory(run.directory, DirectoryLayout("train", RUN_FILES)):
        for stage in shared.list_stages():
            run.get_stage(stage.directory.name).copy_from(stage)


def train_and_score(method: str, settings: dict, run: Run, directory: Path, split: str) -> dict:
    """Trains `scenes/method` on the training scenes, and scores its masks on the scenes `split`."""
    if run.read_record(EVALUATION) is None:
        if method in TRIALS and "teacher.kind" not in settings and not run.is_started:
            copy_prior_stages(method, run, directory)
        images = generate_scene_set(directory, "training") / "images"
        slotseg.train(f"scenes/{method}", images, run.directory, settings=settings)
        segmenter = open_method(run, select_hardware()).load({})
        scores = score_masks(segmenter, open_dataset(generate_scene_set(directory, split)))
        run.save_record(EVALUATION, scores._asdict())
    return run.require_record(EVALUATION)


def score_images(run: Run, directory: Path) -> None:
    """Adds Table 2's scores and the example images to a scored run, unless it has them."""
    if run.list_image_names("masks"):
        return
    method = open_method(run, select_hardware())
    segmenter = method.load({})
    dataset = open_dataset(generate_scene_set(directory, "test"))
    if method.config.model.decoder.generates_images:
        images = pack_samples(dataset.subsample(GENERATION_IMAGE_COUNT), segmenter.input_size)
        generation = score_generation(segmenter, images)._asdict()
        run.save_record(EVALUATION, run.require_record(EVALUATION) | {"generation": generation})
    method.save_validation_examples(segmenter, dataset)


def tune_method(method: str, directory: Path) -> dict:
    """Returns the settings of the method's trial with the best sum of FG-ARI and mBO."""
    results = []
    for index, settings in enumerate(TRIALS[method]):
        run = Run(directory / "trials" / f"{method}-{index}")
        trial_settings = settings | {"train.steps": TRIAL_STEPS}
        scores = train_and_score(method, trial_settings, run, directory, "tuning")
        print(f"{method} {settings}: {scores['fg_ari']:.1f} / {scores['mbo']:.1f}", flush=True)
        results.append((scores["fg_ari"] + scores["mbo"], index, settings))
    return max(results)[2]


def train_row(name: str, directory: Path, is_tuned: bool) -> Run:
    """Trains and scores one row, unless that is done."""
    run = Run(directory / name)
    if name in QUESTION_ROWS:
        donor = train_row(QUESTION_ROWS[name], directory, is_tuned)
        data = generate_scene_set(directory, "questions")
        slotseg.train("scenes/vqa", data, run.directory, slots_from=donor.directory)
        return run
    method, settings = SLOT_ROWS[name]
    if is_tuned and method in TRIALS:
        settings = tune_method(method, directory) | settings
    scores = train_and_score(method, settings, run, directory, "test")
    print(f"{name}: FG-ARI {scores['fg_ari']:.1f}, mBO {scores['mbo']:.1f}", flush=True)
    return run


def score_untrained_baselines(scenes: Path) -> Table:
    """Scores groupings without learning, which have as many groups as the models have slots."""
    dataset = open_dataset(scenes)
    protocol = get_protocol(dataset.protocol)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]
    tile_rows = 3 * y // IMAGE_SIZE
    tiles = 4 * tile_rows + np.where(tile_rows == 1, 3, 4) * x // IMAGE_SIZE
    positions = np.stack([y, x], -1).reshape(-1, 2) * 255 / IMAGE_SIZE

    def run_k_means(pixels: np.ndarray, position_weight: float) -> np.ndarray:
        points = np.hstack([pixels.reshape(-1, 3), position_weight * positions])
        labels = KMeans(SLOT_COUNT, n_init=1, random_state=0).fit_predict(points)
        return labels.reshape(IMAGE_SIZE, IMAGE_SIZE)

    baselines = {
        "Fixed tiles, in rows of 4, 3 and 4": lambda _: tiles,
        "k-means on colour": partial(run_k_means, position_weight=0),
        "k-means on colour and position": partial(run_k_means, position_weight=1),
    }
    rows = []
    for name, segment in baselines.items():
        scores = [
            protocol.score_label_maps(sample.read_ground_truth(), segment(sample.read_image()))
            for sample in dataset.samples
        ]
        mean = average_scores(scores, protocol.name)
        rows.append([name, *(f"{value:.1f}" for value in (mean.fg_ari, mean.miou, mean.mbo))])
    return Table("Grouping without learning", ["Groups", "FG-ARI", "mIoU", "mBO"], rows)


def write_results(directory: Path, runs: list[Run]) -> None:
    """Writes the tables, the image grids and the comparison page of the scored `runs`."""
    groups = group_by_method(runs)
    baselines = score_untrained_baselines(generate_scene_set(directory, "test"))
    tables = [*build_paper_tables(groups), baselines]
    text = "".join(f"### {table.title}\n\n{table.to_markdown()}\n\n" for table in tables)
    (directory / "tables.md").write_text(text, "utf-8")
    for name in "masks", "reconstructions", "mixtures", "prior-maps":
        if grid := build_image_grid(groups, name):
            stack_labelled_rows(grid).save(directory / f"{name}.jpg", quality=88)
    print(slotseg.report(*(run.directory for run in runs), out=directory / "comparison.html"))


def main() -> None:
    """Trains the selected rows, and reports every row that is scored."""
    # Sharp masks give denormal gradients, which make a CPU step up to twice as slow.
    torch.set_flush_denormal(True)
    all_names = [*SLOT_ROWS, *QUESTION_ROWS]
    parser = build_row_parser(__doc__)
    parser.add_argument("--tune", action="store_true")
    options, names = parse_rows(parser, all_names)
    for name in names:
        run = train_row(name, options.out, options.tune)
        # Table 2 costs half as much as training, so it has one seed.
        if name in SLOT_ROWS and "seed" not in SLOT_ROWS[name][1]:
            score_images(run, options.out)
    runs = [Run(options.out / name) for name in all_names]
    write_results(options.out, [run for run in runs if run.read_record(EVALUATION)])


if __name__ == "__main__":
    main()

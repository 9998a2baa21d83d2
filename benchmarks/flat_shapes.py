"""Checks the slot baselines on flat shapes, whose segmentation is known.

python benchmarks/flat_shapes.py --out DIRECTORY [ROW ...]

It works row by row, and the same command resumes.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from rows import build_row_parser, format_mean, parse_rows

import slotseg
from slotseg.api.methods import open_method
from slotseg.core.hardware import select_hardware
from slotseg.datasets import open_dataset
from slotseg.methods.mask_scores import score_masks
from slotseg.reporting.tables import Table
from slotseg.runs.records import Record
from slotseg.runs.run import Run

IMAGE_SIZE = 32
ROWS = {
    f"{method}-seed-{seed}": (method, seed)
    for seed in range(3)
    for method in ("bo-qsa", "invariant-sa", "lsd")
}
SCORES = Record("benchmark", tuple[float, float])


def score_row(run: Run, method: str, seed: int, test_scenes: Path) -> tuple[float, float]:
    """Trains `flat/method`, and returns its FG-ARI and mBO on `test_scenes`."""
    scenes = slotseg.scenes(test_scenes.parent / "flat", count=5000, size=IMAGE_SIZE, style="flat")
    slotseg.train(f"flat/{method}", scenes / "images", run.directory, seed=seed)
    scores = score_masks(open_method(run, select_hardware()).load({}), open_dataset(test_scenes))
    return scores.fg_ari, scores.mbo


def main() -> None:
    """Trains the selected rows, and prints every row that is scored."""
    options, names = parse_rows(build_row_parser(__doc__), list(ROWS))
    test_scenes = slotseg.scenes(
        options.out / "flat-unseen", count=300, size=IMAGE_SIZE, style="flat", seed=1
    )
    for name in names:
        run = Run(options.out / name)
        if run.read_record(SCORES) is None:
            run.save_record(SCORES, score_row(run, *ROWS[name], test_scenes))
    results = defaultdict(list)
    for name, (method, _) in ROWS.items():
        if scores := Run(options.out / name).read_record(SCORES):
            results[method].append(scores)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] * 2 // IMAGE_SIZE
    tile_scores = slotseg.eval(lambda _: 1 + 2 * y + x, test_scenes)
    results["Four fixed tiles"].append((tile_scores.fg_ari, tile_scores.mbo))
    rows = [
        [
            name,
            str(len(seeds)),
            *(format_mean(list(values), "") for values in zip(*seeds, strict=True)),
        ]
        for name, seeds in results.items()
    ]
    print(Table("Flat shapes", ["Model", "Seeds", "FG-ARI", "mBO"], rows).to_markdown())


if __name__ == "__main__":
    main()

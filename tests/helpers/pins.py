"""The losses and outputs of a few fp32 steps of each recipe, which detect changes of behaviour.

After an intended change, `REPIN=1 pytest tests/methods/test_recipes.py -k NAME` stores the new
values of the selected recipes, each in its own file.
"""

import json
import os

import pytest

from slotseg.runs.run import Run
from tests.helpers.paths import REPOSITORY_ROOT

PINS_DIRECTORY = REPOSITORY_ROOT / "tests/methods/pins"
RELATIVE_TOLERANCE = 2e-3
"""Allows for the summation order of other processors. There is no absolute tolerance."""


def read_final_losses(directory):
    """Returns the last value of each loss of each stage in the run `directory`."""
    return {
        (path.parent.relative_to(directory) / name).as_posix(): value
        for path in sorted(directory.glob("**/metrics.jsonl"))
        for row in Run(path.parent).read_metrics()
        for name, value in row.items()
        if name not in ("step", "gradient_norm")
    }


def assert_matches_pins(recipe_name, values):
    """Compares the nonzero `values` with the stored ones, or stores them if REPIN is set."""
    path = PINS_DIRECTORY / f"{recipe_name.replace('/', '-')}.json"
    values = {key: float(f"{value:.6g}") for key, value in values.items() if value}
    if os.environ.get("REPIN"):
        path.write_text(json.dumps(values, indent=2) + "\n")
    assert values == pytest.approx(json.loads(path.read_text()), rel=RELATIVE_TOLERANCE, abs=0)

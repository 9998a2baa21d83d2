"""Identifies the parts of a run that decide its predictions."""

from slotseg.runs.run import Run

MOTION_STAGE = "motion"
"""The stage that holds an instance run's detector for a fixed camera."""
REFINER_STAGE = "refiner"
"""The stage that holds an instance run's own mask refiner."""


def compute_model_digest(run: Run) -> str:
    """Returns a digest of the weights, classifier, motion detector and refiner of `run`."""
    digest = run.compute_weights_digest() + run.compute_records_digest("classes")
    for stage in map(run.get_stage, (MOTION_STAGE, REFINER_STAGE)):
        if stage.is_finished:
            digest += stage.compute_weights_digest()
    return digest

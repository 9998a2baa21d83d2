"""Locations that tests read from."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_RUNS = REPOSITORY_ROOT / "tests/stored_runs/format-1"
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
"""Third-party data beside the clone. Tests that need it skip when it is absent."""

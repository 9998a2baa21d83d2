"""Runs the command as `python -m slotseg`."""

from slotseg.cli import run

run()

"""Recipes given as JSON files."""

import pytest

import slotseg
from slotseg.core.files import write_json


def test_unknown_task_is_named(tmp_path):
    write_json(tmp_path / "config.json", {"task": "slot"})
    with pytest.raises(slotseg.SlotsegError, match=r"'task'.*'slot'.*slots"):
        slotseg.train(tmp_path / "config.json", tmp_path, tmp_path / "run")

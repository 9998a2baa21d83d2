"""The spelling of options, progress lines, and errors of JSON files."""

import pytest

from slotseg.cli.message_style import COMMAND_LINE_STYLE
from slotseg.core import progress
from slotseg.core.errors import (
    SlotsegError,
    format_command,
    format_option,
    format_setting,
    use_message_style,
)
from slotseg.core.files import read_json


@pytest.mark.parametrize(
    ("format_text", "arguments", "in_python", "on_command_line"),
    [
        (format_option, ["slots_from"], "`slots_from`", "--slots-from"),
        (format_option, ["overwrite", True], "overwrite=True", "--overwrite"),
        (format_option, ["track", False], "track=False", "--no-track"),
        (format_option, ["device", "cpu"], "device='cpu'", "--device cpu"),
        (format_option, ["conf", 0], "conf=0", "--conf 0"),
        (format_setting, ["lpips", None], "settings={'lpips': None}", "--set lpips=null"),
        (format_command, ["eval"], "`slotseg.eval`", "`slotseg eval`"),
    ],
)
def test_options_are_spelled_for_the_caller(format_text, arguments, in_python, on_command_line):
    with use_message_style(COMMAND_LINE_STYLE):
        assert format_text(*arguments) == on_command_line
    assert format_text(*arguments) == in_python


def test_redirected_progress_prints_lines_before_the_work_ends(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    outputs = [capsys.readouterr().err for _ in progress.track_progress(range(3), "Reading", 3)]
    assert outputs[1] == "Reading: 1/3\n"
    assert outputs[2].startswith("Reading: 2/3")


def test_fast_work_prints_no_progress_lines(capsys):
    assert list(progress.track_progress(range(3), "Reading", 3)) == [0, 1, 2]
    assert "Reading:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [b"{", b"\xff\xfe\xfd", b"[" * 500_000 + b"]" * 500_000], ids=len
)
def test_invalid_json_names_its_file(tmp_path, content):
    (tmp_path / "input.json").write_bytes(content)
    with pytest.raises(SlotsegError, match=r"input\.json is"):
        read_json(tmp_path / "input.json")

"""`slotseg demo`."""

import base64
import io
import re

import pytest
from PIL import Image

from slotseg.api import demonstration


@pytest.mark.slow
def test_the_page_shows_each_model(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(demonstration, "_TRACKED_FRAME_COUNT", 3)
    path = tmp_path / "report.html"
    path.write_text("<h1>slotseg demo</h1> of an earlier call")
    status, output, _ = run_command("demo", "--out", tmp_path)
    assert (status, output) == (0, f"Open {path}\n")
    assert list(tmp_path.iterdir()) == [path]
    page = path.read_text("utf-8")
    assert re.findall("<h2>(.*)</h2>", page) == ["Objects", "Tracks", "Slots", "Futures"]
    # The photo shows 24 coins.
    assert 23 <= int(re.search(r"Coins: (\d+) objects", page)[1]) <= 27
    images = {
        caption: base64.b64decode(content)
        for content, caption in re.findall(r'base64,([^"]*)" alt="([^"]*)"', page)
    }
    assert Image.open(io.BytesIO(images["Its tracks"])).n_frames == 3
    assert Image.open(io.BytesIO(images["Sample 1"])).n_frames == 15
    assert images["Sample 1"] != images["Sample 2"]


def test_another_report_is_kept(run_command, tmp_path):
    (tmp_path / "report.html").write_text("<h1>Results</h1>")
    status, _, errors = run_command("demo", "--out", tmp_path)
    assert status == 1 and "is not an earlier demo page" in errors
    assert (tmp_path / "report.html").read_text() == "<h1>Results</h1>"

"""Fixtures for the review page: a small job, its server, and one browser for all tests."""

import shutil
import socket
import threading

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from scipy import ndimage

from slotseg.api import reviewing
from slotseg.pipeline.job import Job
from tests.helpers.color_squares import write_square_images

TIMEOUT_MS = 60_000


class DimSquarePrompter:
    """Finds the dim squares that the blob model misses, in place of the instance model."""

    def __init__(self, cache, job, image_index):
        self.pixels = job.read_pixels(image_index)
        self.components, _ = ndimage.label(self.pixels.max(2) >= 90)

    def predict_mask(self, prompt):
        left, top, width, height = (*prompt, 1, 1)[:4]
        component = self.components[top + height // 2, left + width // 2]
        return (self.components == component) & (component > 0)

    def find_similar(self, boxes):
        left, top, _, _ = boxes[0]
        components, count = ndimage.label((self.pixels == self.pixels[top, left]).all(2))
        return (components == component for component in range(1, count + 1))


@pytest.fixture
def square_results(segment, tmp_path, monkeypatch):
    """Six images in `images`, with results in `out` that can be reviewed.

    12 red, 6 green and 3 blue squares are the classes 1 to 3. All have confidence 0.6.
    """
    monkeypatch.setattr(Job, "is_instance_model", True)
    monkeypatch.setattr(reviewing, "_ModelPrompter", DimSquarePrompter)
    return segment(write_square_images(tmp_path / "images"), tmp_path / "out", yolo=True)


@pytest.fixture
def server_url(square_results):
    """The URL of a review server for `square_results`, which runs in a thread."""
    app = reviewing.create_review_app(square_results.folder, minutes=None, device="cpu")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page in a new profile. No page of it may raise, open a dialog or break its own policy."""
    problems = []

    def record_console_message(message):
        # The browser also logs each error response, which the page reports to the user.
        if not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(TIMEOUT_MS)
    context.on("console", record_console_message)
    context.on("weberror", lambda event: problems.append(event.error))
    context.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    yield context.new_page()
    context.close()
    assert not problems

"""The review server's API, its stored edits, and their effect on the exports."""

import csv
import io
import json
import shutil
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from starlette.testclient import TestClient

import slotseg
from slotseg.api import reviewing
from tests.helpers.color_squares import get_square_box, read_exported_objects, write_squares
from tests.helpers.video import write_video

ORIGIN = "http://127.0.0.1:8765"


def create_client(directory):
    return TestClient(reviewing.create_review_app(directory, None, "cpu"), base_url=ORIGIN)


@pytest.fixture
def client(square_results):
    return create_client(square_results.folder)


def post_edit(client, image_index, revision=None, **edit):
    revision = revision or client.get(f"/api/images/{image_index}").json()["revision"]
    return client.post(
        f"/api/images/{image_index}/edits", json={"revision": revision, "edit": edit}
    )


def apply_edit(client, image_index, **edit):
    response = post_edit(client, image_index, **edit)
    assert response.status_code == 200, response.text
    return response.json()


def set_decision(client, section, key, value):
    response = client.post("/api/decisions", json={"section": section, "key": key, "value": value})
    assert response.status_code == 200, response.text


def run_task(client, name):
    task = client.post("/api/tasks", json={"name": name}).json()
    while task["state"] == "running":
        time.sleep(0.02)
        task = client.get("/api/status").json()["task"]
    return task


@pytest.mark.slow
def test_mask_edits_reach_every_export(client, square_results):
    out = square_results.folder
    apply_edit(client, 0, type="merge", object_ids=[1, 2])
    apply_edit(client, 0, type="delete", object_ids=[4])
    apply_edit(client, 0, type="split", points=[[71.2, 0], [71.2, 40]])
    apply_edit(client, 0, type="set_class", object_ids=[4], class_name=" lime ")
    assert len(read_exported_objects(out)["0.png"]) == 4

    assert run_task(client, "export")["state"] == "succeeded"
    objects = read_exported_objects(out)["0.png"]
    assert objects == [
        ("kind-1", (5, 10, 46, 20)),
        ("kind-2", (61, 10, 10, 16)),
        ("lime", (71, 10, 6, 16)),
    ]
    labels = np.asarray(Image.open(out / "masks/0.png"))
    assert np.bincount(labels.ravel())[1:].tolist() == [20**2 + 18**2, 0, 160, 96]
    (label_file,) = (out / "yolo/labels").rglob("0.txt")
    assert [line.split()[0] for line in label_file.read_text().splitlines()] == ["0", "1", "3"]
    with (out / "objects.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["file"] == "0.png"]
    assert [(row["class"], row["area"]) for row in rows][1:] == [("kind-2", "160"), ("lime", "96")]

    for _ in range(4):
        apply_edit(client, 0, type="undo")
    assert post_edit(client, 0, type="undo").status_code == 400
    run_task(client, "export")
    assert [box for _, box in read_exported_objects(out)["0.png"]] == [
        get_square_box(position) for position in range(4)
    ]


@pytest.mark.slow
def test_class_decisions_reach_the_exports_and_can_be_reverted(client, square_results):
    red, green, blue = square_results.class_model.class_keys
    set_decision(client, "names", green, "fruit")
    set_decision(client, "merges", red, green)
    set_decision(client, "dropped", blue, True)
    run_task(client, "export")
    objects = read_exported_objects(square_results.folder)["0.png"]
    assert [name for name, _ in objects] == ["fruit"] * 3

    set_decision(client, "dropped", blue, None)
    apply_edit(client, 0, type="set_class", object_ids=[4], class_name="kind-3")
    set_decision(client, "thresholds", "confidence", 61)
    run_task(client, "export")
    exported = read_exported_objects(square_results.folder)
    assert exported.pop("0.png") == [("kind-3", get_square_box(3))]
    assert not any(exported.values())


@pytest.mark.slow
def test_edits_outlive_added_images_and_another_model(client, square_results, segment, tmp_path):
    set_decision(client, "names", square_results.class_model.class_keys[1], "lime")
    apply_edit(client, 2, type="delete", object_ids=[1, 2, 4])
    write_squares(tmp_path / "images/0-added.png", ["blue"])
    other_run = tmp_path / "other"
    slotseg.train("blobs", [np.zeros((4, 4, 3), np.uint8)], other_run, seed=1)
    expected = [("lime", get_square_box(2))]
    for options in {}, {"model": other_run, "overwrite": True, "kinds": 1}:
        results = segment(tmp_path / "images", tmp_path / "out", **options)
        assert read_exported_objects(results.folder)["2.png"] == expected
        catalog = client.get("/api/catalog").json()
        assert [image["name"] for image in catalog["images"] if image["is_edited"]] == ["2.png"]
    assert [entry["name"] for entry in catalog["classes"]] == ["lime", "object"]
    assert [sum(entry["histogram"]) for entry in catalog["classes"]] == [1, 18]


@pytest.mark.slow
def test_an_edited_frame_keeps_its_tracks_and_new_objects_get_unused_ids(segment, tmp_path):
    write_squares(tmp_path / "frame.png", ["red", "green"])
    first_frame = np.asarray(Image.open(tmp_path / "frame.png"))
    write_squares(tmp_path / "frame.png", ["red", "green", "blue"])
    last_frame = np.asarray(Image.open(tmp_path / "frame.png"))
    write_video(tmp_path / "clip.mp4", [first_frame] * 3 + [last_frame] * 3)
    out = segment(tmp_path / "clip.mp4", tmp_path / "out").folder
    overlay = (out / "overlays/clip.mp4").read_bytes()

    apply_edit(create_client(out), 1, type="brush", points=[[20, 50], [40, 50]], radius=4)
    results = segment(tmp_path / "clip.mp4", out)
    ids = [[segment.id for segment in result.objects] for result in results]
    assert ids == [[1, 2], [1, 2, 4], [1, 2], *[[1, 2, 3]] * 3]
    assert (out / "overlays/clip.mp4").read_bytes() != overlay


@pytest.mark.slow
def test_a_discover_job_without_objects_is_annotated_by_hand(blob_run, tmp_path):
    write_squares(tmp_path / "images/0.png", ["dim"])
    out = slotseg.discover(tmp_path / "images", tmp_path / "out", recipe="blobs", yolo=True).folder
    client = create_client(out)
    apply_edit(client, 0, type="brush", points=[[20, 20]], radius=3)
    assert run_task(client, "export")["state"] == "succeeded"
    assert read_exported_objects(out) == {"0.png": [("object", (17, 17, 6, 6))]}

    (entry,) = client.get("/api/catalog").json()["classes"]
    assert sum(entry["histogram"]) == 1
    set_decision(client, "dropped", entry["key"], True)
    assert run_task(client, "export")["state"] == "succeeded"
    assert read_exported_objects(out) == {"0.png": []}


def test_an_edit_of_a_stale_revision_is_refused(client, square_results):
    revision = client.get("/api/images/0").json()["revision"]
    apply_edit(create_client(square_results.folder), 0, type="delete", object_ids=[1])
    assert post_edit(client, 0, revision, type="delete", object_ids=[2]).status_code == 409
    assert [fields["id"] for fields in client.get("/api/images/0").json()["objects"]] == [2, 3, 4]


def test_invalid_requests_name_their_cause_and_store_nothing(client, square_results):
    for edit, cause in [
        ({"type": "delete", "object_ids": [9]}, "no object #9"),
        ({"type": "merge", "object_ids": [1]}, "object_ids"),
        ({"type": "brush", "points": [[0, 0]], "radius": 1e9}, "radius"),
        ({"type": "brush", "points": [[-50, -50]], "radius": 2}, "outside the image"),
        ({"type": "split", "points": [[15, 0], [15, 20]]}, "must cross"),
        ({"type": "add", "points": [[0, 0]]}, "no object there"),
        ({"type": "set_class", "object_ids": [1], "class_name": " "}, "has no name"),
        ({"type": "rotate"}, "rotate"),
    ]:
        response = post_edit(client, 0, **edit)
        assert response.status_code == 400 and cause in response.json()["error"]
    decision = {"section": "thresholds", "key": "confidence", "value": "high"}
    assert client.post("/api/decisions", json=decision).status_code == 400
    assert client.post("/api/tasks", content=b"{").status_code == 400
    assert "No image is marked as done" in run_task(client, "retrain")["message"]
    assert not (square_results.folder / "edits.sqlite").exists()


def send_request(server_url, path, headers=None, body=None):
    """Returns the response's status and content. Unlike a browser, it sends `path` unchanged."""
    with closing(HTTPConnection(urlsplit(server_url).netloc)) as connection:
        connection.request("POST" if body else "GET", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def test_the_server_listens_on_loopback_only(square_results, monkeypatch):
    addresses = []
    monkeypatch.setattr(
        reviewing, "serve_app", lambda app, listener: addresses.append(listener.getsockname()[0])
    )
    slotseg.review(square_results.folder, port=0)
    assert addresses == ["127.0.0.1"]


@pytest.mark.slow
def test_a_foreign_host_or_origin_is_refused(server_url):
    decision = json.dumps({"section": "thresholds", "key": "confidence", "value": None})
    for headers, expected_status in [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Origin": server_url.rstrip("/")}, 200),
        ({"Host": "example.test:8765"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        for path in "/", "/api/catalog", "/api/images/0/pixels":
            assert send_request(server_url, path, headers)[0] == expected_status
        assert send_request(server_url, "/api/decisions", headers, decision)[0] == expected_status


@pytest.mark.slow
def test_only_the_segmented_images_are_served(server_url, tmp_path):
    _, content = send_request(server_url, "/api/images/1/pixels")
    assert np.array_equal(Image.open(io.BytesIO(content)), Image.open(tmp_path / "images/1.png"))
    outside_path = tmp_path / "outside.png"
    write_squares(outside_path, ["green"])
    for path in (
        "/annotations.json",
        "/../outside.png",
        f"/{outside_path.as_posix()}",
        "/api/images/6/pixels",
        "/api/images/-1/pixels",
        "/api/images/..%2Foutside.png/pixels",
    ):
        assert send_request(server_url, path)[0] == 404
    shutil.copy(outside_path, tmp_path / "images/2.png")
    assert b"has changed" in send_request(server_url, "/api/images/2/pixels")[1]


@pytest.mark.slow
def test_review_names_why_it_cannot_start(square_results, server_url, run_command, tmp_path):
    out, port = square_results.folder, server_url.split(":")[2].strip("/")
    assert "holds no results" in run_command("review", tmp_path / "images")[2]
    assert "Choose another --port" in run_command("review", out, "--port", port)[2]
    (out / "edits.sqlite").write_text("This is not a database. " * 10)
    assert "Cannot use the edits" in run_command("review", out)[2]
    (tmp_path / "images").rename(tmp_path / "moved")
    assert "no longer exists" in run_command("review", out)[2]

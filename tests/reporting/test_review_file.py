"""The parser of review.json."""

import hashlib
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from slotseg import SlotsegError
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.leakage import hash_image
from slotseg.methods.model_digest import compute_model_digest
from slotseg.reporting.review_file import compute_object_key, read_review
from tests.helpers.color_squares import get_square_box, write_squares

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=5,
)


def build_review(results, **fields):
    coco = json.loads((results.folder / "annotations.json").read_text())
    content = {
        "slotseg_review": 2,
        "directory": str(results.folder),
        "model": coco["info"]["model"],
    }
    content |= {"confidence": 0.5, "names": {}, "merges": {}, "dropped": [], "rejected": []}
    return content | fields


def build_version_1_review(results, **fields):
    digest = hashlib.sha256((results.folder / "annotations.json").read_bytes()).hexdigest()[:32]
    content = {"slotseg_review": 1, "folder": str(results.folder), "results": digest}
    return content | {"confidence": 0.5, "kinds": {}, "rejected": []} | fields


def parse_review(content, directory):
    path = directory / "review.json"
    path.write_text(json.dumps(content))
    return read_review(path)


def test_a_review_outlives_added_images(square_results, segment, blob_run, tmp_path):
    red, green, blue = square_results.class_model.class_keys
    rejected_key = compute_object_key("2.png", get_square_box(1), 18 * 18)
    content = build_review(
        square_results,
        names={red: " cherry "},
        merges={green: red},
        dropped=[blue],
        rejected=[rejected_key],
    )
    write_squares(tmp_path / "images/0-added.png", ["green", "red"])
    segment(tmp_path / "images", tmp_path / "out")

    review = parse_review(content, tmp_path)
    assert review.new_names == {"kind-1": "cherry", "kind-2": "cherry", "kind-3": None}
    assert Counter(review.examples.names) == {"cherry": 19, None: 4}
    (rejected_row,) = (row for row, value in enumerate(review.examples.is_required) if value)
    assert review.examples.image_indices[rejected_row] == 4
    assert review.run.directory == blob_run
    images = (np.asarray(Image.open(path)) for path in (tmp_path / "images").iterdir())
    assert sorted(review.image_digests) == sorted(map(hash_image, images))


def test_a_merge_chain_ends_at_its_root_and_a_cycle_at_one_class(square_results, tmp_path):
    red, green, blue = keys = square_results.class_model.class_keys
    names = dict(zip(keys, ["r", "g", "b"], strict=True))
    chain = build_review(square_results, names=names, merges={red: green, green: blue})
    assert set(parse_review(chain, tmp_path).new_names.values()) == {"b"}
    cycle = build_review(square_results, names=names, merges={red: green, green: red})
    expected = names[min(red, green)]
    assert list(parse_review(cycle, tmp_path).new_names.values()) == [expected, expected, "b"]


def test_a_review_beside_moved_results_is_found(square_results, tmp_path):
    content = build_review(square_results)
    moved = shutil.move(square_results.folder, tmp_path / "moved")
    with pytest.raises(SlotsegError, match="no longer in"):
        parse_review(content, tmp_path)
    assert len(parse_review(content, moved).examples.names) == 21


def test_a_review_of_release_0_1_is_read(square_results, tmp_path):
    content = build_version_1_review(
        square_results, kinds={"kind-1": "cherry", "kind-3": None}, rejected=[2]
    )
    (square_results.folder / ".slotseg-journal").unlink()
    review = parse_review(content, tmp_path)
    assert Counter(review.examples.names) == {"cherry": 11, "kind-2": 6, None: 4}
    with pytest.raises(SlotsegError, match="names the class 'knid-1'"):
        parse_review(content | {"kinds": {"knid-1": "cherry"}}, tmp_path)


def test_a_review_of_the_shipped_model_of_release_0_1_finds_it(square_results, tmp_path):
    annotations_path = square_results.folder / "annotations.json"
    coco = json.loads(annotations_path.read_text())
    coco["info"]["model"] = "162dfda9410a05b904c93eb7ea6ad182"
    annotations_path.write_text(json.dumps(coco))
    review = parse_review(build_version_1_review(square_results), tmp_path)
    assert review.run.directory == SHIPPED_RUN.directory
    assert review.model_digest == compute_model_digest(SHIPPED_RUN)


def test_invalid_reviews_name_their_cause(square_results, tmp_path):
    keys = square_results.class_model.class_keys
    for fields, cause in [
        ({"names": {keys[0]: ""}}, "has no name"),
        ({"dropped": keys}, "keeps no object"),
        ({"confidence": 0.7}, "keeps no object"),
        ({"rejected": "all"}, "invalid 'rejected'"),
        ({"slotseg_review": 3}, "invalid 'slotseg_review'"),
        ({"model": "0"}, "no longer in"),
    ]:
        with pytest.raises(SlotsegError, match=cause):
            parse_review(build_review(square_results, **fields), tmp_path)


@pytest.mark.slow
@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_json_gives_a_review_or_a_slotseg_error(square_results, tmp_path, data):
    content = data.draw(st.sampled_from([build_review, build_version_1_review]))(square_results)
    class_keys = st.sampled_from([*square_results.class_model.class_keys, "kind-1", "kind-2"])
    values = (
        JSON_VALUES
        | st.dictionaries(class_keys, class_keys | JSON_VALUES)
        | st.lists(class_keys | st.integers())
        | st.sampled_from(["\0", "x" * 5000, "\ud800"])
    )
    content |= data.draw(st.dictionaries(st.sampled_from(sorted(content)), values, max_size=2))
    try:
        review = parse_review(content, tmp_path)
    except SlotsegError as error:
        assert "review" in str(error)
    else:
        assert any(review.examples.names)
        assert len(review.examples.names) == len(review.examples.embeddings)

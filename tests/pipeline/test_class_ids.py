"""Class ids within one output directory."""

import pytest

from tests.helpers.color_squares import write_squares


def read_yolo_classes(output_directory):
    paths = (output_directory / "yolo/labels").rglob("*.txt")
    return {
        path.stem: [line.split()[0] for line in path.read_text().splitlines()] for path in paths
    }


@pytest.mark.parametrize(("cluster_count", "blue_ids"), [(None, {3}), (2, {1, 2})])
def test_class_ids_hold_when_images_are_added(segment, tmp_path, cluster_count, blue_ids):
    images, out = tmp_path / "images", tmp_path / "out"
    for index in range(4):
        write_squares(images / f"old-{index}.png", ["red", "red", "green"])
    segment(images, out, yolo=True, kinds=cluster_count)
    old_classes = read_yolo_classes(out)
    assert old_classes == {f"old-{index}": ["0", "0", "1"] for index in range(4)}

    # The new images sort first, and make the old classes the rarest, in reverse order.
    for index in range(10):
        write_squares(images / f"new-{index}.png", ["green", "blue", "blue"])
    for _ in range(2):
        results = segment(images, out, yolo=True, kinds=cluster_count)
        assert old_classes.items() <= read_yolo_classes(out).items()
        green, blue, _ = results[0].objects
        assert green.kind == 2
        assert blue.kind in blue_ids
        assert len(results.class_model.names) == (cluster_count or 3)

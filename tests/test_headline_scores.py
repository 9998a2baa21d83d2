"""The shipped model keeps the scores in docs/results.md. The tests need ../shared/data."""

import pytest

import slotseg

pytestmark = pytest.mark.slow

# In points. int8, bf16 and fp32 backbones differ by up to about one.
TOLERANCE = 1.5


@pytest.mark.parametrize(
    ("name", "expected_ap50", "expected_ap"),
    [
        ("nuclei", 84.6, 61.6),
        ("particles", 87.3, 68.6),
        ("tabletop", 78.6, 59.3),
        ("ycb", 60.4, 39.3),
        ("coco", 14.3, 7.2),
        ("cells", 25.0, 10.7),
        ("aerial", 27.2, 17.9),
    ],
)
def test_mask_average_precision(shared_data, name, expected_ap50, expected_ap):
    scores = slotseg.eval("shipped", shared_data / name, protocol="coco", max_detections=300)
    assert scores.ap50 > expected_ap50 - TOLERANCE
    assert scores.ap > expected_ap - TOLERANCE


def test_object_discovery_scores_with_seven_slots(shared_data):
    scores = slotseg.eval("shipped", shared_data / "coco", protocol="dinosaur", slots=7)
    assert scores.fg_ari > 52.3 - TOLERANCE
    assert scores.mbo > 41.1 - TOLERANCE

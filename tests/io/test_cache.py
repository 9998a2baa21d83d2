"""Digests depend on values alone, and stay what stored runs hold."""

import hashlib
from collections import namedtuple
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pydantic
import pytest

from slotseg.io.cache import hash_array, hash_value


def test_builtin_values_are_hashed_by_their_literal():
    value = ["é", (1, 2.5, None), {"key": [True, b"x"]}]
    literal = rb"['\xe9', (1, 2.5, None), {'key': [True, b'x']}]"
    assert hash_value(value) == hashlib.sha256(literal).hexdigest()[:32]


def test_arrays_are_hashed_by_their_shape_and_bytes():
    expected = hashlib.sha256(b"(1, 3)\0\1\2").hexdigest()[:32]
    assert hash_array(np.uint8([[0, 1, 2]])) == expected


@pytest.mark.parametrize("names", [("Old", "side", "kept"), ("New", "size", "retained")])
def test_class_and_field_names_do_not_enter_a_digest(names):
    class_name, *field_names = names
    record_types = [
        namedtuple(class_name, field_names),
        make_dataclass(class_name, field_names),
        pydantic.create_model(class_name, **dict.fromkeys(field_names, int)),
    ]
    for record_type in record_types:
        record = record_type(**dict(zip(field_names, (1, 2), strict=True)))
        assert hash_value({"a": [record]}) == hash_value({"a": [(1, 2)]})


def test_numpy_scalars_and_paths_equal_their_builtin_values():
    assert hash_value([np.int64(3), np.float64(0.5), Path("a")]) == hash_value([3, 0.5, "a"])


def test_every_element_of_a_large_array_enters_a_digest():
    array = np.zeros(10_000)
    original_digest = hash_value([array])
    array[5000] = 1
    assert hash_value([array]) != original_digest


def test_objects_without_a_stable_value_are_refused():
    with pytest.raises(TypeError, match="type object"):
        hash_value([object()])

"""Typed JSON records: values that a run computes once and then keeps."""

import json
from functools import cached_property
from types import UnionType
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python


class Record[Value]:
    """The name and type of a record. Each is declared beside the code that writes it.

    Attributes:
        name: The stem of the file in the run's `records` directory.
    """

    def __init__(self, name: str, value_type: type[Value] | UnionType) -> None:
        self.name = name
        self._value_type: Any = value_type

    @cached_property
    def _adapter(self) -> TypeAdapter[Value]:
        return TypeAdapter(self._value_type)

    def serialize_value(self, value: Value) -> bytes:
        """Returns `value` as JSON.

        Raises:
            pydantic.ValidationError: `value` does not have the record's type.
        """
        plain_value = self._adapter.dump_python(self.validate_value(value))
        return (json.dumps(plain_value, indent=2, default=to_jsonable_python) + "\n").encode()

    def validate_value(self, value: Any) -> Value:
        """Converts parsed JSON to the record's type.

        Raises:
            pydantic.ValidationError: `value` does not have the record's type.
        """
        return self._adapter.validate_python(value)


TRAINING_IMAGES = Record("training-images", list[str])
"""The content digests of the images that the run was trained on."""

TRAINING_DIRECTORIES = Record("training-directories", list[str])
"""Like `TRAINING_IMAGES`, but with digests of data set paths."""

TRAINING_SPLIT_PREFIX = "split:"
"""Marks a digest that stands for a data set's whole training split: its path or first image."""

BACKBONE_DIGEST = Record("teacher", str)
"""The digest of the frozen backbone's weights."""


class EvaluationData(BaseModel):
    """The data that the `EVALUATION` record was computed on."""

    path: str | None
    """Its absolute path, or None for data in memory."""
    digest: str
    """The digest of its validation split."""
    inference: dict[str, Any] | None = None
    """The inference settings that it was scored with, if they are known."""


EVALUATION = Record("evaluation", dict[str, Any])
"""The scores on the validation split, by the field names of the method's `scores_type`."""

EVALUATION_DATA = Record("evaluation-data", EvaluationData)

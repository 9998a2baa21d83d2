"""The data set readers as a torch `Dataset`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from slotseg.api.options import PathLike
from slotseg.core.errors import SlotsegError
from slotseg.core.types import resize_labels, to_image_tensor
from slotseg.datasets import open_dataset
from slotseg.evaluation.protocols import get_protocol
from slotseg.io.images import resize_image
from slotseg.io.listing import require_path


class SegmentationExample(TypedDict):
    """An item of `SegmentationDataset`."""

    image: Tensor
    """uint8 RGB of shape (3, height, width)."""
    labels: Tensor
    """int64 of shape (height, width). 0 is the background, and -1 marks ignored pixels."""
    name: str


class SegmentationDataset(torch.utils.data.Dataset[SegmentationExample]):
    """One split of any data set with masks that `eval` reads. Each frame of a clip is an item.

    Args:
        data: The data set's directory or annotation file.
        split: The split's name. By default, the one that `eval` scores.
        protocol: The protocol whose crop is applied. By default, the data set's own.
        size: The height and width to which images and labels are resized, so that they can be
            batched. By default they keep their size.

    Raises:
        SlotsegError: If the data set, split or protocol is invalid, or `size` is not positive.
    """

    def __init__(
        self,
        data: PathLike,
        split: str | None = None,
        *,
        protocol: str | None = None,
        size: int | None = None,
    ) -> None:
        if size is not None and (not isinstance(size, int) or size < 1):
            raise SlotsegError(f"`size` must be a positive integer, got {size!r}.")
        self._path, self._split, self._size = require_path(data).absolute(), split, size
        dataset = open_dataset(self._path, split)
        self._samples = dataset.samples
        self._protocol = get_protocol(protocol or dataset.protocol)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> SegmentationExample:
        sample = self._samples[index]
        pixels = sample.read_image()
        labels = self._protocol.crop_array(sample.read_checked_ground_truth(pixels.shape))
        pixels = self._protocol.crop_array(pixels)
        if self._size:
            pixels = resize_image(pixels, self._size, self._size)
            labels = resize_labels(labels, self._size, self._size)
        return {
            "image": to_image_tensor(pixels),
            "labels": torch.from_numpy(labels.astype(np.int64)),
            "name": sample.name,
        }

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A loader's worker reopens the data set, since samples hold open decoders."""
        reopen = partial(SegmentationDataset, protocol=self._protocol.name, size=self._size)
        return reopen, (self._path, self._split)

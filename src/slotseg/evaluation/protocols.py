"""The named ways of cropping an image and resizing its masks for scoring."""

from typing import NamedTuple

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.core.types import Labels, resize_labels
from slotseg.evaluation.segmentation import ContingencyTable, ImageScores
from slotseg.io.images import crop_center_square


class Protocol(NamedTuple):
    """What a model sees of each image, and how its masks are compared."""

    name: str
    crop: float | None = None
    """The size of the centre square as a fraction of the short side. None keeps the whole image."""
    mask_size: int | None = None
    """The size at which masks are compared. None keeps the image's resolution."""
    miou_includes_background: bool = False
    """Whether mIoU follows CLEVRTex's definition."""

    def crop_array(self, array: np.ndarray) -> np.ndarray:
        """Returns the scored region of an image or label map of shape (height, width, ...)."""
        return array if self.crop is None else crop_center_square(array, self.crop)

    def align_label_maps(self, ground_truth: Labels, predicted: Labels) -> tuple[Labels, Labels]:
        """Crops and resizes two label maps to the resolution at which they are compared.

        Args:
            ground_truth: The labels of the whole image.
            predicted: The labels of the crop, at any resolution.
        """
        ground_truth = self.crop_array(ground_truth)
        size = (self.mask_size, self.mask_size) if self.mask_size else ground_truth.shape
        return resize_labels(ground_truth, *size), resize_labels(predicted, *size)

    def score_label_maps(self, ground_truth: Labels, predicted: Labels) -> ImageScores | None:
        """Aligns and scores two label maps. Returns None if the crop has no object."""
        table = ContingencyTable(self.align_label_maps(ground_truth, predicted))
        return table.compute_scores(self.miou_includes_background)


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("dinosaur", crop=1.0, mask_size=320),
        Protocol("whole-image"),
        Protocol("coco"),
        Protocol("square-128", crop=1.0, mask_size=128),
        Protocol("clevrtex", crop=0.8, mask_size=128, miou_includes_background=True),
    )
}


def get_protocol(name: str) -> Protocol:
    """Returns the protocol called `name`.

    Raises:
        SlotsegError: If there is none.
    """
    if name not in PROTOCOLS:
        raise SlotsegError(f"Unknown protocol {name!r}. Use one of: {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]

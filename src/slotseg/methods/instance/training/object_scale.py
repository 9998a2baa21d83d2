"""The scale of a data set's annotated objects, relative to the model's passes."""

import math
from collections.abc import Sequence
from statistics import median

from pycocotools import mask as coco_mask

from slotseg.core.types import Pixels
from slotseg.datasets.base import LabelledObject, Sample
from slotseg.methods.instance.config import InstanceConfig

_MIN_IMAGE_COUNT = 3
_MIN_RELATIVE_DIAMETER = 0.75


def compute_diameter(area: float) -> float:
    """Returns the diameter of a disc of `area`."""
    return 2 * math.sqrt(area / math.pi)


def list_diameters(objects: Sequence[LabelledObject]) -> list[float]:
    """Returns the diameters in pixels of `objects`, without crowds. A box counts as an ellipse."""
    return [
        compute_diameter(float(coco_mask.area(annotation.rle)))
        if annotation.rle
        else math.sqrt(annotation.box[2] * annotation.box[3])
        for annotation in objects
        if not annotation.is_crowd
    ]


def compute_global_stride(pixels: Pixels, config: InstanceConfig) -> float:
    """Returns the side in pixels of a patch of the global pass over the image `pixels`."""
    patch_count = config.model.teacher.patches * config.inference.views.fast[-1].scale ** 2
    return math.sqrt(pixels.shape[0] * pixels.shape[1] / patch_count)


def estimate_typical_diameter(samples: Sequence[Sample], config: InstanceConfig) -> float | None:
    """Returns the value of `scale.typical_diameter` for a model that is trained on `samples`.

    Args:
        samples: Images that each have an annotated object.
        config: The settings of the run.

    Returns:
        The objects' median diameter in pixels. None, which lets the model estimate each image's
        scale, if there are too few images, if one has much smaller objects, or if the global pass
        is fine enough.
    """
    if len(samples) < _MIN_IMAGE_COUNT:
        return None
    diameters = [list_diameters(sample.list_objects()) for sample in samples]
    typical_diameter = median(diameter for row in diameters for diameter in row)
    if min(map(median, diameters)) <= _MIN_RELATIVE_DIAMETER * typical_diameter:
        return None
    global_stride = median(compute_global_stride(sample.read_image(), config) for sample in samples)
    is_resolved = typical_diameter >= config.inference.scale.target_diameter * global_stride
    return None if is_resolved else typical_diameter

"""The sizes from which a slot model's components are built."""

from typing import NamedTuple

from slotseg.methods.slots.projection import PcaProjection


class BuildContext(NamedTuple):
    """The argument of an encoder's or a decoder's `build`."""

    image_size: int
    """The height and width of the input; 0 if images keep their own shape."""
    projection: PcaProjection | None = None
    """The projection of the teacher's features, if the model reads them."""
    slot_width: int = 0
    """The width of a slot. It is 0 for the encoder, which is built before the grouping."""

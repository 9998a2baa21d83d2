"""Serializes one image's segmentation, as the result cache and `Results` store it."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors.numpy import load

from slotseg.core.measurements import Intensity, PixelSize
from slotseg.core.palette import decode_labels, encode_labels
from slotseg.core.record_log import pack_arrays
from slotseg.core.rle import encode_label_runs, encode_rle
from slotseg.core.segmentation import (
    BACKGROUND_LABEL,
    Proposal,
    Segment,
    Segmentation,
    attach_classes,
)
from slotseg.core.types import Labels


def encode_record(result: Segmentation, is_exported: bool) -> bytes:
    """Serializes `result` as safetensors, with float16 embeddings and without classes.

    Args:
        result: The segmentation of one image.
        is_exported: Whether the record must hold the PNG label map, COCO run lengths and table
            rows of the result files. Otherwise the label map is stored as plain runs.
    """
    shape = result.labels.shape
    metadata: dict[str, Any] = {
        "shape": shape,
        "time": result.time,
        "segments": [
            (segment.id, segment.area, segment.box, segment.confidence)
            for segment in result.segments
        ],
        "pixel_size": result.pixel_size,
        "intensities": [segment.intensity for segment in result.segments],
        "moved": [segment.id for segment in result.segments if segment.has_moved],
        "proposals": [(proposal.box, proposal.confidence) for proposal in result.proposals],
    }
    vectors = [segment.vector for segment in result.segments]
    vectors += [proposal.vector for proposal in result.proposals]
    proposal_bits = b"".join(np.packbits(proposal.mask).tobytes() for proposal in result.proposals)
    arrays: dict[str, np.ndarray | bytes] = {
        "vectors": np.array(vectors, np.float16),
        "proposal_masks": zlib.compress(proposal_bits, 1),
    }
    if is_exported:
        arrays["png"] = encode_labels(result.labels)
        metadata["rows"] = result.table()
        metadata["object_rles"] = [
            encode_rle(result.crop_mask(segment), segment.box, shape) for segment in result.objects
        ]
        metadata["proposal_rles"] = [
            encode_rle(proposal.mask, proposal.box, shape) for proposal in result.proposals
        ]
    else:
        arrays["run_values"], arrays["run_lengths"] = encode_label_runs(result.labels)
    arrays["metadata"] = json.dumps(metadata, default=np.generic.item).encode()
    return pack_arrays(arrays)


class ResultRecord:
    """A record of `encode_record`, whose parts are decoded on demand.

    Args:
        content: The serialized record.

    Attributes:
        metadata: The record's JSON part.
        vectors: float16 embeddings of shape (segments, dim).
        proposal_vectors: float16 embeddings of shape (proposals, dim).
    """

    def __init__(self, content: bytes) -> None:
        self._arrays = load(content)
        self.metadata = json.loads(self._arrays["metadata"].tobytes())
        segment_count = len(self.metadata["segments"])
        self.vectors = self._arrays["vectors"][:segment_count]
        self.proposal_vectors = self._arrays["vectors"][segment_count:]

    @property
    def png(self) -> bytes:
        """The label map's file. Only an exported record has one."""
        return self._arrays["png"].tobytes()

    @property
    def channel_count(self) -> int:
        """The number of channels that were measured, which is 0 without objects."""
        return max(
            (len(means) for means, _ in filter(None, self.metadata["intensities"])), default=0
        )

    def read_labels(self) -> Labels:
        """Returns the label map, of shape (height, width)."""
        if "png" in self._arrays:
            return decode_labels(self.png)
        labels = np.repeat(self._arrays["run_values"], self._arrays["run_lengths"])
        return labels.reshape(self.metadata["shape"])

    def read_segments(self, classes: Sequence[tuple[int, str]] = ()) -> list[Segment]:
        """Returns the segments, given the class id and name of each object."""
        moved_ids = set(self.metadata["moved"])
        vectors, intensities = self.vectors.astype(np.float32), self.metadata["intensities"]
        rows = zip(self.metadata["segments"], vectors, intensities, strict=True)
        segments = (
            Segment(
                id=label,
                area=area,
                box=tuple(box),
                confidence=confidence,
                background=label == BACKGROUND_LABEL,
                vector=vector,
                has_moved=label in moved_ids,
                intensity=Intensity(*map(tuple, intensity)) if intensity else None,
            )
            for (label, area, box, confidence), vector, intensity in rows
        )
        return attach_classes(segments, classes)

    def read_objects(self) -> list[Segment]:
        """Returns the segments other than the background, without classes."""
        return [segment for segment in self.read_segments() if not segment.background]

    def read_proposals(self) -> list[Proposal]:
        """Returns the proposals, with their masks."""
        packed = np.frombuffer(zlib.decompress(self._arrays["proposal_masks"].tobytes()), np.uint8)
        vectors = self.proposal_vectors.astype(np.float32)
        proposals = []
        for (box, confidence), vector in zip(self.metadata["proposals"], vectors, strict=True):
            width, height = box[2:]
            bits, packed = np.split(packed, [math.ceil(width * height / 8)])
            mask = np.unpackbits(bits, count=width * height).reshape(height, width).view(bool)
            proposals.append(Proposal(tuple(box), mask, confidence, vector))
        return proposals

    def to_segmentation(self, name: str, classes: Sequence[tuple[int, str]] = ()) -> Segmentation:
        """Returns the result of the image `name`, given the class id and name of each object."""
        pixel_size = self.metadata["pixel_size"]
        return Segmentation(
            name,
            self.read_labels(),
            self.read_segments(classes),
            time=self.metadata["time"],
            proposals=self.read_proposals(),
            pixel_size=PixelSize(*pixel_size) if pixel_size else None,
        )

"""Collects the examples of a fine-tuned run's classifier, and fits it."""

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.segmentation import Prediction
from slotseg.datasets.class_names import ClassNames
from slotseg.methods.instance.embeddings import embed_mask
from slotseg.methods.instance.predictor import InstancePredictor
from slotseg.methods.instance.training.sample_selection import subsample_list
from slotseg.methods.instance.training.supervision import (
    AnnotatedImage,
)
from slotseg.postprocess.classifier import (
    ClassExamples,
    Classifier,
    find_duplicates,
    merge_examples,
)

_MAX_MISSED_OBJECTS = 30


def embed_annotations(
    predictor: InstancePredictor,
    image: AnnotatedImage,
    prediction: Prediction,
    matched_slots: dict[int, int],
) -> dict[int, np.ndarray]:
    """Returns an embedding by annotation index: its slot's, or else one from its own mask.

    Args:
        predictor: Embeds the objects that `prediction` lacks.
        image: Its annotations, each with a mask.
        prediction: The result of `predictor` on `image`.
        matched_slots: The slot of each annotation that `prediction` has.
    """
    embeddings = {index: prediction.vectors[slot] for index, slot in matched_slots.items()}
    missed_indices = [
        index
        for index, annotation in enumerate(image.objects)
        if index not in matched_slots and not annotation.is_crowd
    ]
    roi_crops = predictor.config.roi_crops
    for index in subsample_list(missed_indices, _MAX_MISSED_OBJECTS):
        mask = coco_mask.decode(image.objects[index].rle) > 0
        embeddings[index] = embed_mask(predictor.model, roi_crops, image.pixels, mask)
    return embeddings


def fit_classifier(
    parent: Classifier | None, class_names: list[str], examples: ClassExamples
) -> Classifier:
    """Fits a classifier in which the classes of `parent` keep their ids and examples."""
    names = [*(parent.names if parent else ()), *class_names, *filter(None, examples.names)]
    if parent:
        examples = merge_examples(examples, parent.get_examples())
    return Classifier.fit(ClassNames(names), examples)


def split_by_exposure(
    examples: ClassExamples, classifier: Classifier | None
) -> tuple[ClassExamples, ClassExamples]:
    """Returns the examples of images that `classifier` has no example from, and the others."""
    is_seen = np.zeros(len(examples.names), bool)
    if classifier:
        image_indices = np.array(examples.image_indices)
        is_duplicate = find_duplicates(examples.embeddings, classifier.get_examples().embeddings)
        is_seen = np.isin(image_indices, image_indices[is_duplicate])
    unseen_rows, seen_rows = np.flatnonzero(~is_seen).tolist(), np.flatnonzero(is_seen).tolist()
    return examples.select_rows(unseen_rows), examples.select_rows(seen_rows)

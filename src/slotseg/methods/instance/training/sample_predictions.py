"""Applies a model to annotated images, and scores its predictions."""

from collections.abc import Iterator

from slotseg.core.progress import track_progress
from slotseg.core.segmentation import Prediction
from slotseg.datasets.base import LabelledObject, Sample
from slotseg.evaluation.labelled import LabelScores, score_labels
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.instance.training.supervision import (
    AnnotatedImage,
)
from slotseg.postprocess.classifier import (
    Classifier,
)


def read_sample(sample: Sample) -> AnnotatedImage:
    """Returns the pixels and the validated annotations of `sample`."""
    pixels = sample.read_image()
    return AnnotatedImage(pixels, sample.list_checked_objects(pixels.shape))


def predict_samples(
    predictor: InstancePredictor, samples: list[Sample], progress_label: str
) -> Iterator[tuple[AnnotatedImage, Prediction]]:
    """Yields each of `samples` with its prediction, under a bar named `progress_label`."""
    results = predictor.predict_images(wrap_arrays(sample.read_image() for sample in samples))
    pairs = zip(samples, results, strict=True)
    for sample, (image, prediction) in track_progress(pairs, progress_label, len(samples)):
        objects = sample.list_checked_objects(image.pixels.shape)
        yield AnnotatedImage(image.pixels, objects), prediction


def score_model(
    predictor: InstancePredictor, classifier: Classifier | None, samples: list[Sample]
) -> LabelScores:
    """Scores the objects that `predictor` finds and `classifier` keeps on `samples`."""

    def predict_named_objects() -> Iterator[
        tuple[list[LabelledObject], Prediction, list[str] | None]
    ]:
        for image, prediction in predict_samples(predictor, samples, "Scoring"):
            if classifier is None:
                yield image.objects, prediction, None
            else:
                names = classifier.predict_names(prediction.vectors)
                yield image.objects, classifier.drop_unclassified(prediction), names

    return score_labels(predict_named_objects()) if samples else LabelScores()

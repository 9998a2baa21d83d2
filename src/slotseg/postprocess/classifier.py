"""A few-shot object classifier: kernel ridge regression on unit embeddings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, compress
from statistics import mean
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from slotseg.core.segmentation import Prediction
from slotseg.datasets.class_names import ClassNames
from slotseg.io.listing import normalize_name
from slotseg.io.sources import subsample_indices

NO_CLASS = 0
"""The class id of a negative example, and of an object that matches no class."""

_MAX_EXAMPLES = 2000
_MIN_EXAMPLES_PER_CLASS = 20
_KERNEL_SCALE = 1.0
_RIDGE = 0.1
# Two embeddings with at least this cosine similarity are assumed to be of the same object.
_DUPLICATE_SIMILARITY = 0.998
_DUPLICATE_BONUS = 1e3
_OUTLIER_FRACTION = 0.05
_THRESHOLD_FACTOR = 0.8
_SINGLE_EXAMPLE_THRESHOLD = 0.3
_NEAR_NEIGHBOR_FACTOR = 0.9
_FOLD_COUNT = 5
_BUFFER_NAMES = (
    "embeddings",
    "labels",
    "weights",
    "min_similarities",
    "kernel_scale",
    "duplicate_similarity",
)


def get_class_key(name: str) -> str:
    """Returns the identifier by which a review refers to the class called `name`."""
    return f"name:{normalize_name(name)}"


class ClassExamples(NamedTuple):
    """Labeled embeddings to fit a `Classifier` on.

    Attributes:
        embeddings: Unit vectors of shape (examples, dim).
        names: Each example's class name, or None for a negative example.
        image_indices: Each example's image. Cross-validation splits by image.
        is_required: Whether each example is exempt from the per-class subsampling.
    """

    embeddings: np.ndarray
    names: Sequence[str | None]
    image_indices: Sequence[int]
    is_required: Sequence[bool]

    @classmethod
    def from_image(
        cls, image_index: int, embeddings: ArrayLike, names: Sequence[str | None]
    ) -> Self:
        """Builds the examples of one image from `embeddings` of shape (len(names), dim)."""
        return cls(np.array(embeddings), names, [image_index] * len(names), [False] * len(names))

    def select_rows(self, rows: Sequence[int]) -> "ClassExamples":
        """Returns the examples at the indices `rows`."""
        return ClassExamples(
            self.embeddings[list(rows)],
            [self.names[row] for row in rows],
            [self.image_indices[row] for row in rows],
            [self.is_required[row] for row in rows],
        )

    def has_near_neighbor(self, embeddings: np.ndarray) -> np.ndarray:
        """Tests whether objects are about as near to an example as examples are to each other.

        Args:
            embeddings: Unit vectors of shape (objects, dim).

        Returns:
            Booleans of shape (objects,).
        """
        references = self.embeddings[subsample_indices(len(self.embeddings), _MAX_EXAMPLES)]
        neighbor_similarities = (references @ references.T - 2 * np.eye(len(references))).max(1)
        threshold = _NEAR_NEIGHBOR_FACTOR * np.quantile(neighbor_similarities, _OUTLIER_FRACTION)
        return (embeddings @ references.T).max(1) >= threshold


class Classifier(nn.Module):
    """A `ClassModel` with named classes, which can also reject an object.

    Attributes:
        names: The class names in id order. Ids count from 1.
        embeddings: The stored examples, of shape (examples, dim).
        labels: Their class ids, of shape (examples,).
        weights: The dual coefficients, of shape (examples, classes + 1).
        min_similarities: For each class id, the cosine similarity that an object must have with
            an example of that class.
        kernel_scale: The kernel is `exp(kernel_scale * (cosine - 1))`.
        duplicate_similarity: An object this similar to an example gets that example's label.
    """

    embeddings: Tensor
    labels: Tensor
    weights: Tensor
    min_similarities: Tensor
    kernel_scale: Tensor
    duplicate_similarity: Tensor

    def __init__(self, names: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = list(names)
        for name in _BUFFER_NAMES:
            self.register_buffer(name, tensors[name])

    @classmethod
    def fit(cls, names: ClassNames, examples: ClassExamples) -> Self:
        """Fits a classifier on a class-balanced subsample of `examples`.

        Args:
            names: The class names in id order. It gains any name that only `examples` has.
            examples: At least one example.
        """
        embeddings, labels, image_indices = _subsample_examples(names, examples)
        similarities = embeddings @ embeddings.T
        targets = F.one_hot(labels, len(names) + 1).float()
        weights = torch.linalg.solve(_compute_regularized_gram(similarities, labels), targets)
        # Each example's nearest neighbor of its class, preferably in another image.
        is_excluded = (labels[:, None] != labels) | (similarities >= _DUPLICATE_SIMILARITY)
        within_class = similarities.masked_fill(is_excluded, -1)
        cross_image = within_class.masked_fill(image_indices[:, None] == image_indices, -1).amax(1)
        nearest = torch.where(cross_image > -1, cross_image, within_class.amax(1))
        thresholds = [
            _compute_class_threshold(nearest[labels == label]) for label in range(len(names) + 1)
        ]
        tensors = {
            "embeddings": embeddings,
            "labels": labels,
            "weights": weights,
            "min_similarities": torch.tensor(thresholds),
            "kernel_scale": torch.tensor(_KERNEL_SCALE),
            "duplicate_similarity": torch.tensor(_DUPLICATE_SIMILARITY),
        }
        return cls(names, tensors)

    def forward(self, embeddings: Tensor, allow_rejection: bool = True) -> Tensor:
        """Classifies unit `embeddings` of shape (..., dim).

        Args:
            embeddings: The objects to classify.
            allow_rejection: Whether an object may get `NO_CLASS`.

        Returns:
            Class ids of shape (...).
        """
        class_ids = torch.arange(len(self.min_similarities))
        similarities = embeddings @ self.embeddings.T
        membership = self.labels[:, None] == class_ids
        scores = _apply_kernel(similarities, self.kernel_scale) @ self.weights
        max_similarities, nearest_rows = similarities.max(-1)
        is_duplicate = max_similarities >= self.duplicate_similarity
        scores = scores + is_duplicate[..., None] * _DUPLICATE_BONUS * membership[nearest_rows]
        is_candidate = membership.any(0) & (class_ids >= (NO_CLASS if allow_rejection else 1))
        labels = torch.where(is_candidate, scores, -1e9).argmax(-1)
        if not allow_rejection:
            return labels
        within_class = torch.where(self.labels == labels[..., None], similarities, -1).amax(-1)
        return labels * (within_class >= self.min_similarities[labels])

    @cached_property
    def centroids(self) -> np.ndarray:
        """The normalized mean example of each class, of shape (classes, dim)."""
        membership = F.one_hot(self.labels, len(self.min_similarities))[:, 1:].float()
        return F.normalize(membership.T @ self.embeddings, dim=1).numpy()

    @property
    def class_keys(self) -> list[str]:
        """An identifier for each class, derived from its name."""
        return [get_class_key(name) for name in self.names]

    def predict_ids(self, embeddings: ArrayLike, allow_rejection: bool = False) -> np.ndarray:
        """Returns a class id for each of `embeddings`, of shape (objects, dim).

        The id can be `NO_CLASS` only with `allow_rejection`.
        """
        rows = torch.tensor(np.array(embeddings, np.float32)).view(-1, self.embeddings.shape[1])
        return self(rows, allow_rejection).numpy()

    def predict_names(self, embeddings: np.ndarray) -> list[str]:
        """Returns the best class name for each of `embeddings`, of shape (objects, dim)."""
        return [self.names[class_id - 1] for class_id in self.predict_ids(embeddings)]

    def drop_unclassified(self, prediction: Prediction) -> Prediction:
        """Returns `prediction` with the objects of no class moved to slot 0, the background."""
        slot_ids = self.predict_ids(prediction.vectors, allow_rejection=True)
        slot_table = np.where(slot_ids == NO_CLASS, 0, np.arange(len(slot_ids)))
        proposal_embeddings = [proposal.vector for proposal in prediction.proposals]
        proposal_ids = self.predict_ids(proposal_embeddings, allow_rejection=True)
        return prediction._replace(
            slot_map=slot_table.astype(prediction.slot_map.dtype)[prediction.slot_map],
            proposals=list(compress(prediction.proposals, proposal_ids != NO_CLASS)),
        )

    def list_empty_classes(self) -> list[str]:
        """Returns the names of the classes that have no example, and so are never predicted."""
        return [name for label, name in enumerate(self.names, 1) if label not in self.labels]

    def compute_accuracy(self, examples: ClassExamples) -> float:
        """Returns the accuracy on `examples` in percent. A rejected negative example is correct."""
        names = [None, *map(normalize_name, self.names)]
        class_ids = self.predict_ids(examples.embeddings, allow_rejection=True)
        return 100 * mean(
            names[class_id] == (name and normalize_name(name))
            for class_id, name in zip(class_ids, examples.names, strict=True)
        )

    def rename_classes(self, new_names: Mapping[str, str | None]) -> "Classifier | None":
        """Refits the classifier with other class names.

        Args:
            new_names: Maps a current name to its new name. None turns a class's examples into
                negative examples.

        Returns:
            The new classifier, or None if no class with an example remains.
        """
        examples = self.get_examples()
        example_names = [name and new_names.get(name, name) for name in examples.names]
        if not any(example_names):
            return None
        class_names = ClassNames(filter(None, (new_names.get(name, name) for name in self.names)))
        return Classifier.fit(class_names, examples._replace(names=example_names))

    def get_examples(self) -> ClassExamples:
        """Returns the stored examples, each with a distinct negative image index."""
        names = [self.names[label - 1] if label else None for label in self.labels.tolist()]
        is_required = [name is None for name in names]
        return ClassExamples(self.embeddings.numpy(), names, range(-len(names), 0), is_required)


def cross_validate_classifier(
    examples: ClassExamples, fixed_examples: ClassExamples | None = None
) -> float | None:
    """Estimates a classifier's accuracy by 5-fold cross-validation over images.

    Args:
        examples: The examples to split into folds.
        fixed_examples: Examples that every fold is trained on, and that are never scored.

    Returns:
        The accuracy in percent, or None if no training fold of `examples` has a positive example.
    """
    folds = np.unique(examples.image_indices, return_inverse=True)[1] % _FOLD_COUNT
    accuracies, fold_sizes = [], []
    for fold in np.unique(folds):
        training = examples.select_rows(np.flatnonzero(folds != fold).tolist())
        if fixed_examples and fixed_examples.names:
            training = concatenate_examples([training, fixed_examples])
        if not any(training.names):
            continue
        rows = np.flatnonzero(folds == fold)
        held_out = examples.select_rows(rows[subsample_indices(len(rows), _MAX_EXAMPLES)].tolist())
        classifier = Classifier.fit(ClassNames(filter(None, training.names)), training)
        accuracies.append(classifier.compute_accuracy(held_out))
        fold_sizes.append(len(rows))
    return float(np.average(accuracies, weights=fold_sizes)) if accuracies else None


def concatenate_examples(batches: Sequence[ClassExamples]) -> ClassExamples:
    """Concatenates `batches`, at least one of which is not empty."""
    batches = [batch for batch in batches if len(batch.names)]
    return ClassExamples(
        np.concatenate([batch.embeddings for batch in batches]),
        list(chain.from_iterable(batch.names for batch in batches)),
        list(chain.from_iterable(batch.image_indices for batch in batches)),
        list(chain.from_iterable(batch.is_required for batch in batches)),
    )


def merge_examples(new: ClassExamples, old: ClassExamples) -> ClassExamples:
    """Concatenates `new` and `old`. An object that is in both keeps only its label in `new`."""
    is_superseded = find_duplicates(old.embeddings, new.embeddings)
    return concatenate_examples([new, old.select_rows(np.flatnonzero(~is_superseded).tolist())])


def find_duplicates(embeddings: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Returns whether each row of `embeddings` shows the same object as a row of `references`."""
    queries = F.normalize(torch.tensor(embeddings, dtype=torch.float32), dim=1)
    is_duplicate = torch.zeros(len(queries), dtype=torch.bool)
    for start in range(0, len(references), _MAX_EXAMPLES):
        batch = torch.tensor(references[start : start + _MAX_EXAMPLES], dtype=torch.float32)
        is_duplicate |= (queries @ F.normalize(batch, dim=1).T).amax(1) >= _DUPLICATE_SIMILARITY
    return is_duplicate.numpy()


def _apply_kernel(similarities: Tensor, scale: Tensor | float) -> Tensor:
    return (scale * (similarities - 1)).exp()


def _compute_regularized_gram(similarities: Tensor, labels: Tensor) -> Tensor:
    """Regularizes frequent classes more strongly, so that they do not dominate rare ones."""
    class_sizes = labels.bincount()[labels].float()
    ridge = _RIDGE * (class_sizes / class_sizes.min()).sqrt().diag()
    return _apply_kernel(similarities, _KERNEL_SCALE) + ridge


def _compute_class_threshold(neighbor_similarities: Tensor) -> float:
    """Computes a rejection threshold. A similarity of -1 marks an example with no neighbor."""
    valid = neighbor_similarities[neighbor_similarities > -1]
    if len(valid) == 0:
        return _SINGLE_EXAMPLE_THRESHOLD
    return _THRESHOLD_FACTOR * float(valid.quantile(_OUTLIER_FRACTION))


def _subsample_examples(
    names: ClassNames, examples: ClassExamples
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the unit embeddings, class ids and image indices of a class-balanced subsample."""
    labels = np.array([names.get_or_add_id(name) if name else NO_CLASS for name in examples.names])
    groups = defaultdict(list)
    for row, group_key in enumerate(zip(labels.tolist(), examples.is_required, strict=True)):
        groups[group_key].append(row)
    max_per_group = max(_MIN_EXAMPLES_PER_CLASS, _MAX_EXAMPLES // len(groups))
    rows = []
    for (_, is_required), group_rows in groups.items():
        limit = _MAX_EXAMPLES if is_required else max_per_group
        rows += [group_rows[index] for index in subsample_indices(len(group_rows), limit)]
    embeddings = F.normalize(torch.tensor(examples.embeddings[rows], dtype=torch.float32), dim=1)
    return embeddings, torch.tensor(labels[rows]), torch.tensor(examples.image_indices)[rows]

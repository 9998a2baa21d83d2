"""Stores a run's classifier or clusters, so that its class ids hold on new images."""

import torch

from slotseg.core.errors import SlotsegError
from slotseg.postprocess.class_assignment import ClusterModel
from slotseg.postprocess.classifier import Classifier
from slotseg.runs.records import Record
from slotseg.runs.run import Run

_CLASS_NAMES = Record("classes", list[str])
_CLASSIFIER_TENSORS = "classes"
_CLUSTER_TENSORS = "clusters"


def load_classifier(run: Run) -> Classifier | None:
    """Returns the classifier of `run`, or None if it was not fine-tuned.

    Raises:
        SlotsegError: The class names or the tensors are missing or corrupt.
    """
    tensors = run.read_tensors(_CLASSIFIER_TENSORS)
    if tensors is not None:
        return Classifier(run.require_record(_CLASS_NAMES), tensors)
    if run.read_record(_CLASS_NAMES) is not None:
        raise SlotsegError(
            f"{run.directory} has class names, but records/{_CLASSIFIER_TENSORS}.safetensors is "
            "missing. Restore that file, or train the run again."
        )
    return None


def save_classifier(run: Run, classifier: Classifier) -> None:
    """Stores `classifier` in `run`."""
    run.save_record(_CLASS_NAMES, classifier.names)
    run.save_tensors(_CLASSIFIER_TENSORS, classifier.state_dict())


def load_cluster_model(run: Run) -> ClusterModel | None:
    """Returns the clusters that `discover` stored in `run`, or None.

    Raises:
        SlotsegError: Their file is missing or corrupt.
    """
    tensors = run.read_tensors(_CLUSTER_TENSORS)
    if tensors is None:
        return None
    return ClusterModel(**{name: tensor.numpy() for name, tensor in tensors.items()})


def save_cluster_model(run: Run, cluster_model: ClusterModel) -> None:
    """Stores `cluster_model` in `run`."""
    tensors = {name: torch.tensor(array) for name, array in cluster_model._asdict().items()}
    run.save_tensors(_CLUSTER_TENSORS, tensors)

"""Class models stored in runs."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from slotseg import SlotsegError
from slotseg.api.methods import load_recipe
from slotseg.datasets.class_names import ClassNames
from slotseg.methods.class_models import load_classifier, load_cluster_model, save_classifier
from slotseg.postprocess.classifier import ClassExamples, Classifier
from slotseg.runs.run import Run
from tests.helpers.embeddings import sample_embeddings

EMBEDDINGS = sample_embeddings([0, 0, 1, 1])


def fit_classifier():
    return Classifier.fit(ClassNames("ab"), ClassExamples.from_image(0, EMBEDDINGS, list("aabb")))


def write_current_run(directory):
    run = Run(directory)
    run.start(load_recipe("adapt"), "data")
    save_classifier(run, fit_classifier())


def write_format_1_run(directory):
    header = {"format": 1, "data": "data", "settings": {"task": "other"}}
    (directory / "records").mkdir()
    (directory / "config.json").write_text(json.dumps(header))
    (directory / "records/classes.json").write_text('["a", "b"]')
    # The tensors in the order of `Classifier`'s buffers.
    old_keys = "vectors", "labels", "weights", "reaches", "sharpness", "same"
    tensors = [tensor.contiguous() for tensor in fit_classifier().state_dict().values()]
    save_file(dict(zip(old_keys, tensors, strict=True)), directory / "records/classes.safetensors")
    clusters = {"centres": torch.tensor(EMBEDDINGS[[2, 0]]), "reaches": torch.tensor([0.5, 0.25])}
    save_file(clusters, directory / "records/kinds.safetensors")


def test_format_1_class_models_are_migrated(tmp_path):
    write_format_1_run(tmp_path)
    assert load_classifier(Run(tmp_path)).predict_names(EMBEDDINGS) == list("aabb")
    cluster_model = load_cluster_model(Run(tmp_path))
    assert cluster_model.predict_ids(EMBEDDINGS).tolist() == [2, 2, 1, 1]
    assert np.array_equal(cluster_model.min_similarities, [0.5, 0.25])


@pytest.mark.parametrize("write_run", [write_current_run, write_format_1_run])
@pytest.mark.parametrize("file_name", ["classes.json", "classes.safetensors"])
def test_a_missing_class_file_is_named(write_run, file_name, tmp_path):
    write_run(tmp_path)
    (tmp_path / "records" / file_name).unlink()
    with pytest.raises(SlotsegError, match=f"{file_name}.* missing"):
        load_classifier(Run(tmp_path))

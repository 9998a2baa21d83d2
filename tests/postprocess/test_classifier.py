"""The few-shot classifier."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from slotseg.datasets.class_names import ClassNames
from slotseg.postprocess.classifier import ClassExamples, Classifier, merge_examples
from tests.helpers.embeddings import sample_embeddings


def build_examples(embeddings, names):
    return ClassExamples(embeddings, names, range(len(names)), [not name for name in names])


@pytest.mark.parametrize("seed", range(3))
def test_predictions_equal_scikit_learn_kernel_ridge(seed):
    axes = np.arange(24) % 4
    embeddings = sample_embeddings(axes, seed, noise=0.3)
    queries = sample_embeddings(np.arange(300) % 4, seed=9, noise=0.3)
    oracle = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(embeddings, np.eye(4)[axes])
    examples = build_examples(embeddings, ["abcd"[axis] for axis in axes])
    class_ids = Classifier.fit(ClassNames("abcd"), examples).predict_ids(queries)
    assert class_ids.tolist() == (oracle.predict(queries).argmax(1) + 1).tolist()


def test_outliers_and_negative_examples_are_rejected():
    embeddings = sample_embeddings([0] * 50 + [1] * 3 + [0])
    examples = build_examples(embeddings, ["a"] * 50 + ["b"] * 3 + [None])
    classifier = Classifier.fit(ClassNames("ab"), examples)
    queries = sample_embeddings([0, 1, 5], seed=1)
    assert classifier.predict_ids(queries, allow_rejection=True).tolist() == [1, 2, 0]
    class_ids = classifier.predict_ids(embeddings.astype(np.float16), allow_rejection=True)
    assert class_ids.tolist() == [1] * 50 + [2] * 3 + [0]


@pytest.mark.parametrize(("new_name", "expected_id"), [(None, 0), ("b", 2)])
def test_the_later_label_of_an_object_replaces_the_earlier_one(new_name, expected_id):
    embeddings = sample_embeddings([0] * 6 + [1] * 6)
    old = Classifier.fit(ClassNames("ab"), build_examples(embeddings, ["a"] * 6 + ["b"] * 6))
    new = build_examples(embeddings[:2].astype(np.float16), [new_name, "a"])
    classifier = Classifier.fit(ClassNames("ab"), merge_examples(new, old.get_examples()))
    assert len(classifier.labels) == 12
    class_ids = classifier.predict_ids(embeddings, allow_rejection=True)
    assert class_ids.tolist() == [expected_id] + [1] * 5 + [2] * 6

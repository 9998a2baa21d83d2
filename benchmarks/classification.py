"""Few-shot classification accuracy on a COCO data set, from five examples of each class.

python benchmarks/classification.py COCO

Classes with at least ten objects are included. The examples are drawn at random, five times.
"""

import argparse
from collections import Counter

import numpy as np
from pycocotools import mask as rle

from slotseg.core.concurrency import map_in_threads
from slotseg.core.hardware import select_hardware
from slotseg.datasets import open_dataset
from slotseg.datasets.class_names import ClassNames
from slotseg.methods.instance.embeddings import embed_mask
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.recipes import CLASSIFICATION_CROPS, build_shipped_config
from slotseg.postprocess.classifier import ClassExamples, Classifier
from slotseg.reporting.tables import Table

MIN_OBJECTS_PER_CLASS = 10
EXAMPLES_PER_CLASS = 5
TRIAL_COUNT = 5
MIN_AREAS = {"All": 0, "From 32 x 32 px": 32**2}


def embed_objects(samples):
    """Returns the objects of the frequent classes as `ClassExamples`, and their areas."""
    model = InstanceModel.from_run(SHIPPED_RUN, build_shipped_config().model, select_hardware())
    class_sizes = Counter(
        annotation.name
        for sample in samples
        for annotation in sample.list_objects()
        if not annotation.is_crowd
    )

    def embed_sample(sample):
        pixels = sample.read_image()
        rows = []
        for annotation in sample.list_objects():
            if class_sizes[annotation.name] >= MIN_OBJECTS_PER_CLASS and not annotation.is_crowd:
                mask = rle.decode(annotation.rle) > 0
                embedding = embed_mask(model, CLASSIFICATION_CROPS, pixels, mask)
                rows.append((embedding, annotation.name, rle.area(annotation.rle), sample.id))
        return rows

    rows = [row for batch in map_in_threads(embed_sample, samples, lambda _: 0) for row in batch]
    embeddings, names, areas, image_ids = map(np.array, zip(*rows, strict=True))
    return ClassExamples(embeddings, names.tolist(), image_ids.tolist(), [False] * len(rows)), areas


def run_trial(objects, class_rows, seed):
    """Returns the accuracy without and with rejection, for one random draw of examples."""
    shuffled = list(map(np.random.default_rng(seed).permutation, class_rows))
    training = objects.select_rows([row for rows in shuffled for row in rows[:EXAMPLES_PER_CLASS]])
    held_out = objects.select_rows([row for rows in shuffled for row in rows[EXAMPLES_PER_CLASS:]])
    classifier = Classifier.fit(ClassNames(training.names), training)
    is_correct = np.array(classifier.predict_names(held_out.embeddings)) == held_out.names
    return 100 * is_correct.mean(), classifier.compute_accuracy(held_out)


def main():
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    objects, areas = embed_objects(open_dataset(parser.parse_args().data).samples)
    names = np.array(objects.names)
    table_rows = []
    for title, min_area in MIN_AREAS.items():
        candidates = (
            np.flatnonzero((names == name) & (areas >= min_area)) for name in np.unique(names)
        )
        class_rows = [rows for rows in candidates if len(rows) >= MIN_OBJECTS_PER_CLASS]
        scores = np.array([run_trial(objects, class_rows, seed) for seed in range(TRIAL_COUNT)])
        mask_count = sum(len(rows) - EXAMPLES_PER_CLASS for rows in class_rows)
        cells = [f"{column.mean():.1f} ± {column.std():.1f}" for column in scores.T]
        table_rows.append([title, str(len(class_rows)), str(mask_count), *cells])
    header = ["Objects", "Classes", "Masks", "Accuracy", "Accuracy with rejection"]
    print(Table("", header, table_rows).to_markdown())


if __name__ == "__main__":
    main()

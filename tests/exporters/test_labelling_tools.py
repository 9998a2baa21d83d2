"""Our output goes through the converters of Label Studio and CVAT, and comes back as labels."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from label_studio_sdk.converter import Converter
from label_studio_sdk.converter.imports.coco import convert_coco_to_ls
from pycocotools import mask as rle

from slotseg.datasets import find_labelled_splits
from tests.helpers.blobs import write_blobs

DATUMARO = Path(sys.prefix) / "datumaro/bin/python"
THROUGH_DATUMARO = """
import sys, datumaro
dataset = datumaro.Dataset.import_from(sys.argv[1], "coco_instances")
dataset.export(sys.argv[2] + "/coco", "coco_instances", save_media=True)
"""


def require_same_objects(export, results, least_iou):
    samples = {sample.path.name: sample for sample in find_labelled_splits(export)[0].samples}
    for result in results:
        objects = samples[result.name].list_checked_objects(result.labels.shape)
        masks = [rle.encode(np.asfortranarray(result.labels == one.id)) for one in result.objects]
        overlaps = rle.iou([one.rle for one in objects], masks, [0] * len(masks))
        assert overlaps.shape == (3, 3) and overlaps.max(0).min() >= least_iou
        assert [objects[n].name for n in overlaps.argmax(0)] == [o.name for o in result.objects]


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_label_studio(form, segment, tmp_path):
    photos = write_blobs(tmp_path / "in", range(3))
    segment(photos, tmp_path / "out", kinds=2)
    results = segment(photos, tmp_path / "out", kinds=2, polygons=True)
    convert_coco_to_ls(
        tmp_path / "out/annotations.json",
        str(file := tmp_path / "tasks.json"),
        image_root_url=str(photos),
    )
    # The server numbers the tasks, and puts their pictures into the export.
    tasks = [task | {"id": n} for n, task in enumerate(json.loads(file.read_text()))]
    file.write_text(json.dumps(tasks))
    converter = Converter(str(tmp_path / "tasks.label_config.xml"), None, download_resources=False)
    shutil.copytree(photos, tmp_path / "export/images")
    getattr(converter, f"convert_to_{form}")(str(file), str(tmp_path / "export"), is_dir=False)
    require_same_objects(tmp_path / "export", results, 0.85)


@pytest.mark.skipif(not DATUMARO.exists(), reason="`scripts/setup dev` installs datumaro")
@pytest.mark.parametrize("polygons", [False, True])
def test_cvat(polygons, segment, tmp_path):
    photos = write_blobs(tmp_path / "task/images/default", range(3))
    results = segment(photos, tmp_path / "out", kinds=2, polygons=polygons)
    (tmp_path / "task/annotations").mkdir()
    shutil.copy(
        tmp_path / "out/annotations.json", tmp_path / "task/annotations/instances_default.json"
    )
    subprocess.run([DATUMARO, "-c", THROUGH_DATUMARO, tmp_path / "task", tmp_path], check=True)
    # It traces masks through the middle of their outermost pixels, and ours are tiny.
    require_same_objects(tmp_path / "coco", results, 0.85 if polygons else 0.5)

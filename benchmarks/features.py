"""Times feature extraction, from JPEG to features, against timm's eager fp32 forward pass.

python benchmarks/features.py PHOTOS
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import timm
import torch
import torch.nn.functional as F

from slotseg.backbones.vit import VitBackbone, VitConfig
from slotseg.core.hardware import select_hardware
from slotseg.io.sources import Source
from slotseg.methods.slots.teacher import FeatureReader

ROUND_COUNT = 3


def measure_rates(jobs: dict[str, Callable[[], None]], image_count: int) -> dict[str, float]:
    """Returns each job's best rate in images a second, over interleaved rounds."""
    rates = dict.fromkeys(jobs, 0.0)
    for _ in range(ROUND_COUNT):
        for name, run_job in jobs.items():
            start = time.perf_counter()
            run_job()
            rates[name] = max(rates[name], image_count / (time.perf_counter() - start))
    return rates


def print_agreement(teachers: dict[str, VitBackbone], source: Source) -> None:
    """Prints the mean cosine between each precision's features and those in fp32."""
    readers = {precision: FeatureReader(teacher) for precision, teacher in teachers.items()}
    image = readers["fp32"].prepare_input(next(iter(source)).pixels)
    expected = readers["fp32"].read_layers(image).float()
    for precision, reader in readers.items():
        cosine = F.cosine_similarity(reader.read_layers(image).float(), expected, dim=-1).mean()
        print(f"{precision}: mean cosine to fp32 {cosine:.4f}")


def main() -> None:
    """Prints the rate of timm and of each precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--patches", type=int, default=VitConfig().patches)
    options = parser.parse_args()
    source, hardware = Source(options.photos), select_hardware()
    config = VitConfig(patches=options.patches)
    precisions = {"fp32", hardware.precision}
    if hardware.device.type == "cpu":
        precisions.add("int8")
    teachers = {name: config.replace(precision=name).build(hardware) for name in sorted(precisions)}
    size = teachers["fp32"].compute_input_size(1, 1)[0]
    baseline = timm.create_model(config.name, pretrained=True, img_size=size)
    baseline.to(hardware.device).eval()

    @torch.inference_mode()
    def run_baseline(batch_size: int) -> None:
        for batch in torch.zeros(options.images, 3, size, size).split(batch_size):
            baseline.forward_features(batch.to(hardware.device)).cpu()

    def extract_features(teacher: VitBackbone) -> None:
        with tempfile.TemporaryDirectory() as os.environ["SLOTSEG_CACHE"]:
            images = (image.pixels for image in source.subsample(options.images))
            FeatureReader(teacher).cache_layers(images, options.images)

    jobs = {f"timm, batches of {count}": partial(run_baseline, count) for count in (1, 4)}
    for precision, teacher in teachers.items():
        jobs[f"slotseg, {precision}"] = partial(extract_features, teacher)
    rates = measure_rates(jobs, options.images)
    best_baseline = max(rate for name, rate in rates.items() if name.startswith("timm"))
    print(f"{size} px; this machine's default is {hardware.precision}")
    for name, rate in rates.items():
        print(f"{name:20} {rate:6.1f} images/s {rate / best_baseline:5.2f}x")
    print_agreement(teachers, source)


if __name__ == "__main__":
    main()

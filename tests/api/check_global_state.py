"""Uses slotseg in a fresh process, and fails if that changes any global state."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

IMAGE = Image.open(Path(__file__).parents[1] / "stored_runs/format-1/image.png").copy()
LOGGERS = "", "PIL", "huggingface_hub", "lightning_fabric", "tifffile", "timm", "torch.onnx"


def capture_global_state():
    with ThreadPoolExecutor(1) as executor:
        default_threads = executor.submit(torch.get_num_threads).result()
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
        "torch": torch.get_rng_state().tolist(),
        "threads": (torch.get_num_threads(), default_threads),
        "gradients": torch.is_grad_enabled(),
        "Pillow": Image.MAX_IMAGE_PIXELS,
        "logs": [logging.getLogger(name).level for name in LOGGERS],
    }


def segment_images(_):
    return [result.labels for result in slotseg.load()([IMAGE, IMAGE])]


torch.set_num_threads(2)
for name in LOGGERS:
    logging.getLogger(name).setLevel(logging.WARNING)
before = capture_global_state()

import slotseg.nn  # noqa: E402

slotseg.segment  # noqa: B018
with ThreadPoolExecutor(2) as executor:
    first, *others = executor.map(segment_images, range(2))
assert all(np.array_equal(first, other) for other in others)
after = capture_global_state()
assert after == before, [name for name in before if after[name] != before[name]]

"""Packages a finished run of the `shipped` recipe as the default model, with fp16 weights.

python scripts/ship.py RUN
"""

import argparse
from pathlib import Path

from slotseg.core.hardware import select_hardware
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.recipes import build_shipped_config
from slotseg.runs.run import Run


def main() -> None:
    """Replaces the packaged run with the one named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = Run(parser.parse_args().run)
    config = build_shipped_config()
    run.require_settings(config)
    model = InstanceModel.from_run(run, config.model, select_hardware("cpu"), optimize=False)
    SHIPPED_RUN.delete()
    SHIPPED_RUN.start(config, run.read_data_digest())
    SHIPPED_RUN.bind_backbone(model.backbone)
    SHIPPED_RUN.finish(model.head.half())


if __name__ == "__main__":
    main()

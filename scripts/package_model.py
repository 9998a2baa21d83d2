"""Packages a finished run of the `slots-scenes` or `video-scenes` recipe, with fp16 weights.

python scripts/package_model.py NAME RUN [--answers VQA_RUN]

VQA_RUN is a `scenes/vqa` run on the slots of the packaged model. It then answers `slotseg ask`.
"""

import argparse
from pathlib import Path

from torch import nn

from slotseg.api.methods import load_recipe
from slotseg.core.errors import SlotsegError
from slotseg.methods.model_digest import compute_model_digest
from slotseg.methods.slots.model import SlotModel
from slotseg.methods.video_prediction.config import VideoConfig
from slotseg.methods.video_prediction.training import TRAINING_CLIPS
from slotseg.methods.vqa.method import ANSWERS_STAGE
from slotseg.pretrained import PRETRAINED_DIRECTORY
from slotseg.runs.records import EVALUATION_DATA, TRAINING_IMAGES
from slotseg.runs.run import Run


def package_weights(name: str, source: Run, packaged: Run) -> None:
    """Replaces `packaged` with the weights of `source` and its records of the training data."""
    config = load_recipe(name)
    source.require_settings(config)
    source.require_finished()
    model: nn.Module
    if isinstance(config, VideoConfig):
        model, records = source.load_model(config.model.build), [TRAINING_IMAGES, TRAINING_CLIPS]
    else:
        model, records = source.load_model(lambda: SlotModel(config.model)), [TRAINING_IMAGES]
    packaged.delete()
    packaged.start(config, source.read_data_digest())
    for record in records:
        packaged.save_record(record, source.require_record(record))
    packaged.finish(model.half())


def package_answers(source: Run, packaged: Run) -> None:
    """Adds the vqa run `source` to `packaged`, without its copy of the slot model.

    Raises:
        SlotsegError: If `source` is unfinished, or reads the slots of another model.
    """
    source.require_finished()
    if compute_model_digest(source.get_stage("slots")) != compute_model_digest(packaged):
        raise SlotsegError(
            f"{source.directory} was not trained on the slots of {packaged.directory.name}."
        )
    stage = packaged.get_stage(ANSWERS_STAGE)
    stage.copy_from(source)
    for copied_stage in stage.list_stages():
        copied_stage.delete()
    scored_data = stage.require_record(EVALUATION_DATA)
    stage.save_record(EVALUATION_DATA, scored_data.model_copy(update={"path": None}))


def main() -> None:
    """Packages the run that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["slots-scenes", "video-scenes"])
    parser.add_argument("run", type=Path)
    parser.add_argument("--answers", type=Path)
    options = parser.parse_args()
    packaged = Run(PRETRAINED_DIRECTORY / options.name)
    package_weights(options.name, Run(options.run), packaged)
    if options.answers:
        package_answers(Run(options.answers), packaged)


if __name__ == "__main__":
    main()

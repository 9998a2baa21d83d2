"""The instance method: the shipped model, and the runs that are adapted from it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from slotseg.methods.base import MaskMethod
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.motion.segmenter import CameraSegmenter
from slotseg.methods.instance.recipes import build_adapt_config, build_shipped_config
from slotseg.methods.instance.segmenter import InstanceSegmenter
from slotseg.methods.instance.training.adaptation import adapt_shipped_model
from slotseg.methods.instance.training.examples import hash_training_data
from slotseg.methods.instance.training.self_training import run_self_training
from slotseg.methods.instance.training.shared_scale import SCALE_CHOICE
from slotseg.methods.model_digest import MOTION_STAGE
from slotseg.methods.training_data import TrainingData


class InstanceMethod(MaskMethod[InstanceConfig]):
    """Trains and loads one run of the instance model."""

    task = "instance"
    config_type = InstanceConfig
    recipes: ClassVar = {"adapt": build_adapt_config, "shipped": build_shipped_config}

    def train_on_images(self, data: TrainingData) -> None:
        """Runs the unfinished stages of the `shipped` or the `adapt` recipe on `data`."""
        config, run = self.config, self.run
        if run.is_started:
            run.require_settings(config)
        if run.is_finished:
            run.start(config, hash_training_data(config, data))
        elif config.training.first_labels:
            run_self_training(config, run, data, self.hardware)
        else:
            adapt_shipped_model(config, run, data, self.hardware)

    def load(self, settings: Mapping[str, Any]) -> InstanceSegmenter:
        """Loads the run for inference, with the user's `settings` applied to its config."""
        config, choice = self.config, self.run.read_record(SCALE_CHOICE)
        if choice and not config.inference.scale.typical_diameter:
            scale = config.inference.scale.replace(typical_diameter=choice.diameter)
            config = config.replace(inference=config.inference.replace(scale=scale))
        config = config.apply_overrides(settings)
        if self.run.get_stage(MOTION_STAGE).is_finished:
            return CameraSegmenter(self.run, config, self.hardware)
        return InstanceSegmenter(self.run, config, self.hardware)

"""The `adapt` recipe, which keeps the shipped weights and adds what one input calls for."""

from slotseg.core.hardware import Hardware
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN, InstanceModel
from slotseg.methods.instance.motion.cameras import train_motion_detector
from slotseg.methods.instance.recipes import build_adapt_config
from slotseg.methods.instance.training.examples import (
    hash_training_data,
)
from slotseg.methods.instance.training.shared_scale import (
    SCALE_CHOICE,
    ScaleChoice,
    estimate_shared_diameter,
)
from slotseg.methods.model_digest import MOTION_STAGE
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run


def adapt_shipped_model(
    config: InstanceConfig, run: Run, data: TrainingData, hardware: Hardware
) -> None:
    """Copies the shipped weights, with a motion detector for clips or a scale for still images.

    Args:
        config: Only its `model` and `training` sections influence the run.
        run: The unfinished run.
        data: The unlabelled images.
        hardware: The device and precision.
    """
    # The model is loaded first, so that bad settings leave no run behind.
    model = InstanceModel.from_run(SHIPPED_RUN, config.model, hardware)
    run.start(config, hash_training_data(config, data))
    run.bind_backbone(model.backbone)
    train_motion_detector(config, run, data.source, model, hardware)
    if not run.get_stage(MOTION_STAGE).is_finished:
        diameter = None
        if not data.source.has_clips:
            # The run's own `inference` section may change later, so it must not decide a record.
            inference = build_adapt_config().inference
            diameter = estimate_shared_diameter(model, inference, data, config.training.max_images)
        run.save_record(SCALE_CHOICE, ScaleChoice(diameter=diameter))
    run.copy_weights_from(SHIPPED_RUN)

"""The config's defaults, its rounds, and its migration from format 1."""

from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import SHIPPED_RUN
from slotseg.methods.instance.recipes import build_shipped_config
from slotseg.methods.instance.tiling import TileLevel
from slotseg.runs.migrations import migrate_recipe

FORMAT_1_SCHEDULE = {"steps": 5, "batch_size": 2, "learning_rate": 0.001}


def test_the_packaged_run_has_the_recipes_settings_and_fits_ten_megabytes():
    assert SHIPPED_RUN.read_config(InstanceConfig) == InstanceConfig.parse(
        build_shipped_config().model_dump(mode="json")
    )
    files = [path for path in SHIPPED_RUN.directory.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 10**7


def test_class_defaults_are_the_shipped_models_values():
    shipped, defaults = SHIPPED_RUN.read_config(InstanceConfig), InstanceConfig()
    assert (shipped.model, shipped.inference) == (defaults.model, defaults.inference)


def test_early_rounds_override_the_last_round():
    rounds = [build_shipped_config().resolve_round(number) for number in (1, 2, 3, 4)]
    assert [config.training.train.steps for config in rounds] == [600, 600, 500, 1800]
    assert [config.model.head.auxiliary_heads for config in rounds] == [False, False, True, True]


def test_migration_fills_in_the_defaults_of_format_1():
    config = InstanceConfig.parse(migrate_recipe({"task": "finder", "train": FORMAT_1_SCHEDULE}))
    assert not config.model.head.auxiliary_heads
    assert config.inference.grouping.calibration == (1, 0)
    assert config.inference.scale.levels == ()
    assert config.training.max_images is None


def test_migration_pairs_scales_with_thresholds_and_converts_early_rounds():
    settings = {
        "task": "finder",
        "scale": {"zooms": [2, 3], "least_small": [0.2]},
        "labels": {"zooms": [2.5]},
        "grouping": {"too_alike": 0.3},
        "rounds": 2,
        "early_rounds": [{"piles": 0.7, "grouping": {"cut_off": 0.5}, "train.steps": 9}],
        "train": FORMAT_1_SCHEDULE,
    }
    config = InstanceConfig.parse(migrate_recipe(settings))
    assert config.inference.scale.levels == (
        TileLevel(scale=2, min_small_probability=0.2),
        TileLevel(scale=3, min_small_probability=0),
    )
    labelling = config.training.labels.inference
    assert labelling.scale.levels == (TileLevel(scale=2.5),)
    assert labelling.grouping.nms_iou_threshold == 0.3
    first_round = config.resolve_round(1).training
    assert (first_round.synthetic_fraction, first_round.train.steps) == (0.7, 9)
    assert first_round.labels.inference.grouping.truncation_penalty == 0.5

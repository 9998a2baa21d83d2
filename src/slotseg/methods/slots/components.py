"""The registry of encoders, groupings, decoders and priors.

A config selects a component by its `kind`, which is only ever a key into this registry. A stored
run therefore cannot name code to import.
"""

from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import entry_points, packages_distributions
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator, SerializeAsAny

from slotseg.core.config import Config
from slotseg.core.errors import SlotsegError
from slotseg.layers.slot_attention import GroupingConfig, SlotAttentionConfig
from slotseg.methods.slots.decoders.base import DecoderConfig, NoDecoderConfig
from slotseg.methods.slots.decoders.diffusion import DiffusionDecoderConfig
from slotseg.methods.slots.decoders.features import FeatureDecoderConfig
from slotseg.methods.slots.decoders.mixture import MixtureDecoderConfig
from slotseg.methods.slots.decoders.transformer import TransformerDecoderConfig
from slotseg.methods.slots.encoders.adapter import AdapterConfig
from slotseg.methods.slots.encoders.base import EncoderConfig
from slotseg.methods.slots.encoders.resnet import ResNetEncoderConfig
from slotseg.methods.slots.encoders.vit import VitEncoderConfig
from slotseg.methods.slots.priors.base import NoPriorConfig, PriorConfig
from slotseg.methods.slots.priors.centred import CentredPriorConfig
from slotseg.methods.slots.priors.threshold import ThresholdPriorConfig
from slotseg.methods.slots.seeded_slots import SeededSlotsConfig

ENTRY_POINT_GROUP = "slotseg.components"

_BASE_CLASSES: dict[str, type[Config]] = {
    "encoder": EncoderConfig,
    "grouping": GroupingConfig,
    "decoder": DecoderConfig,
    "prior": PriorConfig,
}
_BUILT_IN_COMPONENTS: tuple[type[Config], ...] = (
    AdapterConfig,
    ResNetEncoderConfig,
    VitEncoderConfig,
    SeededSlotsConfig,
    SlotAttentionConfig,
    NoDecoderConfig,
    FeatureDecoderConfig,
    MixtureDecoderConfig,
    TransformerDecoderConfig,
    DiffusionDecoderConfig,
    NoPriorConfig,
    ThresholdPriorConfig,
    CentredPriorConfig,
)
_registry: dict[str, dict[str, type[Config]]] = {role: {} for role in _BASE_CLASSES}


def register_component[ConfigClass: type[Config]](config_class: ConfigClass) -> ConfigClass:
    """Makes an encoder, grouping, decoder or prior selectable by its `kind`.

    It can be used as a class decorator. Registering a class of the same name and module again, as
    a notebook cell does when it is rerun, replaces the earlier class.

    Args:
        config_class: A subclass of `slotseg.nn`'s `EncoderConfig`, `GroupingConfig`,
            `DecoderConfig` or `PriorConfig`, with a field such as
            `kind: Literal["mine"] = "mine"`.

    Returns:
        `config_class`.

    Raises:
        SlotsegError: If `config_class` has another base or no literal `kind`, or if another class
            has that `kind`.
    """
    role = _get_role(config_class)
    model_class: type[Config] = config_class
    annotation = model_class.model_fields["kind"].annotation
    if get_origin(annotation) is not Literal:
        raise SlotsegError(
            f"config_class={config_class.__name__} needs a field such as "
            'kind: Literal["mine"] = "mine".'
        )
    for kind in get_args(annotation):
        existing = _registry[role].get(kind, config_class)
        if _get_qualified_name(existing) != _get_qualified_name(config_class):
            raise SlotsegError(
                f"config_class={config_class.__name__} has kind={kind!r}, which is already the "
                f"{role} {_get_qualified_name(existing)}. Choose another kind."
            )
        _registry[role][kind] = config_class
    return config_class


def list_components() -> dict[str, dict[str, type[Config]]]:
    """Returns the config class of each registered kind, by role, installed plug-ins included."""
    _load_plugins()
    return {role: dict(kinds) for role, kinds in _registry.items()}


def find_provider(config: Config) -> str | None:
    """Returns the distribution or module that defines a component, or None for a built-in one."""
    package = type(config).__module__.partition(".")[0]
    if package == "slotseg":
        return None
    return packages_distributions().get(package, [package])[0]


def _get_role(config_class: object) -> str:
    for role, base_class in _BASE_CLASSES.items():
        if isinstance(config_class, type) and issubclass(config_class, base_class):
            return role
    names = ", ".join(base_class.__name__ for base_class in _BASE_CLASSES.values())
    raise SlotsegError(f"config_class={config_class!r} must subclass one of slotseg.nn's {names}.")


def _get_qualified_name(config_class: type) -> str:
    return f"{config_class.__module__}.{config_class.__qualname__}"


@cache
def _load_plugins() -> None:
    """Loads every entry point of the group, whatever kind was requested."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            config_class = entry_point.load()
        # A plug-in's import can raise anything.
        except Exception as error:
            raise SlotsegError(
                f"The plug-in {entry_point.value} cannot be imported ({type(error).__name__}: "
                f"{error}). Repair or uninstall its package."
            ) from error
        register_component(config_class)


def _parse_component(role: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    kind = value.get("kind")
    if not isinstance(kind, str) or kind not in _registry[role]:
        known_kinds = list(list_components()[role])
        if kind not in known_kinds:
            raise ValueError(
                f"kind={kind!r} is no known {role}; use one of {', '.join(known_kinds)}, or "
                "install or register the plug-in that provides it"
            )
    return _registry[role][str(kind)].model_validate(value)


def _build_parser(role: str) -> BeforeValidator:
    return BeforeValidator(partial(_parse_component, role))


AnyEncoderConfig = Annotated[SerializeAsAny[EncoderConfig], _build_parser("encoder")]
AnyGroupingConfig = Annotated[SerializeAsAny[GroupingConfig], _build_parser("grouping")]
AnyDecoderConfig = Annotated[SerializeAsAny[DecoderConfig], _build_parser("decoder")]
AnyPriorConfig = Annotated[SerializeAsAny[PriorConfig], _build_parser("prior")]

for _config_class in _BUILT_IN_COMPONENTS:
    register_component(_config_class)

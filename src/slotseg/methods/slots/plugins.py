"""Records which outside packages a run needs, and names those that are missing."""

from slotseg.core.errors import SlotsegError
from slotseg.methods.slots.components import find_provider, list_components
from slotseg.methods.slots.config import SlotsConfig
from slotseg.runs.records import Record
from slotseg.runs.run import Run

PLUGINS = Record("plugins", list[tuple[str, str, str]])
"""The role, kind and provider of each outside component. A provider is only ever printed."""


def record_plugins(run: Run, config: SlotsConfig) -> None:
    """Stores in `run` the providers of the outside components of `config`, if it has any."""
    components = {
        "encoder": config.model.encoder,
        "grouping": config.model.grouping,
        "decoder": config.model.decoder,
        "prior": config.training.prior,
    }
    plugins = []
    for role, component in components.items():
        provider = find_provider(component)
        if provider is not None:
            plugins.append((role, component.model_dump()["kind"], provider))
    if plugins and run.read_record(PLUGINS) is None:
        run.save_record(PLUGINS, plugins)


def require_plugins(run: Run) -> None:
    """Checks that every outside component of `run` is registered.

    Raises:
        SlotsegError: If one is not. The message names the package that provided it.
    """
    for role, kind, provider in run.read_record(PLUGINS) or []:
        if kind not in list_components().get(role, {}):
            raise SlotsegError(
                f"{run.directory} needs the {role} {kind!r} from {provider!r}. Install that "
                "package, or pass the class to slotseg.register_component before loading the run."
            )

"""Downloads from the Hugging Face hub, at pinned revisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from slotseg.core.errors import SlotsegError, summarize_exception
from slotseg.core.progress import log_message, suppress_library_logs

TIMM_WEIGHTS_NAME = "model.safetensors"

_DOWNLOAD_ATTEMPTS = 2


class PinnedRepository(NamedTuple):
    """A hub repository that a recipe uses.

    Attributes:
        revision: The commit hash that is downloaded.
        megabytes: The size of its weights file.
    """

    revision: str
    megabytes: int


PINNED_REPOSITORIES = {
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": PinnedRepository(
        "c04b5193082a8d5b0c4856c7937384a48136c5de", megabytes=88
    ),
    "timm/vgg16.tv_in1k": PinnedRepository(
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", megabytes=553
    ),
    "stabilityai/sd-vae-ft-mse": PinnedRepository(
        "31f26fdeee1355a5c34592e401dd41e45d25a493", megabytes=335
    ),
}
"""Runs refuse other backbone weights than they were trained on, so these must never change."""


_recorded_downloads = ContextVar[dict[str, int | None] | None]("downloads", default=None)


@contextmanager
def record_downloads() -> Iterator[dict[str, int | None]]:
    """Marks a dry run, and yields the megabytes of each repository that it uses, cached or not."""
    downloads: dict[str, int | None] = {}
    token = _recorded_downloads.set(downloads)
    try:
        yield downloads
    finally:
        _recorded_downloads.reset(token)


def is_recording_downloads() -> bool:
    """Returns whether this thread is inside `record_downloads`."""
    return _recorded_downloads.get() is not None


def register_download(repository: str, megabytes: int | None = None) -> None:
    """Tells `record_downloads` that `repository` is used. A pinned size replaces `megabytes`."""
    downloads, pinned = _recorded_downloads.get(), PINNED_REPOSITORIES.get(repository)
    if downloads is not None:
        downloads[repository] = pinned.megabytes if pinned else megabytes


def get_revision(repository: str) -> str | None:
    """Returns the pinned commit of `repository`, or None for its default branch."""
    pinned = PINNED_REPOSITORIES.get(repository)
    return pinned.revision if pinned else None


def find_cached_file(repository: str, file_name: str) -> Path | None:
    """Returns the local copy of `file_name` from `repository`, or None. It uses no network."""
    path = try_to_load_from_cache(repository, file_name, revision=get_revision(repository))
    return Path(path) if isinstance(path, str) else None


def download_file(repository: str, file_name: str, remedy: str) -> Path:
    """Returns the local path of a hub file, and downloads it unless it is cached.

    Args:
        repository: The hub name, such as "timm/vgg16.tv_in1k".
        file_name: The path of the file in the repository.
        remedy: A clause that tells the user how to give a local copy instead.

    Raises:
        SlotsegError: Two attempts failed. The message gives the cause.
    """
    register_download(repository)
    if cached_path := find_cached_file(repository, file_name):
        return cached_path
    pinned = PINNED_REPOSITORIES.get(repository)
    if pinned and file_name.endswith(".safetensors"):
        log_message(f"Downloading {repository} ({pinned.megabytes} MB) from huggingface.co, once.")
    for _ in range(_DOWNLOAD_ATTEMPTS):
        try:
            with suppress_library_logs("huggingface_hub"):
                revision = get_revision(repository)
                return Path(hf_hub_download(repository, file_name, revision=revision))
        # The hub's client passes on whatever its HTTP library raises.
        except Exception as error:
            cause = summarize_exception(error)
    raise SlotsegError(
        f"The weights of {repository} could not be downloaded ({cause}). Check the connection, or "
        f"fetch {file_name} from huggingface.co/{repository} and {remedy}."
    )

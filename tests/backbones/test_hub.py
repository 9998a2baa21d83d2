"""Downloads, against a mock of the hub's client."""

import pytest

from slotseg import SlotsegError
from slotseg.backbones import dinov2, hub

REPOSITORY = f"timm/{dinov2.NAME}"


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)


def test_download_asks_for_the_pinned_commit_and_retries_once(monkeypatch, tmp_path):
    revisions = []

    def fail_once(repository, file_name, revision):
        revisions.append(revision)
        if len(revisions) == 1:
            raise OverflowError("timeout value is too large")
        return str(tmp_path / file_name)

    monkeypatch.setattr(hub, "hf_hub_download", fail_once)
    assert hub.download_file(REPOSITORY, "model.safetensors", "") == tmp_path / "model.safetensors"
    assert revisions == ["c04b5193082a8d5b0c4856c7937384a48136c5de"] * 2


def test_failed_download_names_the_root_cause(monkeypatch):
    def raise_chained_error(*_, **__):
        raise FileNotFoundError("not in the cache") from ConnectionError("certificate has expired")

    monkeypatch.setattr(hub, "hf_hub_download", raise_chained_error)
    with pytest.raises(SlotsegError, match=r"\(ConnectionError: certificate has expired\).*copy"):
        hub.download_file(REPOSITORY, "model.safetensors", "give a copy")

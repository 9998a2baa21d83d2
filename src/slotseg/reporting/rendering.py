"""Renders the Jinja templates to self-contained HTML pages."""

import base64
import hashlib
import io
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from slotseg.core.files import write_atomically
from slotseg.core.progress import escape_unprintable

# Browsers do not load modules from file:// pages, so the scripts are concatenated in this order.
_SCRIPT_NAMES = (
    "dom.js",
    "review.js",
    "offline_backend.js",
    "server_backend.js",
    "objects.js",
    "class_panel.js",
    "gallery.js",
    "viewport.js",
    "viewer.js",
    "gestures.js",
    "editor.js",
    "toolbar.js",
    "main.js",
)


def render_page(template_name: str, **values: Any) -> str:
    """Returns the template `template_name` rendered with `values`, which are HTML-escaped."""
    return _create_environment().get_template(template_name).render(values)


def write_page(path: Path, template_name: str, **values: Any) -> None:
    """Renders the template `template_name` with `values`, and writes it to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(render_page(template_name, **values), encoding="utf-8")


def encode_webp(image: Image.Image) -> bytes:
    """Returns `image` as lossy WebP."""
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=75, method=0)
    return buffer.getvalue()


def encode_data_url(image: Image.Image | bytes) -> str:
    """Returns a data URL for `image`: a Pillow image, or the bytes of a WebP or SVG file."""
    content = image if isinstance(image, bytes) else encode_webp(image)
    subtype = "webp" if content.startswith(b"RIFF") else "svg+xml"
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("slotseg.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "data_url": encode_data_url,
        "printable": escape_unprintable,
        "script_hash": _hash_script,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script_directory = resources.files("slotseg.reporting") / "static"
    sources = [(script_directory / name).read_text("utf-8") for name in _SCRIPT_NAMES]
    environment.globals["script"] = "\n".join(['"use strict";', *sources])
    return environment


def _hash_script(script: str) -> str:
    """Returns the Content-Security-Policy source that allows exactly this inline script."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"

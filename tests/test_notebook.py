"""The example notebook, with its training shrunk through its parameters cell."""

import pytest

from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.settings import build_toy_settings


@pytest.mark.slow
def test_the_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(REPOSITORY_ROOT / "examples/slots.ipynb", as_version=4)
    nbformat.validate(notebook)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"])
    settings = build_toy_settings("scenes/predictive-prior")
    parameters.source += f"\nSCENE_COUNT = 10\nSETTINGS |= {settings!r}"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "color: FG-ARI" in text and "predictive: FG-ARI" in text
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert "color" in (tmp_path / "slots-notebook/comparison.html").read_text("utf-8")

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

TOUR = Path(__file__).parents[2] / "examples" / "tour.ipynb"


def test_the_tour_is_stored_without_outputs():
    notebook = nbformat.read(TOUR, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_the_tour_runs_learns_and_shows_its_videos(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling is most of the cost.
    notebook = nbformat.read(TOUR, as_version=4)
    # With no folders to search, the only kernel is this interpreter's.
    specs = KernelSpecManager(kernel_dirs=[])
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs, ip="127.0.0.1")
    resources = {"metadata": {"path": tmp_path}}
    client = NotebookClient(notebook, kernel, timeout=600, startup_timeout=300, resources=resources)
    client.execute(cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "Warning" not in text
    before, after = re.findall(r"policy caught (\d+)% of 256 balls", text)
    assert int(before) < 35
    assert int(after) > 85

    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/png" in data for data in shown) == 1
    assert sum("data:image/gif" in data.get("text/html", "") for data in shown) == 2
    assert max(len(data["text/plain"]) for data in shown) < 1500
    assert (tmp_path / "catch.gif").read_bytes().startswith(b"GIF89a")

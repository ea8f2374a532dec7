"""Where the manual's snippets run, today's and those of earlier releases."""

import sys
import types

from jaxenvs.registry import backends, ids


def fresh_notebook(tmp_path, monkeypatch, request):
    """The globals of a new `__main__` in an empty folder. What it registers ends with the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(backends, "BACKENDS", dict(backends.BACKENDS))
    request.addfinalizer(ids._entries.cache_clear)
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    return vars(notebook)

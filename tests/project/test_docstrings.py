"""Every public class, function and method says what it returns, and has an example that runs."""

import doctest
import gc
import importlib
import inspect
import re
from collections.abc import Sequence

import jax
import numpy as np
import pytest
from support.episodes import write_examples

import jaxreplay as jxr
from jaxreplay import datasets

WITH_METHODS = "Buffer", "Episodes", "Index", "Mixture", "Stateful", "Writer", "Collector"
QUICK = "Buffer", "Buffer.add", "Stateful"
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:minari",  # it asks for an author, a link and more
    "ignore::ResourceWarning",
)


def documented(module):
    for name in module.__all__:
        yield name, (value := getattr(module, name))
        for member in dir(value) if name in WITH_METHODS else ():
            found = inspect.getattr_static(value, member)
            found = found.__func__ if isinstance(found, classmethod | staticmethod) else found
            is_method = inspect.isfunction(found) or isinstance(found, property)
            if is_method and not member.startswith(("_", "tree_")) and member not in dir(Sequence):
                yield f"{name}.{member}", found


def run(name, value):
    variables = {"jax": jax, "jnp": jax.numpy, "np": np, "jxr": jxr, "datasets": datasets}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), variables, name, None, 0)
    runner, output = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    result = runner.run(test, out=output.append)
    assert result.attempted and not result.failed, "".join(output)


def assert_complete(names):
    for name, value in names.items():
        text = inspect.getdoc(value) or ""
        assert ">>> " in text, f"{name} has no example"
        says = inspect.isclass(value) or re.search(r"(?i)\breturns?\b", text.split("Examples:")[0])
        says = says or getattr(value, "__annotations__", {}).get("return", "") is None
        assert says, f"{name} does not say what it returns"


PUBLIC = dict(documented(jxr))


def test_every_public_name_is_documented():
    assert_complete(PUBLIC)
    assert len(PUBLIC) > 60


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in PUBLIC]
)
def test_its_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(name, PUBLIC[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapter", ["datasets", "flashbax", "flashbax.utils", "gymnasium", "minari", "plot"]
)
def test_an_adapters_examples(adapter, tmp_path, monkeypatch):
    needs = {"datasets": "av", "plot": "matplotlib", "flashbax": "jax", "flashbax.utils": "jax"}
    pytest.importorskip(needs.get(adapter, adapter))
    monkeypatch.chdir(tmp_path)
    if adapter in ("datasets", "minari"):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        write_examples()
    assert_complete(names := dict(documented(importlib.import_module(f"jaxreplay.{adapter}"))))
    for name, value in names.items():
        run(name, value)
    gc.collect()  # or what was left open would warn during a later test

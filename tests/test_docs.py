"""The examples in the docstrings, the README and docs/.

A page's Python blocks run in order and share a namespace. One that starts with `>>>` is a doctest.
One with the line `<!-- needs a GPU -->` above it is only compiled where there is none.
"""

import doctest
import re
import sys
import textwrap
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import pytest

import cukern as ck
from tests.support.processes import CHECKOUT

BLOCK = re.compile(r"(<!-- needs a GPU -->\s*)?^( *)```python\n(.*?)^\2```", re.M | re.S)
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
MODULES = sorted(CHECKOUT.glob("cukern/**/*.py"))
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
OPTIONAL = {"torch", "jax", "dask", "transformers"}


def containing(text, paths):
    paths = [path for path in paths if text in path.read_text()]
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(CHECKOUT)))


def skip_without_libraries(code):
    for library in OPTIONAL & set(re.findall(r"(?:import|from) (\w+)", code)):
        if not find_spec(library):
            pytest.skip(f"needs {library}")


def run_doctest(test):
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=FLAGS)
    runner.run(test, out=report.append, clear_globs=False)
    assert not runner.failures, "".join(report)


@containing("```python", PAGES)
def test_the_examples_of_a_page_run(device, path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)  # torch.compile may import it.
    text, namespace = path.read_text(), vars(module)

    for block in BLOCK.finditer(text):
        runs, code = device.is_gpu or not block[1], textwrap.dedent(block[3])
        line = text.count("\n", 0, block.start(3))
        if runs:
            skip_without_libraries(code)
        if code.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(code, {}, path.name, str(path), line)
            test.globs = namespace
            for example in test.examples:
                compile(example.source, path, "exec")
            if runs:
                run_doctest(test)
        else:
            compiled = compile("\n" * line + code, path, "exec")  # Keeps the page's line numbers.
            if runs:
                exec(compiled, namespace)

    assert len(BLOCK.findall(text)) == text.count("```python")


@containing(">>>", MODULES)
def test_the_examples_in_docstrings_run(path):
    skip_without_libraries(path.read_text())
    name = ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__")
    module = import_module(name)

    tests = doctest.DocTestFinder().find(module, extraglobs={"np": np, "ck": ck})

    assert any(test.examples for test in tests)
    for test in tests:
        run_doctest(test)


@pytest.mark.parametrize("name", ck.__all__)
def test_every_public_function_has_an_example(name):
    assert ">>>" in getattr(ck, name).__doc__

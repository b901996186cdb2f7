"""The order of the folders, and what the public names look like from outside."""

import ast
import importlib.metadata
import pickle
import re
from pathlib import Path

from support.paths import ROOT

import jaxreplay as jxr

PACKAGE = Path(jxr.__file__).parent
FOLDERS = [  # from the bottom
    ["_util"],
    ["_ops"],
    ["_ring"],
    ["_samplers", "_views", "_storage", "_goals"],
    ["_buffer"],
    ["_diagnose"],
    ["_offload"],
    ["_checkpoint"],
    ["_writers"],
    ["_stateful"],
    ["datasets", "flashbax", "gymnasium"],
]
LEVEL = {folder: level for level, folders in enumerate(FOLDERS) for folder in folders}


def imported(path):
    """Also within functions, and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_from_those_below_it():
    files = {path: path.relative_to(PACKAGE).parts[0] for path in PACKAGE.glob("*/**/*.py")}
    assert set(files.values()) == set(LEVEL)
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path, own in files.items()
        for name in imported(path)
        for package, folder, *_ in [[*name.split("."), None]]
        if package == "jaxreplay" and folder != own
        if own != "flashbax" or folder not in (None, "_renamed")  # it builds on the whole package
        if LEVEL.get(folder, len(FOLDERS)) >= LEVEL[own]
    ]
    assert wrong == []


def test_nothing_outside_stateful_uses_its_private_parts():
    replay = jxr.Stateful(jxr.Buffer(4), 0)
    private = {name for name in (*vars(replay), *vars(jxr.Stateful)) if re.match("_[a-z]", name)}
    exported = {f"jaxreplay._stateful.{name}" for name in jxr._stateful.__all__}
    assert "_gateway" in private
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("_stateful/*.py")):
        names = {name for name in imported(path) if name.startswith("jaxreplay._stateful")}
        assert names <= exported, path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in private:
                assert ast.unparse(node.value) == "self", f"{path} uses {ast.unparse(node)}"


def test_the_version_is_the_packages_and_has_its_changelog():
    assert importlib.metadata.version("jaxreplay") == jxr.__version__
    assert f"\n## {jxr.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_public_names_show_no_private_module():
    assert {getattr(jxr, name).__module__ for name in jxr.__all__} == {"jaxreplay"}
    buffer = jxr.Buffer(8, sampler=jxr.Prioritized(), view=jxr.NStep(2, 0.9), starts=jxr.Starts(2))
    assert b"jaxreplay._" not in pickle.dumps((buffer, jxr.Transition(*range(6)), jxr.RateLimit(1)))

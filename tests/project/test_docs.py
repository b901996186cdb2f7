"""Every Python snippet in the manual runs. Those of one page share their variables."""

import gc
import re
import subprocess
import sys

import jax
import pytest
from support.episodes import write_examples
from support.paths import ROOT

import jaxreplay as jxr

PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SNIPPETS = {name: re.findall(r"(?ms)^```python\n(.*?)^```", text) for name, text in PAGES.items()}
pytestmark = pytest.mark.filterwarnings(
    "ignore:JAXopt is no longer maintained",  # Brax imports it
    "ignore::ResourceWarning",
    "ignore::UserWarning:minari",
    "ignore::DeprecationWarning:flashbax",
)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=() if name == "README.md" else pytest.mark.slow)
        for name, snippets in SNIPPETS.items()
        if snippets
    ],
)
def test_snippets(page, tmp_path, monkeypatch):
    if page == "index.md":
        pytest.importorskip("gymnax")
        pytest.importorskip("optax")
    if page in ("vmap.md", "index.md"):  # about the compiler, or slow unless it optimizes
        subprocess.run([sys.executable, "-c", "\n".join(SNIPPETS[page])], check=True)
        return
    monkeypatch.chdir(tmp_path)
    if page == "recorded.md":
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        write_examples()
    variables = {"__name__": "page"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for number, snippet in enumerate(SNIPPETS[page], 1):
            try:
                exec(compile(snippet, f"{page}, snippet {number}", "exec"), variables)
            except ImportError as error:
                missing = error.name or getattr(error.__cause__, "name", None)
                if missing is None or missing.startswith("jax"):
                    raise
                pytest.skip(f"{missing} is not installed")
    variables.clear()
    gc.collect()  # or what a snippet left open would warn during a later test


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "envs", "lengths"),
    [('make("Pendulum-v1")', 1, [100, 200]), ('make_vec("Pendulum-v1", 2)', 2, [99, 200])],
)
def test_the_python_loop_resumes(make, envs, lengths, tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    whole = SNIPPETS["host.md"][0].replace('make("Pendulum-v1")', make)
    for snippet in whole.replace("601", "301"), whole:
        exec(snippet, variables := {})
    episodes = list(variables["replay"].episodes())
    assert sorted(len(x.reward) for x in episodes) == sorted(2 * envs * lengths)
    assert len({x.obs[0].tobytes() for x in episodes}) == len(episodes)


@pytest.mark.slow
def test_one_call_for_a_single_environment(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    page = "".join(SNIPPETS["host.md"]).replace("601", "3").replace("num_envs=4", "")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(page.replace("make_vec", "make"), variables := {})
    assert variables["buffer"].size(variables["carry"][0]) == 100


@pytest.mark.slow
def test_the_snippet_that_starts_processes(tmp_path):
    """It is no `python` block, since `spawn` needs its code in a file."""
    snippet = re.search(r"(?ms)^```py\n(.*?)^```", PAGES["actors.md"])[1]
    prelude = "import jaxreplay as jxr\nbuffer = jxr.Buffer(10_000, 2)\n"
    (script := tmp_path / "actors.py").write_text(prelude + snippet)
    assert subprocess.run([sys.executable, script], timeout=300).returncode == 0


def test_the_reference_lists_every_public_name():
    assert set(re.findall(r"(?m)^::: jaxreplay\.(\w+)$", PAGES["api.md"])) >= set(jxr.__all__)

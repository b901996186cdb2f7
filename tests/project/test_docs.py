"""Every Python snippet in the manual runs. Those of one page share their variables."""

import gc
import re
import subprocess
import sys

import jax
import numpy as np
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
        if snippets and name != "preparing.md"  # it needs data, which test_preparing.py makes
    ],
)
def test_snippets(page, tmp_path, monkeypatch):
    if page == "vmap.md":  # it is about the compiler, so that must be set as for users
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
        if page == "agents.md" and jax.device_count() >= 4:
            check_dreamer_on_a_sharded_buffer(variables["fresh_first"], variables["rollout"])
    variables.clear()
    gc.collect()  # or what a snippet left open would warn during a later test


def check_dreamer_on_a_sharded_buffer(fresh_first, rollout):
    """The first ring has lost a sequence, the second is used up, and the third is a step short."""
    view = {
        "steps": jxr.Select("obs", jxr.Sequence(65, cross_episodes=True)),
        "first": jxr.Select("latent"),
    }
    plain = jxr.Buffer(400, 4, view=view, starts=jxr.Starts(length=65))
    buffer = jxr.Sharded(plain, jax.sharding.Mesh(jax.devices()[:4], "data"))
    added, taken = np.array([140, 70, 129, 100]), np.array([0, 1, 1, 0])
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], rollout))
    state = buffer.extend(state, rollout, where=np.arange(140)[:, None] < added)
    batch, taken = fresh_first(buffer, state, jax.random.key(0), added, taken, ring_length=100)
    assert batch.data["steps"]["obs"][:2, 0].tolist() == [65, 3000]
    assert taken.tolist() == [2, 1, 1, 1] and batch.mask["steps"].all()
    assert batch.data["first"]["latent"].shape == (16, 8)


@pytest.mark.slow
def test_the_snippet_that_starts_processes(tmp_path):
    """It is no `python` block, since `spawn` needs its code in a file."""
    snippet = re.search(r"(?ms)^```py\n(.*?)^```", PAGES["actors.md"])[1]
    prelude = "import jaxreplay as jxr\nbuffer = jxr.Buffer(10_000, 2)\n"
    (script := tmp_path / "actors.py").write_text(prelude + snippet)
    assert subprocess.run([sys.executable, script], timeout=300).returncode == 0


def test_the_reference_lists_every_public_name():
    assert set(re.findall(r"(?m)^::: jaxreplay\.(\w+)$", PAGES["api.md"])) >= set(jxr.__all__)

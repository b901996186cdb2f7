"""What programs import from flashbax's modules: types, functions, the mixer and the helpers."""

import importlib
import inspect
import pickle
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import KEY, assert_close, assert_equal
from support.pairs import slow
from support.paths import ROOT

import jaxreplay.flashbax as fbx
from jaxreplay.flashbax.buffers import prioritised_trajectory_buffer as prioritised
from jaxreplay.flashbax.buffers import sum_tree, trajectory_buffer, trajectory_queue

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:flashbax", "ignore::DeprecationWarning"
)
MODULES = ["utils", *(f"buffers.{name.removeprefix('make_')}" for name in fbx.__all__)]


@pytest.fixture
def theirs():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield pytest.importorskip("flashbax")


def steps(start, stop):
    return jnp.asarray(np.arange(start, stop) + np.array([[0], [100]]), jnp.int32)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_flashbaxs_types_and_arguments(theirs, name):
    mine, its = (importlib.import_module(f"{x.__name__}.{name}") for x in (fbx, theirs))
    not_its_own = {"Array", "PRNGKey", "Numeric", "SumTreeState"}
    for member, value in vars(its).items():
        is_imported = getattr(value, "__module__", "") in ("typing", "typing_extensions")
        if re.match("[A-Z][a-z]", member) and member not in not_its_own:
            assert hasattr(mine, member) or (is_imported and not hasattr(value, "__bound__")), (
                member
            )
    for member in mine.__all__:
        if inspect.isfunction(function := getattr(its, member)):
            found = (inspect.signature(x).parameters for x in (getattr(mine, member), function))
            ours, wanted = ([(x.name, x.default) for x in each.values()] for each in found)
            assert ours == wanted


def test_names_are_found_through_any_module():
    from jaxreplay.flashbax.buffers.flat_buffer import TrajectoryBufferState
    from jaxreplay.flashbax.buffers.trajectory_buffer import BufferState

    assert TrajectoryBufferState is fbx.buffers.TrajectoryBufferState is fbx.TrajectoryBufferState
    for name in ("BufferState", "BufferSample", "QueueState", "QueueSample", "Queue"):
        assert getattr(fbx, f"Trajectory{name}")[dict]
    assert fbx.item_buffer.TrajectoryBuffer[dict, BufferState, int] and fbx.ExperiencePair[dict]
    with pytest.raises(AttributeError, match=r"has no validate_size.*make_\* factory"):
        _ = trajectory_buffer.validate_size
    with pytest.raises(AttributeError, match=r"sum_tree.get is flashbax's own.*inspect"):
        _ = sum_tree.get


def test_vault_is_flashbaxs_own(theirs, monkeypatch):
    vault = importlib.import_module("jaxreplay.flashbax.vault")
    assert vault.Vault is importlib.import_module("flashbax.vault").Vault
    assert vault.Vault is importlib.import_module("jaxreplay.flashbax.vault.vault").Vault
    monkeypatch.setitem(sys.modules, "flashbax.vault", None)
    with pytest.raises(ImportError, match="pip install flashbax"):
        importlib.reload(vault)


@pytest.mark.slow
def test_the_adapter_does_not_import_flashbax():
    code = "import sys, jaxreplay.flashbax; sys.exit('flashbax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.skipif(not shutil.which("sed"), reason="needs sed")
def test_the_manuals_command_changes_only_imports(tmp_path):
    changed = {
        "import flashbax as fbx": "import jaxreplay.flashbax as fbx",
        "  import flashbax": "  import jaxreplay.flashbax as flashbax",
        "\timport flashbax\t# as is": "\timport jaxreplay.flashbax as flashbax\t# as is",
        "from flashbax import utils": "from jaxreplay.flashbax import utils",
        "from flashbax.vault import Vault": "from jaxreplay.flashbax.vault import Vault",
        '  "import flashbax as fbx\\n",': '  "import jaxreplay.flashbax as fbx\\n",',
    }
    kept = ["import flashbax_tools as x", "# from flashbax import it", "flashbax.vault.Vault()"]
    (path := tmp_path / "agent.py").write_text("\n".join([*changed, *kept, ""]))
    command = re.search(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/migrating.md").read_text())[1]
    for _ in range(2):  # A second run changes nothing more.
        subprocess.run(command, shell=True, cwd=tmp_path, check=True)
        assert path.read_text().splitlines() == [*changed.values(), *kept]


def test_the_functions_of_a_uniform_buffer_and_a_queue():
    state = trajectory_buffer.add(trajectory_buffer.init(0, 2, 6), steps(0, 5))
    assert trajectory_buffer.can_sample(state, 5) and not trajectory_buffer.can_sample(state, 6)
    rows = trajectory_buffer.sample(state, KEY, 64, sequence_length=2, period=3).experience
    assert set(map(tuple, rows.tolist())) == {(0, 1), (3, 4), (100, 101), (103, 104)}

    state = trajectory_queue.add(trajectory_queue.init(0, 2, 6), steps(0, 5))
    assert trajectory_queue.can_add(state, 1, 6) and not trajectory_queue.can_add(state, 2, 6)
    state, sample = trajectory_queue.sample(state, 3)
    assert_equal(sample.experience, steps(0, 3))
    assert [trajectory_queue.can_sample(state, n, 6) for n in (2, 3)] == [True, False]


@pytest.mark.parametrize(
    ("span", "period", "time", "length"),
    slow([(4, 1, 1, 9), (3, 2, 1, 8), (5, 3, 4, 12), (2, 4, 7, 12), (1, 2, 3, 8)]),
)
def test_the_functions_of_a_prioritised_buffer(theirs, span, period, time, length):
    """They learn the sequences' length only at each add, and the exponent at each update."""
    modules = prioritised, theirs.prioritised_trajectory_buffer
    states = [x.prioritised_init(jnp.int32(0), 2, length, period) for x in modules]

    def turn(module, state, batch, scale):
        state = module.prioritised_add(state, batch, span, period, "cpu")
        sample = module.prioritised_sample(state, KEY, 2048, span, period)
        # flashbax rounds its largest priority down, so these are whole after the exponent.
        priorities = (sample.experience[:, 0] % 3 + scale) ** 2.0
        return state, sample, module.set_priorities(state, sample.indices, priorities, 0.5, "cpu")

    turn = jax.jit(turn, static_argnums=0)
    for number in range(20):
        batch = steps(number * time, (number + 1) * time)
        both = zip(modules, states, strict=True)
        states, samples, updated = zip(*(turn(*x, batch, 1 + number) for x in both), strict=True)
        if (number + 1) * time >= span:
            rows = [map(tuple, x.experience.tolist()) for x in samples]
            chances = [x.probabilities.tolist() for x in samples]
            assert_close(*(dict(zip(*x, strict=True)) for x in zip(rows, chances, strict=True)))
            states = updated


@pytest.mark.slow
def test_items_keep_their_period_in_a_ring_that_it_does_not_divide():
    state = prioritised.prioritised_init(0, 2, 7, 3)
    for start in range(0, 12, 2):
        state = prioritised.prioritised_add(state, steps(start, start + 2), 2, 3, "cpu")
    rows = prioritised.prioritised_sample(state, KEY, 64, 2, 3).experience.tolist()
    assert set(map(tuple, rows)) == {(6, 7), (9, 10), (106, 107), (109, 110)}


def test_buffers_can_be_pickled_and_built():
    buffer = pickle.loads(pickle.dumps(fbx.make_item_buffer(1e1, 1e0, 2)))
    own = fbx.TrajectoryBuffer(
        init=buffer.init, add=buffer.add, sample=buffer.sample, can_sample=buffer.can_sample
    )
    assert own.sample(own.add(own.init(0), 7), KEY).experience.tolist() == [7, 7]
    for other in fbx.make_prioritised_flat_buffer(8, 1, 1), fbx.make_trajectory_queue(8, 1, 1, 1):
        assert pickle.loads(pickle.dumps(other)).buffer == other.buffer


def test_buffers_keep_the_released_order_of_their_fields():
    made = fbx.make_prioritised_flat_buffer(8, 1, 1), fbx.make_trajectory_queue(8, 1, 1, 1)
    for x, last in zip(made, (made[0].set_priorities, made[1].can_add), strict=True):
        assert type(x)(x.init, x.add, x.sample, x.can_sample, x.buffer, last) == x


def test_the_mixer():
    buffers = [fbx.make_item_buffer(size, 1, 8) for size in (10, 20)]
    empty = buffers[1].init(0)
    states = [buffers[0].add(buffers[0].init(0), 7), buffers[1].add(empty, 9)]
    mixer = pickle.loads(pickle.dumps(fbx.make_mixer(buffers, 7, [0.2, 0.6])))
    assert jax.jit(mixer.sample)(states, KEY).experience.tolist() == [7] * 2 + [9] * 5
    assert mixer.can_sample(tuple(states)) and not mixer.can_sample([states[0], empty])
    assert fbx.make_mixer(buffers, 17, [0, 1]).sample(states, KEY).experience.tolist() == [9] * 17
    with pytest.raises(ValueError, match="list of 2 states"):
        mixer.sample(states[0], KEY)
    with pytest.raises(ValueError, match="one proportion for each of 2"):
        fbx.make_mixer(buffers, 4, [1])
    with pytest.raises(ValueError, match="proportions must be finite"):
        fbx.make_mixer(buffers, 4, [2, -1])
    pairs = fbx.make_flat_buffer(8, 1, 8)
    with pytest.raises(ValueError, match="Buffers 0 and 1 cannot be mixed"):
        fbx.make_mixer([buffers[0], pairs], 4, [1, 1]).sample(states, KEY)


@pytest.mark.slow
def test_a_share_of_mixed_indices_goes_back_to_its_buffer():
    buffer = fbx.make_prioritised_item_buffer(4, 1, 4, priority_exponent=1)
    states = [buffer.add(buffer.init(0), item) for item in (7, 9)]
    sample = fbx.make_mixer([buffer] * 2, 4, [1, 3]).sample(states, KEY)
    state = buffer.set_priorities(states[1], sample.indices[1:], sample.experience[1:])
    assert buffer.buffer.inspect(state, sample.indices[1:])["priority"].tolist() == [9] * 3


def test_the_helpers(theirs):
    tree = {"a": jnp.zeros((2, 3)), "b": jnp.zeros((2, 4))}
    state = fbx.TrajectoryBufferState(experience=tree["a"], current_index=2, is_full=False)
    found = []
    for utils in fbx.utils, theirs.utils:
        shapes = utils.add_dim_to_args(
            lambda *x, **y: jax.tree.map(jnp.shape, (x, y)), 0, 1, 2, "x"
        )
        counts = [utils.get_timestep_count(x) for x in (state, state.replace(is_full=True))]
        found.append(
            (utils.get_tree_shape_prefix(tree), shapes(tree, tree, tree, x=tree, y=tree), counts)
        )
    assert found[0] == found[1]
    with pytest.raises(ValueError, match="agree in their first 2 axes"):
        fbx.utils.get_tree_shape_prefix(tree, 2)


@pytest.mark.parametrize("kind", ["flat", "item", "prioritised_item"])
def test_a_create_function_is_its_factory(theirs, kind):
    its, mine = (
        getattr(
            importlib.import_module(f"{x.__name__}.buffers.{kind}_buffer"), f"create_{kind}_buffer"
        )
        for x in (theirs, fbx)
    )
    assert [*inspect.signature(mine).parameters] == [*inspect.signature(its).parameters]

"""A value is stored as it was given, up to rounding, or refused. That holds on every way in."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
import jaxreplay.flashbax as fbx

BUFFER = jxr.Buffer(4)


def transition(value):
    no = np.zeros(np.shape(value), bool)
    return jxr.Transition(value, no, no, None, no, no)


def pure(example, value):
    return BUFFER.contents(BUFFER.add(BUFFER.init(example), value))[0][0]


def rewritten(example, value):
    state = BUFFER.add(BUFFER.init({"x": example}), {"x": example})
    return BUFFER.contents(BUFFER.rewrite(state, BUFFER.locate(state, 0), {"x": value}))[0]["x"][0]


def stateful(example, value):
    replay = jxr.Stateful(BUFFER, example, check=False)
    replay.add(value * 0)  # so that the next takes the quick way
    replay.add(value)
    return replay.contents()[0][1]


def by_a_writer(example, value):
    with jxr.Stateful(BUFFER, example, check=False) as replay, replay.writer(0) as writer:
        writer.add(value)
    return replay.contents()[0][0]


def as_episodes(example, value):
    replay = jxr.Stateful(BUFFER, transition(example), check=False)
    replay.add_episodes([transition(value[None])])
    return replay.contents()[0].obs[0]


def by_flashbax(example, value):
    buffer = fbx.make_item_buffer(4, 1, 1)
    return buffer.add(buffer.init(example), value).experience[0, 0]


def compiled(example, value):
    return jax.jit(pure)(example, value)


def sharded(example, value):
    if jax.__version_info__ < (0, 10, 2):
        pytest.skip("needs JAX 0.10.2")
    buffer = jxr.Sharded(jxr.Buffer(4, 1), jax.sharding.Mesh(jax.devices()[:1], "data"))
    replay = jxr.Stateful(buffer, example, check=False)
    replay.add(value[None])
    return replay.contents()[0][0, 0]


ON_THE_HOST = [stateful, by_a_writer, as_episodes]


@pytest.mark.parametrize("store", [pure, rewritten, by_flashbax, sharded, *ON_THE_HOST])
def test_values_from_the_host(store):
    assert store(np.uint8(0), np.array(255)) == 255
    for dtype, value in [
        ("uint8", 300),
        ("uint8", -1),
        ("int32", 2**40 + 5),
        ("float16", 70_000),
        ("float16", -70_000.0),
        ("float32", 1e300),
        ("bfloat16", 1e300),
        ("complex64", 1e300j),
    ]:
        with pytest.raises(ValueError, match=f"stored as {dtype}, which cannot hold"):
            store(np.zeros((), dtype), np.array(value))


def test_what_is_not_finite_and_what_rounds_may_come():
    values = np.array([np.inf, -np.inf, np.nan, 65_510, 1e-30])
    stored = pure(np.zeros(5, np.float16), values)
    np.testing.assert_array_equal(stored, [np.inf, -np.inf, np.nan, 65_504, 0])
    with pytest.raises(ValueError, match="cannot hold 70000"):
        pure(np.zeros(2, np.float16), np.array([np.nan, 70_000]))


@pytest.mark.parametrize("store", [pure, compiled, rewritten, by_flashbax, sharded])
def test_a_jax_array_is_judged_by_its_dtype(store):
    for stored, given in ("uint8", "int32"), ("uint8", "int8"), ("float16", "float32"):
        with pytest.raises(TypeError, match=rf"astype\(jnp.{stored}\)"):
            store(np.zeros((), stored), jnp.array(100, given))
    assert store(np.int16(0), jnp.uint8(200)) == 200


@pytest.mark.parametrize("store", ON_THE_HOST)
def test_a_jax_array_that_comes_to_the_host_is_judged_by_its_value(store):
    assert store(np.uint8(0), jnp.int32(255)) == 255
    with pytest.raises(ValueError, match="cannot hold 300"):
        store(np.uint8(0), jnp.int32(300))


def test_a_python_number_has_no_dtype_to_judge():
    assert compiled(np.uint8(0), 255) == pure(np.uint8(0), jnp.asarray(255)) == 255
    with pytest.raises(ValueError, match="cannot hold 300"):
        pure(np.uint8(0), jnp.asarray(300))


@pytest.mark.parametrize("name", ["terminated", "action", "where"])
def test_a_column_of_pandas_with_a_gap_is_named(name):
    pandas = pytest.importorskip("pandas")
    steps, replay = transition(np.zeros(2)), jxr.Stateful(BUFFER, transition(0.0))
    for values in [True, False], [True, None]:
        column = pandas.array(values, "boolean")
        arguments = (steps, column) if name == "where" else (steps._replace(**{name: column}),)
        for extend in replay.extend, lambda *x: BUFFER.extend(replay.state, *x):
            refused = pytest.raises(ValueError, match=f"{name} holds NaN or another missing value")
            with refused if None in values else contextlib.nullcontext():
                extend(*arguments)

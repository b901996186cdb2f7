"""`Stateful.mix`."""

import jax
import numpy as np
import pytest

import jaxreplay as jxr

BUFFER = jxr.Buffer(20, sampler=jxr.Prioritized(1.0, epsilon=0))


def member(first, count=10, buffer=BUFFER, **options):
    """Each step's frame is filled with its number."""
    numbers = first + np.arange(count)
    steps = {"number": numbers, "frame": np.uint8(numbers[:, None].repeat(2000, 1))}
    replay = jxr.Stateful(buffer, {"number": 0, "frame": np.zeros(2000, np.uint8)}, **options)
    replay.extend(steps)
    return replay


def mix(a, b, shares=(1, 3), **options):
    return jxr.Stateful.mix({"b": b, "a": a}, dict(zip("ab", shares, strict=True)), **options)


def test_rows_come_and_priorities_go_as_in_a_mixture():
    with member(0, offload=jxr.Offload(), prefetch=2) as demos:
        mixed = mix(demos, online := member(100))
        batch = jax.device_get(mixed.sample((2, 8)))
        states = {"a": online.state, "b": online.state}
        pure = jxr.Mixture({"a": BUFFER, "b": BUFFER}, {"a": 1, "b": 3})
        expected = pure.source(pure.sample(states, jax.random.key(0), (2, 8)).index)
        numbers = batch.data["number"]
        assert (mixed.source(batch.index) == expected).all() and mixed.can_sample(10)
        assert ((numbers >= 100) == np.asarray(expected)).all()
        assert (batch.data["frame"] == numbers[..., None]).all()

        mixed.update_priorities(batch.index, numbers + 2.0)
        for replay, first in (demos, 0), (online, 100):
            priority = replay.inspect(replay.locate(np.arange(10)))["priority"]
            own = first + np.arange(10)
            np.testing.assert_allclose(priority, np.where(np.isin(own, numbers), own + 2, 1), 1e-5)
            assert replay.stats().stale_updates == 0


def test_a_small_share_is_drawn_at_its_rate_and_counted_so():
    limited = member(0, limit=jxr.RateLimit(10, slack=64))  # it allows 154 rows
    mixed = mix(limited, member(100), (1, 255))
    rows = sum(int((mixed.sample(32, timeout=0).data["number"] < 100).sum()) for _ in range(200))
    assert 12 <= rows <= 40
    assert (mixed.sample(32, shares={"a": 0, "b": 1}).data["number"] >= 100).all()


def test_an_empty_member_raises_or_waits_and_costs_the_others_nothing():
    limited = member(0, limit=jxr.RateLimit(1, slack=11))
    with pytest.raises(ValueError, match="it is empty") as error:
        mix(limited, member(0, 0)).sample(8)
    assert "member 'b'" in error.value.__notes__[0]
    waiting = mix(limited, late := member(0, 0, limit=jxr.RateLimit(1)))
    for _ in range(20):
        with pytest.raises(TimeoutError, match="with 0 steps added"):
            waiting.sample(8, timeout=0)
    assert not waiting.can_sample() and mix(limited, late, (1, 0)).sample(12, timeout=0).mask.all()


def test_the_seed_and_the_members_keys_decide_the_batches(tmp_path):
    def numbers(mixed):
        return mixed.sample(16).data["number"].tolist()

    a, b = member(0), member(0)
    a.save(tmp_path)
    first = numbers(mix(a, b, (1, 1)))
    assert first[::2] != first[1::2]  # although both members have one seed
    for seed in 0, 1:
        for replay in a, b:
            replay.load(tmp_path)
        assert (numbers(mix(a, b, (1, 1), seed=seed)) == first) == (seed == 0)


def test_an_index_from_before_a_load_updates_no_later_step(tmp_path):
    (a := member(0, 0)).save(tmp_path)
    a.add(step := {"number": 1, "frame": np.ones(2000, np.uint8)})
    batch = (mixed := mix(a, b := member(100))).sample(8)
    a.load(tmp_path)
    a.add(step)
    mixed.update_priorities(batch.index, np.full(8, 9.0))
    assert (a.stats().max_priority, b.stats().max_priority) == (1, 9)


@pytest.mark.slow
@pytest.mark.devices
def test_members_on_other_devices():
    _, second, third, fourth = jax.devices()[:4]
    members = member(0, device=second), member(100, buffer=jxr.Buffer(20), device=third)
    for output in None, fourth:
        batch = (mixed := mix(*members, output=output)).sample(8)
        assert {x for leaf in jax.tree.leaves(batch) for x in leaf.devices()} == {output or second}
        mixed.update_priorities(batch.index, batch.weight)


def test_mistakes():
    a = member(0)
    with pytest.raises(TypeError, match=r"members\['b'\] must be a Stateful"):
        mix(a, BUFFER)
    with pytest.raises(ValueError, match="shares must be a dict with the keys"):
        jxr.Stateful.mix({"a": a}, {"b": 1})
    with pytest.raises(TypeError, match="does not come from a Mixture"):
        mix(a, a).update_priorities(a.sample(6).index, np.ones(6))
    (other := jxr.Stateful(BUFFER, {"number": 0})).add({"number": 1})
    with pytest.raises(ValueError, match=r"must give batches alike, but data\['frame'\]"):
        mix(a, other).sample(8)

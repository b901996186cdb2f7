"""Runs a buffer's functions on every shard of a mesh axis."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._core import checks, writing
from jaxreplay._core.engine import Engine, Split
from jaxreplay._core.index import Index
from jaxreplay._core.parts import Parts
from jaxreplay._core.peers import Peers
from jaxreplay._core.state import State
from jaxreplay._core.types import Array, PyTree
from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.dtypes import bits, from_bits, from_plain, to_plain
from jaxreplay._ops.static import static


@dataclasses.dataclass(frozen=True)
class Spread(Engine):
    """`parts` are of the whole buffer."""

    mesh: Mesh
    axis: str

    @property
    def devices(self) -> int:
        return self.mesh.shape[self.axis]

    def share(self, name: str, size: int | None) -> int:
        if size is None or size % self.devices:
            raise ValueError(
                f"{name}={size} does not divide by the {self.devices} devices on mesh axis "
                f"{self.axis!r}. Use a multiple of {self.devices}."
            )
        return size // self.devices

    def placement(self, stack: int) -> NamedSharding:
        return NamedSharding(self.mesh, self._along(stack))

    def init(self, example: PyTree) -> State:
        """Each device allocates only its own shard."""
        return self._spmd(writing.init, [(example, P())], P(self.axis))

    def run(
        self,
        function: Callable[..., Any],
        state: State,
        *arguments: Any,
        split: Split = Split.NOT,
        out: Any = Split.NOT,
        shared: tuple[Any, ...] = (),
    ) -> Any:
        specs = {State: P(self.axis), Split.NOT: P(), Split.ENV: P(self.axis)}
        specs[Split.TIME_ENV] = self._along(1)
        inputs = [(x, specs[split]) for x in arguments] + [(x, P()) for x in shared]
        with self._global_errors(function, state, *arguments, *shared):
            return self._on_state(function, state, inputs, jax.tree.map(specs.get, out))

    def draw(
        self, function: Callable[..., Any], state: State, *arguments: Any, shape: tuple[int, ...]
    ) -> Any:
        rows = (*shape[:-1], self.share("batch_size", shape[-1]))

        def local(parts: Parts, state: State, key: Array, *rest: Any) -> Any:
            return function(
                parts, state, jax.random.fold_in(key, parts.peers.me), *rest, shape=rows
            )

        inputs = [(x, P()) for x in arguments]
        batch = self._on_state(local, state, inputs, self._along(len(shape) - 1))
        return batch._replace(index=dataclasses.replace(batch.index, drawn=shape))

    def at(
        self,
        function: Callable[..., Any],
        state: State,
        index: Index,
        *rows: Any,
        writes: bool,
        shared: tuple[Any, ...] = (),
    ) -> Any:
        """Rows stay on their device if they were drawn there; otherwise all devices see all."""
        spec = self._home(index)

        def at_home(parts: Parts, state: State, *arguments: Any) -> Any:
            keys = arguments[1 + len(rows) :]
            keys = jax.tree.map(lambda key: jax.random.fold_in(key, parts.peers.me), keys)
            return function(parts, state, *arguments[: 1 + len(rows)], *keys)

        def everywhere(parts: Parts, state: State, index: Index, *arguments: Any) -> Any:
            mine = index.env // parts.envs == parts.peers.me
            index = dataclasses.replace(index, env=jnp.where(mine, index.env, NOWHERE))
            result = function(parts, state, index, *arguments)
            return (
                result if writes else jax.tree.map(functools.partial(_merge, parts.peers), result)
            )

        inputs = [(x, spec) for x in (index, *rows)] + [(x, P()) for x in shared]
        local = everywhere if spec == P() else at_home
        with self._global_errors(function, state, index, *rows, *shared):
            return self._on_state(local, state, inputs, P(self.axis) if writes else spec)

    def _along(self, axis: int) -> P:
        return P(*[None] * axis, self.axis)

    def _home(self, index: Index) -> P:
        drawn = index.drawn
        if drawn and index.shape[: len(drawn)] == drawn:
            return self._along(len(drawn) - 1)
        if drawn and index.shape[:1] == drawn[-1:] and drawn[-1] not in drawn[:-1]:
            return self._along(0)  # one minibatch, as `scan` hands them out
        return P()

    @contextlib.contextmanager
    def _global_errors(self, function: Any, state: State, *arguments: Any) -> Iterator[None]:
        """If a call is refused, trace it on one buffer, whose error speaks of global shapes."""
        self._check(state)
        whole = dataclasses.replace(
            self.parts, length=min(self.parts.length, 2**29 // self.parts.envs)
        )

        def call(example: PyTree, *arguments: Any) -> None:
            function(whole, writing.init(whole, example), *arguments)

        try:
            yield
        except ValueError:
            jax.eval_shape(call, *jax.tree.map(_shape, (state.layout.value.spec.step, *arguments)))
            raise

    def _check(self, state: State) -> None:
        checks.instance("state", state, State, "what this Sharded's init or add returned")
        devices = state.layout.value.devices
        if devices is None:
            raise TypeError("state must be what this Sharded's init or add returned.")
        if devices != self.devices:
            raise ValueError(
                f"This state lies on {devices} devices, but the mesh has {self.devices}. "
                "Save and load it to change the mesh."
            )

    def _on_state(
        self, function: Callable[..., Any], state: State, inputs: list[tuple[Any, P]], out: Any
    ) -> Any:
        self._check(state)

        def local(parts: Parts, state: State, *values: Any) -> Any:
            parts.check(state := _shard(state))
            return function(parts, state, *values)

        return self._spmd(local, [(state, P(self.axis)), *inputs], out)

    def _spmd(self, function: Callable[..., Any], inputs: list[tuple[Any, P]], out: Any) -> Any:
        """Run `function(parts, *values)` on every device, for `(value, spec)` inputs."""
        envs, peers = self.share("num_envs", self.parts.num_envs), Peers(self.axis, self.devices)
        parts = dataclasses.replace(self.parts, num_envs=envs, peers=peers)
        values, specs = zip((parts, P()), *inputs, strict=True)
        if self.axis in self.mesh.explicit_axes:  # shard_map does not move these by itself
            values = jax.reshard(values, tuple(NamedSharding(self.mesh, s) for s in specs))

        def local(*values: Any) -> Any:
            return jax.tree.map(
                lambda x: _joinable(x, self.devices) if isinstance(x, State) else x,
                function(*values),
                is_leaf=lambda x: isinstance(x, State),
            )

        return jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False)(
            *values
        )


def _joinable(shard: State, devices: int) -> State:
    """Only scalars get an axis for the device: under `vmap`, XLA copies what is reshaped."""
    leaves, structure = jax.tree.flatten(shard)
    scalars = tuple(number for number, leaf in enumerate(leaves) if not leaf.ndim)
    layout = shard.layout.value._replace(devices=devices, scalars=scalars)
    return jax.tree.unflatten(structure, map(jnp.atleast_1d, leaves))._replace(
        layout=static(layout)
    )


def _shard(state: State) -> State:
    (leaves, structure), layout = jax.tree.flatten(state), state.layout.value
    leaves = [x[0] if number in layout.scalars else x for number, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, leaves)._replace(
        layout=static(layout._replace(devices=None, scalars=()))
    )


def _merge(peers: Peers, leaf: Array) -> Array:
    """Each row from the one shard on which it is not zero, bit for bit."""
    plain = to_plain(leaf)
    return from_plain(from_bits(peers.sum(bits(plain)), plain.dtype), leaf.dtype)


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

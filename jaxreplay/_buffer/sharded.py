"""One buffer over many devices, and the engine that runs its functions on every shard."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._buffer import writing
from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.methods import Methods
from jaxreplay._buffer.operation import Call, Engine, Split, engine_of
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops import devices
from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.compat import require_recent
from jaxreplay._ops.dtypes import bits, from_bits, from_plain, to_plain
from jaxreplay._ops.static import static
from jaxreplay._ring import checks
from jaxreplay._ring.index import Index
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.settings import traced
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, PyTree


@traced("buffer")
@dataclasses.dataclass(frozen=True)
class Sharded(Methods):
    """A `Buffer` spread over one axis of a mesh, with the same methods.

    Capacity, `num_envs` and the batch size are global. Each device holds its share of the
    environments and draws its share of a batch, and only scalars cross devices. Weights make up
    for unequal shards, so use them with `Uniform` too. An empty shard's rows are masked.

    An index that comes straight from `sample` is used where it lies. Any other works too, but is
    sent to every device.

    Attributes:
        buffer: The settings. `num_envs` must divide by the size of the axis.
        mesh: May span processes, through `jax.distributed`.
        axis: The mesh axis to shard over.

    Examples:
        >>> count, mesh = jax.device_count(), jax.sharding.Mesh(jax.devices(), "data")
        >>> buffer = jxr.Sharded(jxr.Buffer(1000, num_envs=count), mesh)
        >>> state = buffer.add(buffer.init(0), np.arange(count))
        >>> buffer.sample(state, jax.random.key(0), count).data.tolist() == list(range(count))
        True
    """

    buffer: Buffer
    mesh: Mesh
    axis: str = "data"

    def __post_init__(self) -> None:
        require_recent("Sharded")
        checks.instance("buffer", self.buffer, Buffer, "a jaxreplay.Buffer")
        checks.instance("mesh", self.mesh, Mesh, "a jax.sharding.Mesh")
        if self.axis not in self.mesh.axis_names:
            raise ValueError(
                f"The mesh has no axis {self.axis!r}; pick from {self.mesh.axis_names}."
            )
        if self.buffer.num_envs is None:
            raise ValueError(
                "Sharded divides a buffer's environments among the devices, but this Buffer has no "
                f"num_envs. Give it one that is a multiple of {self.mesh.shape[self.axis]}."
            )
        engine = engine_of(self)
        assert isinstance(engine, Spread)
        engine.share("num_envs", self.buffer.num_envs)
        if engine.parts.envs * engine.parts.length >= 2**31:
            raise ValueError(f"capacity must be below 2**31, got {self.buffer.capacity}.")

    @property
    def capacity(self) -> int:
        """Returns the buffer's capacity, over all devices.

        Examples:
            >>> count, mesh = jax.device_count(), jax.sharding.Mesh(jax.devices(), "data")
            >>> jxr.Sharded(jxr.Buffer(1000, num_envs=count), mesh).capacity
            1000
        """
        return self.buffer.capacity

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"mesh": devices.named(self.mesh)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, mesh=devices.found(fields["mesh"]))


AnyBuffer: TypeAlias = Buffer | Sharded


def _by_names(buffer: Buffer, mesh: devices.Named, axis: str) -> Sharded:
    """Pickles of earlier releases name this function."""
    return Sharded(buffer, devices.found(mesh), axis)


@engine_of.register
def _(sharded: Sharded) -> Engine:
    return Spread(engine_of(sharded.buffer).parts, sharded.mesh, sharded.axis)


@dataclasses.dataclass(frozen=True)
class Spread(Engine):
    """The engine of a `Sharded` buffer. Its `parts` describe the whole buffer, not one shard."""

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

    def init(self, function: Callable[[Parts, PyTree], State], example: PyTree) -> State:
        """Each device allocates only its own shard."""
        return self._spmd(function, [(example, P())], P(self.axis))

    def run(self, call: Call, state: State, *arguments: Any) -> Any:
        self._check(state)
        if call.takes is Split.DRAWN:
            return self._draw(call.function, state, arguments, **call.static)
        local = function = functools.partial(call.function, **call.static)
        if call.takes is Split.ROWS:
            # Rows that were drawn on a device are handled there. Any others go to all devices.
            spec = self._home(arguments[0], call.drawn)
            out = P(self.axis) if call.gives is State else spec
            local = functools.partial(
                _everywhere if spec == P() else _at_home, function, call.undivided
            )
        else:
            specs = {State: P(self.axis), Split.NOT: P(), Split.ENV: P(self.axis)}
            specs[Split.TIME_ENV] = self._along(1)
            spec, out = specs[call.takes], jax.tree.map(specs.get, call.gives)
        divided = len(arguments) - call.undivided
        inputs = [(x, spec if number < divided else P()) for number, x in enumerate(arguments)]
        with self._global_errors(function, state, *arguments):
            return self._on_state(local, state, inputs, out)

    def _draw(self, function: Any, state: State, arguments: Any, shape: tuple[int, ...]) -> Any:
        rows = (*shape[:-1], self.share("batch_size", shape[-1]))

        def local(parts: Parts, state: State, key: Array, *rest: Any) -> Any:
            key = jax.random.fold_in(key, parts.peers.me)
            return function(parts, state, key, *rest, shape=rows)

        inputs = [(x, P()) for x in arguments]
        return self._on_state(local, state, inputs, self._along(len(shape) - 1))

    def _along(self, axis: int) -> P:
        return P(*[None] * axis, self.axis)

    def _home(self, index: Index, drawn: tuple[int, ...] | None) -> P:
        return self._along(len(drawn) - 1) if drawn and index.shape[: len(drawn)] == drawn else P()

    @contextlib.contextmanager
    def _global_errors(self, function: Any, state: State, *arguments: Any) -> Iterator[None]:
        """A shard's error would name its own shapes, so a refused call is retraced unsharded."""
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


def _at_home(function: Any, keys: int, parts: Parts, state: State, *arguments: Any) -> Any:
    """Each shard has rows of its own, so it needs a key of its own too."""
    rows = len(arguments) - keys
    own = jax.tree.map(lambda key: jax.random.fold_in(key, parts.peers.me), arguments[rows:])
    return function(parts, state, *arguments[:rows], *own)


def _everywhere(function: Any, _: int, parts: Parts, state: State, index: Index, *rest: Any) -> Any:
    """Each shard has all rows, and handles those of its own rings."""
    env = jnp.where(index.env // parts.envs == parts.peers.me, index.env, NOWHERE)
    result = function(parts, state, dataclasses.replace(index, env=env), *rest)
    merge = functools.partial(_merge, parts.peers)
    return result if isinstance(result, State) else jax.tree.map(merge, result)


def _joinable(shard: State, devices: int) -> State:
    """Shards are joined along their first axis, so a scalar needs one.

    Other leaves keep their shapes, because under `vmap` XLA copies an array to reshape it.
    """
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
    """Each row is zero on all shards but one. Summing bits, not numbers, returns it unchanged."""
    plain = to_plain(leaf)
    return from_plain(from_bits(peers.sum(bits(plain)), plain.dtype), leaf.dtype)


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

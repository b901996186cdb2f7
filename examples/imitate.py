"""Behaviour cloning with chunks of actions, from a LeRobot folder or a robomimic file.

Without a path, it first records a few demonstrations of the task in chunks.py.
"""

import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import chunks
import common
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxreplay as jxr
from jaxreplay import datasets

PIXELS, HIDDEN, BATCH_SIZE, HELD_OUT = 16, 256, 64, 0.1
OPTIMIZER = optax.adam(1e-3)


def record(path: Path) -> Path:
    """In robomimic's layout."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(200):
            episode = chunks.demonstrate(rng)
            file[f"data/demo_{number}/obs/image"] = episode.obs
            file[f"data/demo_{number}/actions"] = episode.action
    return path


def is_picture(leaf: Any) -> bool:
    """For leaves with one leading axis."""
    return leaf.ndim == 4


def scale_of(demos: datasets.Episodes) -> tuple[Any, Any]:
    """The mean and deviation of the actions, and of each observation that is no picture."""
    names = ["step.action"]
    for keys, leaf in jax.tree.leaves_with_path(demos[0].obs):
        if not is_picture(leaf):
            names.append(".".join(["step.obs", *(str(key.key) for key in keys)]))
    found = datasets.statistics(demos, names)
    std = jax.tree.map(lambda x: np.where(x > 1e-6, x, 1), found.std)  # some never change
    return jax.tree.map(np.float32, (found.mean, std))


def features(obs: Any, scale: tuple[Any, Any]) -> jax.Array:
    """All observations as one row of numbers, with pictures shrunk."""
    leaves, (mean, std) = jax.tree.leaves(obs), (jax.tree.leaves(x.obs) for x in scale)
    vectors = [x for x in leaves if not is_picture(x)]
    parts = [(x - centre) / spread for x, centre, spread in zip(vectors, mean, std, strict=True)]
    for x in filter(is_picture, leaves):
        x = x / jnp.iinfo(x.dtype).max if jnp.issubdtype(x.dtype, jnp.integer) else x
        parts.append(jax.image.resize(x, (len(x), PIXELS, PIXELS, x.shape[3]), "linear"))
    return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


@jax.jit
def error(params: Any, batch: jxr.Batch, scale: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    """The mean absolute error of the normalised actions, and how many actions there were."""
    wanted = (batch.data["chunk"].action - scale[0].action) / scale[1].action
    predicted = common.mlp(params, features(batch.data["seen"].obs, scale)).reshape(wanted.shape)
    # The mask leaves out the padding of a chunk past its episode, and of an epoch's last batch.
    is_real = batch.mask["chunk"]
    errors = jnp.abs(predicted - wanted).reshape(*is_real.shape, -1).mean(-1)
    return errors.mean(where=is_real), is_real.sum()


def mean_error(params: Any, batches: Iterable[jxr.Batch], scale: tuple[Any, Any]) -> float:
    errors, counts = np.transpose([error(params, batch, scale) for batch in batches])
    return float(np.average(errors, weights=counts))


class Run(NamedTuple):
    """All that a checkpoint holds."""

    params: Any
    scale: tuple[Any, Any]  # a policy is of no use without it
    opt_state: Any
    updates: Any
    total: Any  # of the training errors in this epoch


@jax.jit
def learn(run: Run, batch: jxr.Batch) -> Run:
    (loss, _), grads = jax.value_and_grad(error, has_aux=True)(run.params, batch, run.scale)
    changes, opt_state = OPTIMIZER.update(grads, run.opt_state)
    params = optax.apply_updates(run.params, changes)
    return Run(params, run.scale, opt_state, run.updates + 1, run.total + loss)


def save(path: Path, run: Run, log: list[list[float]], settings: str) -> None:
    """The dataset never changes, so the count of updates is all that the epochs need."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(new := path.with_name("new.npz"), *jax.tree.leaves(run), log=log, settings=settings)
    os.replace(new, path)


def resumed(path: Path, fresh: Run, settings: str) -> tuple[Run, list[list[float]]]:
    with np.load(path) as file:
        if file["settings"] != settings:
            raise SystemExit(f"{path} was saved for {file['settings']}, but this is {settings}.")
        structure = jax.tree.structure(fresh)
        leaves = (file[f"arr_{number}"] for number in range(structure.num_leaves))
        return structure.unflatten(leaves), file["log"].tolist()


def train(demos: datasets.Episodes, args: Any) -> list[list[float]]:
    """Returns each epoch's errors, on the training episodes and on those that are held out."""
    parts = demos.split(HELD_OUT)
    print(f"training on {parts[0]}, holding out {parts[1]}")
    view = {"seen": jxr.Select("obs"), "chunk": jxr.Select("action", jxr.Sequence(args.chunk))}
    replay, held_out = (
        jxr.Stateful.from_episodes(part, jxr.Buffer(part.num_steps, view=view)) for part in parts
    )
    scale, per_epoch = scale_of(parts[0]), len(replay.epoch(BATCH_SIZE))
    first = next(replay.epoch(BATCH_SIZE)).data
    sizes = (
        features(first["seen"].obs, scale).shape[1],
        HIDDEN,
        HIDDEN,
        first["chunk"].action[0].size,
    )
    params = common.init_mlp(jax.random.key(0), *sizes)
    run, log = Run(params, scale, OPTIMIZER.init(params), jnp.int32(0), jnp.float32(0)), []

    path = args.checkpoint and Path(args.checkpoint, "run.npz")
    settings = f"{demos}, layers of {sizes} and a mean action of {scale[0].action.round(3)}"
    if path and path.exists():
        run, log = resumed(path, run, settings)
        print(f"resuming in epoch {len(log) + 1}, after {run.updates} updates")
    validate = functools.partial(mean_error, scale=scale)
    print(f"held-out error at the start: {validate(run.params, held_out.epoch(BATCH_SIZE)):.4f}")
    for epoch in range(len(log), args.epochs):
        done = int(run.updates) - epoch * per_epoch
        batches = replay.epoch(BATCH_SIZE, seed=epoch, start=done)
        for batch in tqdm(batches, f"epoch {epoch + 1}", per_epoch, leave=False, initial=done):
            run = learn(run, batch)
            if path and run.updates % args.save_every == 0:
                save(path, run, log, settings)
        log.append([float(run.total) / per_epoch, validate(run.params, held_out.epoch(BATCH_SIZE))])
        run = run._replace(total=jnp.float32(0))
        print(
            f"epoch {epoch + 1}: training error {log[-1][0]:.4f}, held-out error {log[-1][1]:.4f}"
        )
    if path:
        save(path, run, log, settings)
    return log


def main() -> None:
    parser = common.parser(__doc__, "imitate.png", epochs=10)
    parser.add_argument("path", nargs="?", type=Path, help="a LeRobot folder or a robomimic file")
    parser.add_argument("--fields", nargs="+", help="the observations to use; by default all")
    parser.add_argument("--chunk", type=common.positive, default=8, help="actions in a chunk")
    parser.add_argument("--checkpoint", help="a folder to save in, and to resume from")
    parser.add_argument("--save-every", type=common.positive, default=200, help="in updates")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = args.path or record(Path(folder, "demos.hdf5"))
        try:
            if path.is_dir():
                demos = datasets.lerobot(path, args.fields, image_size=(PIXELS, PIXELS))
            else:
                demos = datasets.robomimic(path, args.fields)
            log = train(demos, args)
        except (FileNotFoundError, ValueError) as problem:
            raise SystemExit(problem) from None

    axes = (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
    axes.plot(np.arange(1, len(log) + 1), log, marker=".", label=["training", "held out"])
    axes.set(xlabel="epochs", ylabel="mean absolute error, normalised", title="Behaviour cloning")
    axes.legend()
    common.save(figure, args.plot)
    print(f"training error {log[-1][0]:.4f}, held-out error {log[-1][1]:.4f}")


if __name__ == "__main__":
    main()

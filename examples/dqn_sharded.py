"""Data-parallel DQN on CartPole-v1: each device has its own environments and its own replay.

The agent is the one in dqn.py. Its network is replicated and its batches are sharded, so JAX
averages the gradients across devices. For several processes, start this once in each, with
--coordinator, --processes and --process-id.
"""

import common
import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr


def main():
    parser = common.parser(__doc__, "dqn_sharded.png", epochs=20)
    parser.add_argument("--num-envs", type=common.positive, default=8, help="over all devices")
    parser.add_argument(
        "--cpu-devices", type=common.positive, default=2, help="per process, with no accelerator"
    )
    parser.add_argument("--coordinator", help="host:port, where process 0 listens")
    parser.add_argument("--processes", type=common.positive, default=1, help="how many in all")
    parser.add_argument("--process-id", type=int, default=0, help="which one this is")
    args = parser.parse_args()
    if args.processes > 1 and not args.coordinator:
        parser.error("several processes need --coordinator")

    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    import dqn  # only now: importing gymnax starts JAX's backend, which fixes the devices

    mesh = Mesh(jax.devices(), "data")
    agent = dqn.DQN("CartPole-v1", args.epochs, num_envs=args.num_envs)
    agent.buffer = jxr.Sharded(agent.buffer, mesh)

    copied, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    layout = dqn.Run(network=copied, replay=split, world=split, key=copied, iteration=copied)
    run = jax.jit(lambda: agent.init(jax.random.key(0)), out_shardings=layout)()
    epoch = jax.jit(agent.epoch, out_shardings=(layout, copied), donate_argnums=0)
    curve = common.run_epochs(run, epoch, args.epochs, f"{mesh.size} devices")

    if jax.process_index() == 0:
        steps = args.num_envs * dqn.ITERATIONS_PER_EPOCH
        common.plot(
            args.plot, {f"{mesh.size} devices": curve}, steps, "CartPole-v1", "greedy return"
        )
    print(f"greedy return: {curve.final:.1f}")


if __name__ == "__main__":
    main()

"""Which process gets which devices of which node. The same plan serves a local run and a Slurm job."""

from dataclasses import dataclass

from ramet.cluster.config import DeploymentConfig


@dataclass(frozen=True)
class Placement:
    node: int
    """The launcher is on node 0."""
    devices: range
    devices_on_node: int
    """Of all the run's processes there, which on a CPU share out the cores."""


@dataclass(frozen=True)
class DeploymentPlan:
    trainers: list[Placement]
    """One for each node, with a rank on each device."""
    engines: list[Placement]

    @property
    def devices_per_node(self) -> int:
        return max(place.devices_on_node for place in [*self.trainers, *self.engines])


def plan_processes(config: DeploymentConfig, devices_per_engine: int = 1) -> DeploymentPlan:
    train, infer = config.num_train_devices, config.num_infer_devices
    engine_nodes = range(config.num_train_nodes, config.nodes) or [0]
    first = 0 if config.num_infer_nodes else train
    trainers = [
        Placement(node, range(train), train + infer * (node in engine_nodes)) for node in range(config.num_train_nodes)
    ]
    engines = [
        Placement(node, range(start, start + devices_per_engine), first + infer)
        for node in engine_nodes
        for start in range(first, first + infer, devices_per_engine)
    ]
    return DeploymentPlan(trainers, engines)

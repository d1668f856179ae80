"""Deciding which of a run's processes gets which devices of which node.

The same plan serves a local run and a Slurm job. The trainer's nodes come first, and then any nodes that run only
engines. Where the trainer and the engines share a node, the trainer has the first devices.
"""

from dataclasses import dataclass

from ramet.cluster.config import DeploymentConfig


@dataclass(frozen=True)
class Placement:
    """The node and the devices of one engine, or of the trainer's ranks on one node."""

    node: int
    """The index of the node. The launcher, which is the process that the user started, is on node 0."""
    devices: range
    """The indices of the devices on that node."""
    devices_on_node: int
    """How many devices the whole run uses on that node. On a CPU, they divide its cores between them."""


@dataclass(frozen=True)
class DeploymentPlan:
    """The placements of all of a run's ranks and engines."""

    trainers: list[Placement]
    """There is one placement for each of the trainer's nodes, and a rank runs on each of its devices."""
    engines: list[Placement]
    """There is one placement for each engine."""

    @property
    def devices_per_node(self) -> int:
        """The number of devices on the busiest node."""
        return max(placement.devices_on_node for placement in [*self.trainers, *self.engines])


def plan_processes(config: DeploymentConfig, devices_per_engine: int = 1) -> DeploymentPlan:
    """Place the trainer and the engines. An engine has several devices under vLLM's tensor parallelism, for example."""
    if config.num_infer_nodes:
        engine_nodes = range(config.num_train_nodes, config.nodes)
        first_engine_device = 0
    else:
        engine_nodes = range(1)
        first_engine_device = config.num_train_devices
    devices_on_engine_node = first_engine_device + config.num_infer_devices

    trainers = []
    for node in range(config.num_train_nodes):
        devices_on_node = devices_on_engine_node if node in engine_nodes else config.num_train_devices
        trainers.append(Placement(node, range(config.num_train_devices), devices_on_node))

    engines = []
    for node in engine_nodes:
        for first_device in range(first_engine_device, devices_on_engine_node, devices_per_engine):
            devices = range(first_device, first_device + devices_per_engine)
            engines.append(Placement(node, devices, devices_on_engine_node))
    return DeploymentPlan(trainers, engines)

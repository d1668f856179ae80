from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from ramet.options import Options

OneLine = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]


class DeploymentConfig(Options):
    """A device is a GPU, or on a CPU a process. Devices are counted per node."""

    num_train_devices: PositiveInt = Field(1, validation_alias=AliasChoices("num_train_devices", "num_train_gpus"))
    """The trainer's ranks on each of its nodes."""
    num_infer_devices: NonNegativeInt = Field(0, validation_alias=AliasChoices("num_infer_devices", "num_infer_gpus"))
    """The engines' devices on each of their nodes. 0: the sampler shares the device of a one-rank trainer."""
    num_train_nodes: PositiveInt = 1
    """The trainer's nodes. More than one node in all needs `[slurm]`."""
    num_infer_nodes: NonNegativeInt = 0
    """0: the engines are on the trainer's first node."""
    gpus_per_node: NonNegativeInt | Literal["auto"] = "auto"
    """What a Slurm job asks for. `auto`: the devices of its busiest node. 0 is for a cluster of CPUs."""

    @property
    def ranks(self) -> int:
        return self.num_train_nodes * self.num_train_devices

    @property
    def nodes(self) -> int:
        return self.num_train_nodes + self.num_infer_nodes

    @model_validator(mode="after")
    def _fill_whole_nodes(self) -> Self:
        whole = 1 if self.gpus_per_node == "auto" else self.gpus_per_node or 1
        if self.num_infer_nodes and not self.num_infer_devices:
            self.num_infer_devices = whole
        trainer_has_whole_nodes = self.num_infer_nodes or not self.num_infer_devices
        if whole > 1 and trainer_has_whole_nodes and "num_train_devices" not in self.model_fields_set:
            self.num_train_devices = whole
        return self


class SlurmConfig(Options):
    job_name: OneLine | None = None
    """Unset, it is the run's name."""
    partition: OneLine | None = None
    """Unset, it is the cluster's default."""
    account: OneLine | None = None
    """The account that the job is charged to."""
    time: OneLine | None = None
    """The job's limit, such as "24:00:00". Two minutes before it, the run saves and stops."""
    nodelist: OneLine | None = None
    """Nodes that the job must have, in Slurm's notation."""
    exclude: OneLine | None = None
    """Nodes that the job must not have, in Slurm's notation."""
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], bool | int | OneLine] = Field(default_factory=dict)
    """Other options of sbatch, such as `qos = "high"`. `false` takes out one that ramet sets."""
    pre_run_command: str | None = None
    """Shell code that the job runs first, such as `module load cuda`."""

"""The config tables `[deployment]` and `[slurm]`, which say on which devices and nodes a run's processes go."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from ramet.options import Options

OneLine = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
"""Text without control characters, which therefore cannot add a line to a job script."""
SbatchOptionName = Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")]


class DeploymentConfig(Options):
    """How many devices and nodes the trainer and the engines get. A device is a GPU, or on a CPU one process."""

    num_train_devices: PositiveInt = Field(1, validation_alias=AliasChoices("num_train_devices", "num_train_gpus"))
    """The number of the trainer's devices on each of its nodes. Each device runs one rank."""
    num_infer_devices: NonNegativeInt = Field(0, validation_alias=AliasChoices("num_infer_devices", "num_infer_gpus"))
    """The number of the engines' devices on each of their nodes. With 0, the sampler shares the trainer's device,
    and the trainer must have only one."""
    num_train_nodes: PositiveInt = 1
    """The number of the trainer's nodes. A run on more than one node in all needs `[slurm]`."""
    num_infer_nodes: NonNegativeInt = 0
    """The number of nodes that run only engines. With 0, any engines run on the trainer's first node."""
    gpus_per_node: NonNegativeInt | Literal["auto"] = "auto"
    """The number of GPUs that a Slurm job asks for on each node. `auto` is the number of devices on the run's busiest
    node. Set it to 0 on a cluster of CPUs."""

    @property
    def ranks(self) -> int:
        """The number of the trainer's ranks, over all its nodes."""
        return self.num_train_nodes * self.num_train_devices

    @property
    def nodes(self) -> int:
        """The number of nodes that the whole run needs."""
        return self.num_train_nodes + self.num_infer_nodes

    @model_validator(mode="after")
    def _fill_whole_nodes(self) -> Self:
        """Give the trainer or the engines all the GPUs of a node that they have to themselves, by default."""
        whole_node = 1 if self.gpus_per_node == "auto" else max(self.gpus_per_node, 1)
        if self.num_infer_nodes and not self.num_infer_devices:
            self.num_infer_devices = whole_node
        trainer_shares_a_node = self.num_infer_devices > 0 and self.num_infer_nodes == 0
        if whole_node > 1 and not trainer_shares_a_node and "num_train_devices" not in self.model_fields_set:
            self.num_train_devices = whole_node
        return self


class SlurmConfig(Options):
    """With this table, a run is submitted to Slurm as a batch job."""

    job_name: OneLine | None = None
    """The name of the job. By default it is the run's name."""
    partition: OneLine | None = None
    """The partition to submit to. By default the cluster chooses."""
    account: OneLine | None = None
    """The account that the job is charged to."""
    time: OneLine | None = None
    """The job's time limit, such as "24:00:00". Two minutes before the limit, the run saves and stops."""
    nodelist: OneLine | None = None
    """Nodes that the job must have, in Slurm's notation."""
    exclude: OneLine | None = None
    """Nodes that the job must not have, in Slurm's notation."""
    options: dict[SbatchOptionName, bool | int | OneLine] = Field(default_factory=dict)
    """Other options of sbatch, such as `qos = "high"`. The value `false` removes an option that ramet sets."""
    pre_run_command: str | None = None
    """Shell code that the job runs before ramet, such as `module load cuda`."""

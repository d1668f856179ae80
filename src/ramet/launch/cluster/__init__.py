"""A run's processes beside the launcher: the trainer's ranks and the engines, on one machine or in a Slurm job."""

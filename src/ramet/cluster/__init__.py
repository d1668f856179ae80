"""Starting and controlling the other processes of a run, on one machine or on the nodes of a Slurm job.

The *launcher* is the process that the user started. It starts the trainer's ranks and the inference engines.
`placement.py` gives each of them its node and devices. `nodes.py` starts a command on a node, under a `supervisor.py`
that ends it when the launcher goes. `ranks.py` calls functions on the trainer's ranks, and `rank.py` is the program
that each rank runs. `slurm.py` writes and submits a run's job script.
"""

"""The trainer: it turns samples into a gradient, and the gradient into an update of the weights.

Start with `trainer.py`. A batch is packed into token trees (`forest.py`), which are cut into micro-batches and dealt
out to the ranks (`micro_batches.py`). `forward.py` runs each through the model, and `updater.py` steps the optimizer.
"""

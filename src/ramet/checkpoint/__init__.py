"""Checkpoints on disk.

`folder` seals, verifies, lists and removes checkpoint folders, and works on any path. `manager` holds a training run's
policy: when a checkpoint is due, how it is written in the background, and which ones are kept. The tensors inside a
checkpoint are written by the trainer, so nothing here imports torch.
"""

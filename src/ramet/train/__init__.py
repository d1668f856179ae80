"""Forest packing, losses, optimizers, checkpoints and the trainer."""

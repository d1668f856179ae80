"""RL and distillation algorithms, which turn groups of finished episodes into training samples.

An algorithm only annotates tokens, with advantages, teacher log-probabilities and loss weights. The loss and the
gradient are computed in `ramet.train`. Start with `base.py` for the interface, and `grpo.py` for the default algorithm.
"""

"""Runs environments against models, and collects the episodes that training and evaluation use.

One run of a task is an *episode*, and the episodes of one task are a *group*. A task passes through these modules:

1. `source.py` reads an environment's tasks in order, and `mixture.py` chooses which training source goes next.
2. `rollout_runner.py` runs the task's group in worker processes, as many episodes at a time as `dispatch.py` allows.
3. `conversation.py` records each model call of an episode, which a client from `chat_clients.py` answers.
4. `rollout_buffer.py` holds the finished groups until a step trains on them, or `evaluation.py` scores them.

SFT has no episodes to run: `sft_loader.py` makes its batches from rows. Nothing in this package imports torch.
"""

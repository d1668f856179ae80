"""Runs TRL's side of `grpo_step.py`, as `python grpo_trl.py JOB.json`.

It trains as the job says, and writes each step's measurements to `metrics.jsonl`, under the keys that ramet uses.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class StepLog(TrainerCallback):
    """Times each step from one update to the next, as ramet's `time/step` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.noise = random.Random(0)
        self.tokens_seen = 0

    def reward(self, completion_ids: list[list[int]], **_) -> list[float]:
        """Return noise, so that no group ties. TRL calls this once a step, as soon as it has sampled."""
        self.sampled_at = time.perf_counter()
        self.reply_lengths = [len(ids) for ids in completion_ids]
        return [self.noise.random() for _ in completion_ids]

    def on_train_begin(self, args, state, control, **_) -> None:
        self.updated_at = time.perf_counter()

    def on_step_end(self, args, state, control, **_) -> None:
        now = time.perf_counter()
        line = {
            "step": state.global_step,
            "time/step": now - self.updated_at,
            "time/wait": self.sampled_at - self.updated_at,
            "time/train": now - self.sampled_at,
            "tokens/sampled": sum(self.reply_lengths),
            "tokens/flat": state.num_input_tokens_seen - self.tokens_seen,
        }
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)
        self.updated_at = now
        self.tokens_seen = state.num_input_tokens_seen


def fastest_config(job: dict) -> GRPOConfig:
    """Return the settings with which TRL does the job fastest on a CPU."""
    return GRPOConfig(
        output_dir=job["output_dir"],
        max_steps=job["max_steps"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        # TRL turns on bf16 autocast and activation checkpointing unless told otherwise. Both cost time on a CPU.
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        # With one generation batch for each update and no KL term, only one forward pass follows the sampling.
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch_size"] // job["micro_batch"],
        generation_batch_size=job["batch_size"],
        num_iterations=1,
        beta=0.0,
        # TRL samples with plain `generate`. On a CPU, continuous batching is slower, and a static cache is no faster.
        num_generations=job["group_size"],
        max_completion_length=job["max_completion_tokens"],
        temperature=job["temperature"],
        scale_rewards="none",
        shuffle_dataset=False,
        pad_to_multiple_of=None,  # The default pads to a multiple of 128 tokens.
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main(job: dict) -> None:
    prompts = json.loads(Path(job["prompts"]).read_text())
    log = StepLog(Path(job["output_dir"]) / "metrics.jsonl")
    trainer = GRPOTrainer(
        model=job["model"],
        args=fastest_config(job),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        reward_funcs=log.reward,
        callbacks=[log],
    )

    def check_pass(module, inputs, output) -> None:
        """Stop the run if a release of TRL reads the settings above in another way."""
        if output.dtype != torch.float32 or trainer.model.is_activation_checkpointing:
            raise RuntimeError("TRL is not running in plain fp32 without activation checkpointing.")

    trainer.model.model.layers[0].mlp.register_forward_hook(check_pass)
    trainer.train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

"""Runs TRL's side of `sft_step.py`, as `python sft_trl.py JOB.json`.

It trains as the job says, and writes each step's measurements to `metrics.jsonl`, under the keys that ramet uses.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

UNTRAINED = -100
"""The label that transformers gives a token which is left out of the loss."""


class StepLog(TrainerCallback):
    """Times each step from one update to the next, as ramet's `time/step` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = Counter()

    def count_tokens(self, model, args, inputs: dict) -> None:
        """Count a micro-batch's tokens. This is a hook on the model, so it sees what the model is really given."""
        self.tokens["tokens/flat"] += int(inputs["attention_mask"].sum())
        self.tokens["tokens/computed"] += inputs["input_ids"].numel()
        self.tokens["tokens/trained"] += int((inputs["labels"] != UNTRAINED).sum())

    def on_train_begin(self, args, state, control, **_) -> None:
        self.updated_at = time.perf_counter()

    def on_step_end(self, args, state, control, **_) -> None:
        now = time.perf_counter()
        self.write({"step": state.global_step, "time/step": now - self.updated_at, **self.tokens})
        self.updated_at = now
        self.tokens = Counter()

    def on_log(self, args, state, control, logs: dict, **_) -> None:
        if "loss" in logs:
            self.write({"step": state.global_step, "loss/mean": logs["loss"]})

    def write(self, line: dict) -> None:
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)


def tokenized(tokenizer, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """Return a conversation's token ids, with labels that train the last turn up to its end token.

    Given the messages as a prompt and a completion, TRL would also train the newline that the template puts after it.
    """
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
    return {"input_ids": ids, "labels": [UNTRAINED] * len(prompt) + ids[len(prompt) :]}


def sorted_within_steps(rows: list[dict], batch_size: int) -> list[dict]:
    """Sort each step's rows by length, so that a micro-batch needs little padding. No row moves to another step."""
    ordered = []
    for start in range(0, len(rows), batch_size):
        step_rows = rows[start : start + batch_size]
        ordered += sorted(step_rows, key=lambda row: len(row["input_ids"]), reverse=True)
    return ordered


def fastest_config(job: dict) -> SFTConfig:
    """Return the settings with which TRL does the job fastest on a CPU.

    The loss is left at its default, which runs the output head in chunks and never holds all the logits.
    """
    return SFTConfig(
        output_dir=job["output_dir"],
        max_steps=job["max_steps"],
        learning_rate=job["optim"]["lr"],
        weight_decay=job["optim"]["weight_decay"],
        adam_beta1=job["optim"]["betas1"],
        adam_beta2=job["optim"]["betas2"],
        max_grad_norm=job["optim"]["max_norm"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        # TRL turns on bf16 autocast and activation checkpointing unless told otherwise. Both cost time on a CPU.
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch_size"] // job["micro_batch"],
        train_sampling_strategy="sequential",
        # Packing would move rows between steps. Without FlashAttention, rows joined end to end pay for attention over
        # their whole joint length, so they are sorted to save padding instead.
        packing=False,
        padding_free=False,
        pad_to_multiple_of=None,
        max_length=None,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main(job: dict) -> None:
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    lines = Path(job["rows"]).read_text().splitlines()
    rows = [tokenized(tokenizer, json.loads(line)["messages"]) for line in lines]
    log = StepLog(Path(job["output_dir"]) / "metrics.jsonl")
    trainer = SFTTrainer(
        model=job["model"],
        args=fastest_config(job),
        train_dataset=Dataset.from_list(sorted_within_steps(rows, job["batch_size"])),
        processing_class=tokenizer,
        callbacks=[log],
    )

    def check_pass(module, inputs, output) -> None:
        """Stop the run if a release of TRL reads the settings above in another way."""
        if output.dtype != torch.float32 or trainer.model.is_activation_checkpointing:
            raise RuntimeError("TRL is not running in plain fp32 without activation checkpointing.")

    trainer.model.model.layers[0].mlp.register_forward_hook(check_pass)
    trainer.model.register_forward_pre_hook(log.count_tokens, with_kwargs=True)
    trainer.train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

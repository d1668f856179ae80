"""TRL's side of the SFT benchmark: `python sft_trl.py JOB.json` trains, and writes lines of measurements a step."""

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


class StepLog(TrainerCallback):
    """Times each step from one update to the next, as ramet's `time/step` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = Counter()

    def count_tokens(self, model, args, inputs: dict) -> None:
        """A hook on the model, so that the counts are of what it was really given."""
        self.tokens["tokens/flat"] += int(inputs["attention_mask"].sum())
        self.tokens["tokens/computed"] += inputs["input_ids"].numel()
        self.tokens["tokens/trained"] += int((inputs["labels"] != UNTRAINED).sum())

    def on_train_begin(self, args, state, control, **_) -> None:
        self.updated_at = time.perf_counter()

    def on_step_end(self, args, state, control, **_) -> None:
        now = time.perf_counter()
        self.write({"step": state.global_step, "time/step": now - self.updated_at, **self.tokens})
        self.updated_at, self.tokens = now, Counter()

    def on_log(self, args, state, control, logs: dict, **_) -> None:
        if "loss" in logs:
            self.write({"step": state.global_step, "loss/mean": logs["loss"]})

    def write(self, line: dict) -> None:
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)


def tokenized(tokenizer, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """Trains the last turn up to its end token.

    Given the messages as a prompt and a completion, TRL would also train the newline that the template puts after it.
    """
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
    return {"input_ids": ids, "labels": [UNTRAINED] * len(prompt) + ids[len(prompt) :]}


def sorted_within_steps(rows: list[dict], batch_size: int) -> list[dict]:
    """Each step keeps its rows, and each micro-batch gets rows of like length, which need little padding."""
    steps = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return [row for step in steps for row in sorted(step, key=lambda row: -len(row["input_ids"]))]


def fastest_config(job: dict) -> SFTConfig:
    """The loss is left at its default, which runs the output head in chunks and never holds all the logits."""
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
    rows = [tokenized(tokenizer, json.loads(line)["messages"]) for line in Path(job["rows"]).read_text().splitlines()]
    log = StepLog(Path(job["output_dir"]) / "metrics.jsonl")
    trainer = SFTTrainer(
        model=job["model"],
        args=fastest_config(job),
        train_dataset=Dataset.from_list(sorted_within_steps(rows, job["batch_size"])),
        processing_class=tokenizer,
        callbacks=[log],
    )

    def check_pass(module, inputs, output) -> None:
        """Stops the run if a TRL release reads the settings above in another way."""
        if output.dtype != torch.float32 or trainer.model.is_activation_checkpointing:
            raise RuntimeError("TRL is not running in plain fp32 without checkpointing")

    trainer.model.model.layers[0].mlp.register_forward_hook(check_pass)
    trainer.model.register_forward_pre_hook(log.count_tokens, with_kwargs=True)
    trainer.train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

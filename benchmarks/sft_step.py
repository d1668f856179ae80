"""Times a whole SFT step of ramet beside TRL's SFTTrainer, on this machine's CPU.

    python benchmarks/sft_step.py [--data FOLDER] [--workloads plain system] [--steps 5]

Both sides fine-tune the whole model in fp32 on the same GSM8K rows at each step, with the loss on the answer and its
end token. The runs are child processes, one after the other, and the first step of each is a warm-up.
Both time and memory are compared with TRL at its fastest micro-batch size.
"""

import argparse
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

from common import HERE, MODEL, format_numbers, hide_gpus
from side_by_side import (
    Run,
    parse_arguments,
    print_comparison,
    print_share_of_floor,
    read_gsm8k,
    rows_of_step,
    run_ramet,
    run_trl,
)

if TYPE_CHECKING:
    from floor import ForwardCost

BATCH_SIZE = 16
SEQ_LEN = 2048
# There is no weight decay, since TRL spares the norms from it and ramet does not.
OPTIM = {"lr": 2e-5, "weight_decay": 0.0, "betas1": 0.9, "betas2": 0.999, "max_norm": 1.0}
LOSS_TOLERANCE = 1e-4
"""The sides' losses may differ by this share, because they add fp32 numbers in different orders."""
SYSTEM_PROMPT = (HERE / "sft_system_prompt.txt").read_text().strip()
"""This has 300 tokens."""

Conversation = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    """What the rows start with, and how ramet splits them."""

    opening: Conversation
    """The messages before each question. Without a system prompt, the model's template adds one of a single line."""
    micro_batch_tokens: int | str
    """ramet's micro-batch size, which is chosen for the workload as TRL's is."""


WORKLOADS = {
    # On plain rows memory counts too, and 400 tokens are about two rows.
    "plain": Workload(opening=[], micro_batch_tokens=400),
    "system": Workload(opening=[{"role": "system", "content": SYSTEM_PROMPT}], micro_batch_tokens="auto"),
}


def build_conversations(rows: list[dict[str, str]], opening: Conversation) -> list[Conversation]:
    return [
        [*opening, {"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in rows
    ]


def ramet_config(rows_file: Path, workload: Workload) -> dict:
    return {
        "micro_batch_tokens": workload.micro_batch_tokens,
        "model": {"name": MODEL},
        "optim": {"type": "adamw", **OPTIM},
        "data": {"name": str(rows_file), "batch_size": BATCH_SIZE, "seq_len": SEQ_LEN, "shuffle": False},
    }


def trl_job(rows_file: Path) -> dict:
    return {"model": MODEL, "rows": str(rows_file), "optim": OPTIM, "batch_size": BATCH_SIZE}


def run_workload(
    folder: Path, conversations: list[Conversation], workload: Workload, args: argparse.Namespace
) -> dict[str, Run]:
    """Run the sides that the flags ask for, print each as it ends, and return them by name."""
    rows_file = folder / "rows.jsonl"
    rows_file.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    runs = {}
    if args.only != "trl":
        runs["ramet"] = run_ramet("sft", ramet_config(rows_file, workload), folder, args.steps)
        print_run("ramet", runs["ramet"])
    if args.only != "ramet":
        for micro_batch in sorted(set(args.trl_micro_batches)):
            name = f"TRL, micro-batch {micro_batch}"
            runs[name] = run_trl("sft_trl.py", trl_job(rows_file), folder, args.steps, micro_batch)
            print_run(name, runs[name])
    return runs


def print_run(name: str, run: Run) -> None:
    flat = mean(run.values("tokens/flat"))
    computed = mean(run.values("tokens/computed"))
    trained = mean(run.values("tokens/trained"))
    print(
        f"  {name}: steps of {format_numbers(run.values('time/step'))} s; peak PSS {run.peak_bytes / 1e9:.2f} GB;"
        f" first loss {run.warm_up['loss/mean']:.5f}, last {run.steps[-1]['loss/mean']:.5f};"
        f" {flat:.0f} tokens a step, {computed:.0f} computed, {trained:.0f} trained",
        flush=True,
    )


def check_same_work(runs: dict[str, Run]) -> None:
    """End the benchmark unless all runs trained as many tokens, and began with the same loss."""
    first_name, *other_names = runs
    first = runs[first_name]
    for name in other_names:
        run = runs[name]
        if run.values("tokens/trained") != first.values("tokens/trained"):
            difference = "the number of trained tokens"
        elif not math.isclose(run.warm_up["loss/mean"], first.warm_up["loss/mean"], rel_tol=LOSS_TOLERANCE):
            difference = "the first loss"
        else:
            continue
        raise SystemExit(
            f"{first_name} and {name} differ in {difference}. They did not do the same work, so the figures above"
            " do not count."
        )


def needed_flops(cost: "ForwardCost", sequences: list[list[int]], step: dict) -> float:
    """Return the FLOPs of a forward pass and a backward pass of twice its cost, with each shared prefix once."""
    # Each distinct prefix stands for one token to compute, which attends to as many tokens as the prefix has.
    # A row ends with its end token, which is predicted but never read, and a newline, which is neither.
    prefixes = {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) - 1)}
    attended_pairs = sum(len(prefix) for prefix in prefixes)
    return 3 * cost.flops(len(prefixes), step["tokens/trained"], attended_pairs)


def print_floors(results: dict[str, dict[str, Run]], conversations: dict[str, list[Conversation]]) -> None:
    # With torch in this process earlier, it would have shared pages with the children, and lowered their PSS.
    from floor import ForwardCost, matmul_rate
    from transformers import AutoTokenizer

    rate = matmul_rate()
    cost = ForwardCost.of(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print(f"Share of the floor: needed FLOPs at this machine's {rate / 1e9:.0f} GFLOP/s, over the time taken")
    for workload, runs in results.items():
        sequences = tokenizer.apply_chat_template(conversations[workload], return_dict=False)
        for name, run in runs.items():
            floor_seconds = []
            for step in run.steps:
                batch = rows_of_step(sequences, step["step"], BATCH_SIZE)
                floor_seconds.append(needed_flops(cost, batch, step) / rate)
            print_share_of_floor(f"{workload}, {name}", run, floor_seconds)


def main() -> None:
    args = parse_arguments(__doc__, list(WORKLOADS), BATCH_SIZE, micro_batches=[1, 2, 4])
    hide_gpus()
    rows = read_gsm8k(args.data, (args.steps + 1) * BATCH_SIZE)
    conversations = {name: build_conversations(rows, WORKLOADS[name].opening) for name in args.workloads}
    results = {}
    for name in conversations:
        print(f"{name}: {BATCH_SIZE} rows a step", flush=True)
        with tempfile.TemporaryDirectory(prefix="sft-step-") as folder:
            results[name] = run_workload(Path(folder), conversations[name], WORKLOADS[name], args)
        print_comparison(results[name])
        check_same_work(results[name])
    print_floors(results, conversations)


if __name__ == "__main__":
    main()

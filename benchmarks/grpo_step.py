"""Times a whole GRPO step of ramet beside TRL's GRPOTrainer, on this machine's CPU.

    python benchmarks/grpo_step.py [--data FOLDER] [--workloads context reasoning] [--steps 5]

Both sides fine-tune the whole model in fp32 on the same GSM8K prompts in the same order, and sample each batch from
the newest weights. The runs are child processes, one after the other, and the first step of each is a warm-up.
Time is compared with TRL at its fastest micro-batch size, and memory with TRL at a micro-batch size of 4.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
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

QUESTIONS_PER_STEP = 2
GROUP_SIZE = 8
BATCH_SIZE = QUESTIONS_PER_STEP * GROUP_SIZE
TEMPERATURE = 1.0
LEARNING_RATE = 1e-6
SEQ_LEN = 2048
MEMORY_BASELINE = "TRL, micro-batch 4"

Prompt = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    """How long the prompts and the replies are."""

    worked_examples: int
    """How many solved questions come before the real one in each prompt."""
    new_tokens: int


WORKLOADS = {
    "context": Workload(worked_examples=2, new_tokens=32),
    "reasoning": Workload(worked_examples=0, new_tokens=128),
}
EXAMPLE_ROWS = max(workload.worked_examples for workload in WORKLOADS.values())


def build_prompts(rows: list[dict[str, str]], workload: Workload) -> list[Prompt]:
    """Return a prompt for each row after the first few, which are the worked examples that all prompts start with."""
    examples = []
    for row in rows[: workload.worked_examples]:
        examples.append({"role": "user", "content": row["question"]})
        examples.append({"role": "assistant", "content": row["answer"]})
    return [[*examples, {"role": "user", "content": row["question"]}] for row in rows[EXAMPLE_ROWS:]]


def ramet_config(prompts_file: Path, workload: Workload) -> dict:
    env = {"id": f"{HERE / 'grpo_env.py'}:from_prompts", "args": {"path": str(prompts_file)}}
    return {
        "seq_len": SEQ_LEN,
        "model": {"name": MODEL},
        "trainer": {"optim": {"lr": LEARNING_RATE}},
        "orchestrator": {
            "batch_size": BATCH_SIZE,
            "group_size": GROUP_SIZE,
            "max_off_policy_steps": 0,
            "train": {
                "sampling": {"max_completion_tokens": workload.new_tokens, "temperature": TEMPERATURE},
                "select": {"shuffle": False},
                "source": [{"name": "gsm8k", "env": env}],
            },
        },
    }


def trl_job(prompts_file: Path, workload: Workload) -> dict:
    return {
        "model": MODEL,
        "prompts": str(prompts_file),
        "lr": LEARNING_RATE,
        "batch_size": BATCH_SIZE,
        "group_size": GROUP_SIZE,
        "max_completion_tokens": workload.new_tokens,
        "temperature": TEMPERATURE,
    }


def run_workload(folder: Path, prompts: list[Prompt], workload: Workload, args: argparse.Namespace) -> dict[str, Run]:
    """Run the sides that the flags ask for, print each as it ends, and return them by name."""
    prompts_file = folder / "prompts.json"
    prompts_file.write_text(json.dumps(prompts))
    runs = {}
    if args.only != "trl":
        runs["ramet"] = run_ramet("rl", ramet_config(prompts_file, workload), folder, args.steps)
        print_run("ramet", runs["ramet"])
    if args.only != "ramet":
        for micro_batch in sorted(set(args.trl_micro_batches)):
            name = f"TRL, micro-batch {micro_batch}"
            runs[name] = run_trl("grpo_trl.py", trl_job(prompts_file, workload), folder, args.steps, micro_batch)
            print_run(name, runs[name])
    return runs


def print_run(name: str, run: Run) -> None:
    print(
        f"  {name}: steps of {format_numbers(run.values('time/step'))} s"
        f" (medians: sampling {median(run.values('time/wait')):.1f}, training {median(run.values('time/train')):.1f});"
        f" replies of {mean(run.values('tokens/sampled')) / BATCH_SIZE:.1f} tokens;"
        f" peak PSS {run.peak_bytes / 1e9:.2f} GB",
        flush=True,
    )


def needed_flops(cost: "ForwardCost", prompts: list[list[int]], step: dict) -> float:
    """Return the FLOPs of a step that computes each token once in each pass.

    One forward pass samples. Training takes another, and a backward pass of twice that cost.
    Attention is estimated as if every reply had the step's mean length.
    """
    # Each distinct prefix stands for one token to compute, which attends to as many tokens as the prefix has.
    prefixes = {tuple(ids[:length]) for ids in prompts for length in range(1, len(ids) + 1)}
    reply_inputs = step["tokens/sampled"] / BATCH_SIZE - 1  # A reply's last token is predicted, but never read.
    tokens = len(prefixes) + BATCH_SIZE * reply_inputs
    # Replies that start alike need fewer tokens still, which only ramet's own count shows.
    tokens = min(tokens, step.get("tokens/computed", tokens))
    prompt_pairs = sum(len(prefix) for prefix in prefixes)
    reply_pairs = sum(GROUP_SIZE * reply_inputs * (len(ids) + (reply_inputs + 1) / 2) for ids in prompts)
    return 4 * cost.flops(tokens, step["tokens/sampled"], prompt_pairs + reply_pairs)


def check_prompts(name: str, prompts: list[list[int]], step: dict) -> None:
    """End the benchmark unless a side's own count of tokens fits the prompts that the step was meant to have."""
    expected = GROUP_SIZE * sum(len(ids) for ids in prompts) + step["tokens/sampled"]
    if step["tokens/flat"] not in (expected, expected - BATCH_SIZE):  # A side may leave out each reply's last token.
        raise SystemExit(
            f"{name} had {step['tokens/flat']} tokens at step {step['step']}, where its prompts and replies make"
            f" {expected}. The two sides did not do the same work, so the figures above do not count."
        )


def print_floors(results: dict[str, dict[str, Run]], prompts: dict[str, list[Prompt]]) -> None:
    # With torch in this process earlier, it would have shared pages with the children, and lowered their PSS.
    from floor import ForwardCost, matmul_rate
    from transformers import AutoTokenizer

    rate = matmul_rate()
    cost = ForwardCost.of(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print(f"Share of the floor: needed FLOPs at this machine's {rate / 1e9:.0f} GFLOP/s, over the time taken")
    for workload, runs in results.items():
        prompt_ids = tokenizer.apply_chat_template(prompts[workload], add_generation_prompt=True, return_dict=False)
        for name, run in runs.items():
            floor_seconds = []
            for step in run.steps:
                step_prompts = rows_of_step(prompt_ids, step["step"], QUESTIONS_PER_STEP)
                check_prompts(name, step_prompts, step)
                floor_seconds.append(needed_flops(cost, step_prompts, step) / rate)
            print_share_of_floor(f"{workload}, {name}", run, floor_seconds)


def main() -> None:
    args = parse_arguments(__doc__, list(WORKLOADS), BATCH_SIZE, micro_batches=[2, 4])
    hide_gpus()
    rows = read_gsm8k(args.data, EXAMPLE_ROWS + (args.steps + 1) * QUESTIONS_PER_STEP)
    prompts = {name: build_prompts(rows, WORKLOADS[name]) for name in args.workloads}
    results = {}
    for name in prompts:
        workload = WORKLOADS[name]
        print(f"{name}: {workload.worked_examples} worked examples, {workload.new_tokens} new tokens", flush=True)
        with tempfile.TemporaryDirectory(prefix="grpo-step-") as folder:
            results[name] = run_workload(Path(folder), prompts[name], workload, args)
        print_comparison(results[name], MEMORY_BASELINE)
    print_floors(results, prompts)


if __name__ == "__main__":
    main()

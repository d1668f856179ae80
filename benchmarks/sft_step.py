"""Times a whole SFT step of ramet beside TRL's SFTTrainer, on this machine's CPU.

    python benchmarks/sft_step.py [--data FOLDER] [--workloads plain system] [--steps 5]

Both sides fine-tune the whole model in fp32 on the same GSM8K rows at each step, with the loss on the answer and its
end token. Each run is a child process of its own, one after the other; its first step is a warm-up.
TRL's fastest micro-batch size is the peer for both time and memory.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from measure import run_for_peak_memory
from side_by_side import MODEL, Run, listed, parse_arguments, print_comparison, read_gsm8k

HERE = Path(__file__).resolve().parent
BATCH_SIZE = 16
SEQ_LEN = 2048
# No weight decay, since TRL spares the norms from it and ramet does not.
OPTIM = {"lr": 2e-5, "weight_decay": 0.0, "betas1": 0.9, "betas2": 0.999, "max_norm": 1.0}
# Each side has its micro-batch size chosen. On plain rows, memory counts too, and 400 tokens are about two rows.
MICRO_BATCH_TOKENS = {"plain": 400, "system": "auto"}
LOSS_TOLERANCE = 1e-4  # relative: fp32 sums in another order

Conversation = list[dict[str, str]]

# What comes before each question. Given no system prompt, the model's template puts in a one-line prompt of its own.
WORKLOADS: dict[str, Conversation] = {
    "plain": [],
    "system": [{"role": "system", "content": (HERE / "sft_system_prompt.txt").read_text().strip()}],  # 300 tokens
}


def build_conversations(rows: list[dict[str, str]], opening: Conversation) -> list[Conversation]:
    return [
        [*opening, {"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in rows
    ]


def run_ramet(folder: Path, rows: Path, steps: int, tokens: int | str) -> Run:
    config = {
        "max_steps": steps + 1,
        "micro_batch_tokens": tokens,
        "output_dir": str(folder),
        "run": {"name": "ramet"},
        "model": {"name": MODEL},
        "optim": {"type": "adamw", **OPTIM},
        "data": {"name": str(rows), "batch_size": BATCH_SIZE, "seq_len": SEQ_LEN, "shuffle": False},
    }
    file = folder / "ramet.json"
    file.write_text(json.dumps(config))
    peak = run_for_peak_memory([sys.executable, "-m", "ramet", "sft", "@", str(file)], folder / "ramet.log")
    return Run.read(folder / "ramet" / "metrics.jsonl", steps, peak)


def run_trl(folder: Path, rows: Path, steps: int, micro_batch: int) -> Run:
    output = folder / f"trl-{micro_batch}"
    output.mkdir()
    job = {
        "model": MODEL,
        "rows": str(rows),
        "output_dir": str(output),
        "max_steps": steps + 1,
        "optim": OPTIM,
        "batch_size": BATCH_SIZE,
        "micro_batch": micro_batch,
    }
    file = output / "job.json"
    file.write_text(json.dumps(job))
    peak = run_for_peak_memory([sys.executable, str(HERE / "sft_trl.py"), str(file)], output / "log")
    return Run.read(output / "metrics.jsonl", steps, peak)


def run_workload(folder: Path, conversations: list[Conversation], args: argparse.Namespace) -> dict[str, Run]:
    folder.mkdir()
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    runs = {}
    if args.only != "trl":
        runs["ramet"] = run_ramet(folder, file, args.steps, MICRO_BATCH_TOKENS[folder.name])
        print_run("ramet", runs["ramet"])
    if args.only != "ramet":
        for micro_batch in sorted(set(args.trl_micro_batches)):
            name = f"TRL, micro-batch {micro_batch}"
            runs[name] = run_trl(folder, file, args.steps, micro_batch)
            print_run(name, runs[name])
    return runs


def print_run(name: str, run: Run) -> None:
    flat, computed, trained = (mean(run.values(f"tokens/{kind}")) for kind in ("flat", "computed", "trained"))
    print(
        f"  {name}: steps of {listed(run.values('time/step'))} s; peak PSS {run.peak_bytes / 1e9:.2f} GB;"
        f" first loss {run.warm_up['loss/mean']:.5f}, last {run.steps[-1]['loss/mean']:.5f};"
        f" {flat:.0f} tokens a step, {computed:.0f} computed, {trained:.0f} trained",
        flush=True,
    )


def check_same_work(runs: dict[str, Run]) -> None:
    (first_name, first), *others = runs.items()
    for name, run in others:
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


def needed_flops(cost, sequences: list[list[int]], step: dict) -> float:
    """A forward and a backward pass (twice its cost), with each shared prefix once."""
    # A row ends with its end token, which is predicted but never read, and a newline, which is neither.
    nodes = {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) - 1)}
    return 3 * cost.flops(len(nodes), step["tokens/trained"], sum(map(len, nodes)))


def print_floors(results: dict[str, dict[str, Run]], conversations: dict[str, list[Conversation]]) -> None:
    # Imported only now: torch in this process would share pages with the children, and lower their PSS.
    from floor import ForwardCost, matrix_rate
    from transformers import AutoTokenizer

    rate, cost, tokenizer = matrix_rate(), ForwardCost.of(MODEL), AutoTokenizer.from_pretrained(MODEL)
    print(f"Share of the floor: needed FLOPs at this machine's {rate / 1e9:.0f} GFLOP/s, over the time taken")
    for workload, runs in results.items():
        ids = tokenizer.apply_chat_template(conversations[workload], return_dict=False)
        for name, run in runs.items():
            floors, shares = [], []
            for step in run.steps:
                batch = ids[(step["step"] - 1) * BATCH_SIZE :][:BATCH_SIZE]
                floors.append(needed_flops(cost, batch, step) / rate)
                shares.append(floors[-1] / step["time/step"])
            print(f"  {workload}, {name}: {median(shares):.0%} (floors of {listed(floors)} s)")


def main() -> None:
    args = parse_arguments(__doc__, list(WORKLOADS), BATCH_SIZE, micro_batches=[1, 2, 4])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # ramet would take a GPU if it saw one
    rows = read_gsm8k(args.data, (args.steps + 1) * BATCH_SIZE)
    conversations = {name: build_conversations(rows, WORKLOADS[name]) for name in args.workloads}
    results = {}
    with tempfile.TemporaryDirectory(prefix="sft-step-") as scratch:
        for name in conversations:
            print(f"{name}: {BATCH_SIZE} rows a step", flush=True)
            results[name] = run_workload(Path(scratch, name), conversations[name], args)
            print_comparison(results[name])
            check_same_work(results[name])
    print_floors(results, conversations)


if __name__ == "__main__":
    main()

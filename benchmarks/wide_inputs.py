"""Measures what top-p adds to an RL run on a flat distribution, and what a huge SFT row costs to cut or to refuse.

    python benchmarks/wide_inputs.py [--episodes 16 160] [--characters 4000000 15900000]

Both use a random model of one layer, with SmolLM2's tokenizer and its 49,152 tokens, so that the model hides no cost.
Give either flag without numbers to leave its half out.
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common import MODEL, argument_parser, english_words
from measure import run_for_peak_memory

CONTEXT = 131_072
REPLY_TOKENS = 128
CUT_LENGTH = 2048
CHARACTERS_PER_EXCHANGE = 88
"""A user's message and a reply of six characters each take about this much JSON."""


def environment():
    """Return the environment of the RL runs. Its rewards are noise, so that every group trains."""
    from ramet import Environment

    async def rollout(task, policy):
        await policy.chat([{"role": "user", "content": f"Task {task['number']}"}])
        return random.Random(policy.seed).random()

    return Environment(tasks=[{"number": number} for number in range(1000)], rollout=rollout)


def conversation(*contents: str) -> dict:
    """Return a row in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]}


def huge_rows(characters: int) -> Iterator[tuple[str, dict]]:
    """Yield each kind of row with its name. A row has about that many characters of JSON."""
    rng = random.Random(0)
    prose = " ".join(rng.choices(english_words(), k=characters // 4))[:characters]
    yield "plain text", {"text": prose}
    yield "one word", {"text": "a" * characters}
    yield "white space", {"text": "a" + " " * characters + "b"}
    yield "huge reply", conversation("Go on.", prose)
    yield "huge prompt", conversation(prose, "Yes.")
    message_count = 2 * (characters // CHARACTERS_PER_EXCHANGE)
    yield "many messages", conversation(*(f"{index:06}" for index in range(message_count)))


# Each of the next three functions runs in a child process of its own.


def save_model(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        initializer_range=0.1,
        max_position_embeddings=CONTEXT,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")


def train_one_step(folder: Path, top_p: float, episodes: int) -> dict:
    """Run `ramet rl` for one step, and return that step's metrics."""
    import ramet
    from ramet.rundir.json_lines import read_lines

    sampling = {"max_completion_tokens": REPLY_TOKENS, "top_p": top_p}
    source = {"name": "flat", "env": {"id": f"{__file__}:environment"}}
    config = {
        "max_steps": 1,
        "seq_len": 2048,
        "output_dir": str(folder / f"top-p-{top_p}-{episodes}"),
        "model": {"name": str(folder / "model")},
        "orchestrator": {"batch_size": episodes, "group_size": 4, "train": {"sampling": sampling, "source": [source]}},
    }
    run = ramet.run("rl", config)
    return next(line for line in read_lines(run / "metrics.jsonl") if line["step"])


def read_huge_rows(folder: Path, characters: int) -> dict[str, list[str]]:
    """Read each row from a file as a step does, with `data.seq_len` and without. Say what became of it, and when."""
    from transformers import AutoTokenizer

    from ramet.chat.renderer import Renderer
    from ramet.data.config import DataConfig
    from ramet.data.sft_dataset import open_sft_dataset
    from ramet.errors import UserError
    from ramet.orchestrate.sft_loader import ModelLimits, SFTLoader

    renderer = Renderer(AutoTokenizer.from_pretrained(folder / "model"))

    def read(file: Path, seq_len: int | None) -> str:
        config = DataConfig(name=str(file), seq_len=seq_len)
        try:
            loader = SFTLoader(config, open_sft_dataset(config, 0), renderer, ModelLimits(CONTEXT))
            row_counts = loader.batch(0, 1).row_counts
        except UserError as error:
            if "the model takes at most" not in str(error):
                raise
            return "refused"
        if row_counts["cut"]:
            return "cut"
        return "dropped" if row_counts["dropped"] else "whole"

    outcomes = {}
    for kind, row in huge_rows(characters):
        file = folder / f"{kind}-{characters}.jsonl"
        file.write_text(json.dumps(row) + "\n", "utf-8")
        outcomes[kind] = []
        for seq_len in (CUT_LENGTH, None):
            started = time.process_time()
            outcome = read(file, seq_len)
            outcomes[kind].append(f"{outcome} in {time.process_time() - started:.1f} s")
        file.unlink()
    return outcomes


CHILD_FUNCTIONS = {function.__name__: function for function in (save_model, train_one_step, read_huge_rows)}


class ChildRun(NamedTuple):
    """What a function returned in a child process, and what that whole process cost."""

    result: Any
    processor_seconds: float
    peak_megabytes: float


def run_in_child(function: Callable, folder: Path, *arguments: object) -> ChildRun:
    log = folder / "child.log"
    call = json.dumps([function.__name__, str(folder), *arguments])
    seconds_before = processor_seconds_of_children()
    peak_bytes = run_for_peak_memory([sys.executable, __file__, "--child", call], log)
    seconds = processor_seconds_of_children() - seconds_before
    result = json.loads(log.read_text("utf-8").splitlines()[-1])
    return ChildRun(result, seconds, peak_bytes / 1e6)


def processor_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_top_p(folder: Path, episodes: int) -> None:
    def train(top_p: float) -> ChildRun:
        run = run_in_child(train_one_step, folder, top_p, episodes)
        print(
            f"  top_p = {top_p}: {run.processor_seconds:.1f} s of processor time,"
            f" a step of {run.result['time/step']:.1f} s, {run.peak_megabytes:.0f} MB,"
            f" mismatch_kl {run.result['mismatch_kl/mean']:.0e}"
        )
        return run

    print(f"{episodes * REPLY_TOKENS:,} sampled tokens:")
    plain = train(1.0)
    truncated = train(0.95)
    more_time = truncated.processor_seconds / plain.processor_seconds - 1
    more_step_time = truncated.result["time/step"] / plain.result["time/step"] - 1
    more_memory = truncated.peak_megabytes / plain.peak_megabytes - 1
    print(
        f"  Top-p adds {more_time:.0%} to the run's time, {more_step_time:.0%} to the step's,"
        f" and {more_memory:.0%} to the memory."
    )


def measure_huge_rows(folder: Path, characters: int) -> None:
    run = run_in_child(read_huge_rows, folder, characters)
    print(
        f"Rows of {characters / 1e6:.0f} MB, with data.seq_len = {CUT_LENGTH} and without."
        f" Peak memory {run.peak_megabytes:.0f} MB."
    )
    for kind, outcomes in run.result.items():
        print(f"  {kind}: {', '.join(outcomes)}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, nargs="*", default=[16, 160], help="batch sizes of the RL step")
    parser.add_argument("--characters", type=int, nargs="*", default=[4_000_000, 15_900_000], help="sizes of a row")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, folder, *arguments = args.child
        print(json.dumps(CHILD_FUNCTIONS[name](Path(folder), *arguments)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_in_child(save_model, folder)
        for episodes in args.episodes:
            measure_top_p(folder, episodes)
        for characters in args.characters:
            measure_huge_rows(folder, characters)


if __name__ == "__main__":
    main()

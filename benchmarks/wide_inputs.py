"""What top-p adds to a run on a flat distribution, and what a huge SFT row costs to cut or to refuse.

Both use a one-layer random model with SmolLM2's tokenizer and its 49,152 tokens, so that the model hides no cost.
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from measure import run_for_peak_memory

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 131_072
REPLY_TOKENS = 128


def environment():
    from ramet import Environment

    async def rollout(task, policy):
        await policy.chat([{"role": "user", "content": f"Task {task['number']}"}])
        return random.Random(policy.seed).random()

    return Environment(tasks=[{"number": number} for number in range(1000)], rollout=rollout)


def save_model(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, max_position_embeddings=CONTEXT, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")


def train(folder: Path, top_p: float, episodes: int) -> dict:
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
    step = next(line for line in read_lines(ramet.run("rl", config) / "metrics.jsonl") if line["step"])
    return {"step": step["time/step"], "mismatch": step["mismatch_kl/mean"]}


def huge_rows(size: int):
    """Yield each kind of row, with about `size` characters of JSON."""
    words = [word for word in (Path(__file__).parents[1] / "README.md").read_text("utf-8").split() if word.isalpha()]
    prose = " ".join(random.Random(0).choices(words, k=size // 4))[:size]

    def chat(*contents):
        roles = ("user", "assistant")
        return {"messages": [{"role": roles[place % 2], "content": text} for place, text in enumerate(contents)]}

    yield "plain text", {"text": prose}
    yield "one word", {"text": "a" * size}
    yield "white space", {"text": "a" + " " * size + "b"}
    yield "huge reply", chat("Go on.", prose)
    yield "huge prompt", chat(prose, "Yes.")
    yield "many messages", chat(*(f"{place:06}" for place in range(size // 88 * 2)))


def read_rows(folder: Path, size: int) -> dict:
    """Read each row from a file as a step does: once cut to 2,048 tokens, and once refused for the model's context."""
    from transformers import AutoTokenizer

    from ramet.chat.renderer import Renderer
    from ramet.data.config import DataConfig
    from ramet.data.sft_dataset import open_sft_dataset
    from ramet.errors import UserError
    from ramet.orchestrate.sft_loader import ModelLimits, SFTLoader

    renderer = Renderer(AutoTokenizer.from_pretrained(folder / "model"))
    results = {}
    for kind, row in huge_rows(size):
        file = folder / f"{kind}-{size}.jsonl"
        file.write_text(json.dumps(row) + "\n", "utf-8")
        for seq_len in (2048, None):
            started = time.process_time()
            config = DataConfig(name=str(file), seq_len=seq_len)
            try:
                rows = (
                    SFTLoader(config, open_sft_dataset(config, 0), renderer, ModelLimits(CONTEXT))
                    .batch(0, 1)
                    .row_counts
                )
                fate = "cut" if rows["cut"] else "dropped" if rows["dropped"] else "whole"
            except UserError as error:
                assert "the model takes at most" in str(error), error
                fate = "refused"
            results.setdefault(kind, []).append(f"{fate} in {time.process_time() - started:.1f} s")
        file.unlink()
    return results


def in_child(folder: Path, function, *arguments) -> tuple[dict, float, float]:
    """Return what the function returns in a new process, with that process's processor seconds and its peak MB."""
    log = folder / "child.log"
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, str(folder), *arguments])]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    peak = run_for_peak_memory(command, log)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return json.loads(log.read_text("utf-8").splitlines()[-1]), seconds, peak / 1e6


def compare_top_p(folder: Path, episodes: int) -> None:
    print(f"{episodes * REPLY_TOKENS:,} sampled tokens:")
    costs = []
    for top_p in (1.0, 0.95):
        result, seconds, megabytes = in_child(folder, train, top_p, episodes)
        costs.append((seconds, result["step"], megabytes))
        print(
            f"  top_p = {top_p}: {seconds:.1f} s of processor time, a step of {result['step']:.1f} s, "
            f"{megabytes:.0f} MB, mismatch_kl {result['mismatch']:.0e}"
        )
    run, step, memory = (after / before - 1 for before, after in zip(*costs, strict=True))
    print(f"  Top-p adds {run:.0%} to the run's time, {step:.0%} to the step's, and {memory:.0%} to the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="*", default=[16, 160])
    parser.add_argument("--characters", type=int, nargs="*", default=[4_000_000, 15_900_000])
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, folder, *arguments = options.child
        print(json.dumps(globals()[name](Path(folder), *arguments)))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        in_child(folder, save_model)
        for episodes in options.episodes:
            compare_top_p(folder, episodes)
        for size in options.characters:
            results, _, megabytes = in_child(folder, read_rows, size)
            print(f"Rows of {size / 1e6:.0f} MB, with data.seq_len = 2048 and without. Peak memory {megabytes:.0f} MB.")
            for kind, fates in results.items():
                print(f"  {kind}: {', '.join(fates)}")


if __name__ == "__main__":
    main()

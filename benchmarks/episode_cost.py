"""Measures how the cost of an RL step grows with the size of its tasks, and with the number of its turns.

    python benchmarks/episode_cost.py [--template FILE.jinja] [--only tasks|skipped|subtracted] [--turns 20]

Memory is the peak PSS of all processes, in runs of 4 tasks with 8 episodes each.

Disk and time come from runs whose steps have 8 episodes each. A first step pays for what is done once, so that no
start-up cost flatters the ratio. Time is the processor time of the launcher and its worker over whole steps. It covers
rendering, the scheduler, the prefix cache, packing the trainer's samples, and all logging. It is measured in two ways:

- "skipped" leaves out the model's passes. The engine gives fixed tokens, and the samples are packed but never run.
- "subtracted" runs the model, and subtracts the time of its passes. This reads higher. The passes grow with the square
  of the length, they leave the processor's caches cold, and meanwhile `live.json` is written every few seconds.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil
from common import RAMET, argument_parser
from measure import run_for_peak_memory

from ramet import Environment

LARGE_TASK_BYTES = 10_000_000
CONFIG = """
seq_len = 16384
model.name = "{folder}/model"
output_dir = "{folder}"
inference.kv_cache_tokens = 100_000  # "auto" would measure a pass of the model, which may be skipped.
trainer.optim.lr = 1e-4
[orchestrator]
group_size = 8
max_off_policy_steps = 0
train.sampling.max_completion_tokens = 4
[[orchestrator.train.source]]
name = "cost"
select.shuffle = false
env.id = "{script}:environment"
"""
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


# The environment, which the run's worker loads from this file


class Tasks:
    """Numbered tasks of one size. Each is made only when it is asked for."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict:
        return {"id": index, "text": "x" * self._size}


def environment(task_bytes: int = 0, turns: list[int] | None = None) -> Environment:
    """Return an environment in which the episodes of task `i` have `turns[i]` turns, or by default one."""

    async def rollout(task, policy):
        messages = [{"role": "user", "content": f"Task {task['id']}"}]
        turn_count = turns[task["id"]] if turns else 1
        for turn in range(turn_count):
            reply = await policy.chat(messages)
            messages += [reply.message, {"role": "user", "content": f"{turn:03}"}]
        return policy.seed / 2**32

    return Environment(tasks=Tasks(task_bytes), rollout=rollout)


# The timed run, which is a child process


class ThreadTimer:
    """Adds up the processor time of the functions that it wraps, on whichever thread they run."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, function: Callable) -> Callable:
        @wraps(function)
        def timed(*arguments, **keywords):
            started = time.thread_time()
            try:
                return function(*arguments, **keywords)
            finally:
                self.seconds += time.thread_time() - started

        return timed


def skip_the_model() -> None:
    """Replace the engine's and the trainer's passes by functions that compute nothing."""
    from ramet.sample.engine.model_runner import ModelRunner
    from ramet.sample.engine.sampler import SampledToken
    from ramet.train import trainer
    from ramet.train.micro_batches import RankBatch

    def fixed_tokens(self, batch):
        token_ids = [40 + (seq.request.seed + len(seq.tokens)) % 50 for seq in batch.to_sample]
        return [SampledToken(token_id, -1.0, None, {}) for token_id in token_ids]

    ModelRunner.run = fixed_tokens
    RankBatch.micro_batches = lambda self, mesh: []
    trainer.clip_gradient = lambda *arguments: 0.0


def launch_with_timers(report: Path, arguments: list[str]) -> None:
    """Run `ramet` in this process. As each step begins, add the processor time so far outside the model to `report`."""
    from ramet.cli import main as cli
    from ramet.recipes.rl import RLRecipe
    from ramet.sample.engine.core import Engine
    from ramet.sample.engine.model_runner import ModelRunner
    from ramet.train.trainer import ForestTrainer

    # The session packs a batch before it calls the trainer, so packing counts as time outside the model.
    in_model = ThreadTimer()
    ModelRunner.run = in_model.wrap(ModelRunner.run)
    Engine.publish = in_model.wrap(Engine.publish)
    ForestTrainer.forward_backward = in_model.wrap(ForestTrainer.forward_backward)
    ForestTrainer.optim_step = in_model.wrap(ForestTrainer.optim_step)

    step_starts = []
    real_step = RLRecipe.step

    async def recorded_step(self, step):
        worker_times = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
        worker_seconds = sum(times.user + times.system for times in worker_times)
        step_starts.append(time.process_time() + worker_seconds - in_model.seconds)
        report.write_text(json.dumps(step_starts))
        return await real_step(self, step)

    RLRecipe.step = recorded_step
    sys.argv = ["ramet", *arguments]
    cli.main()


# The measurements


def save_model(folder: Path, chat_template: str) -> None:
    """Save a random Llama of one narrow layer, with a tokenizer that has a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    special_tokens = ["<|im_start|>", "<|im_end|>"]
    tokens = special_tokens + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat_template)
    tokenizer.save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(tokens),
        eos_token_id=1,
        max_position_embeddings=16384,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def rl_arguments(folder: Path, name: str, steps: int, batch_size: int, env_args: dict) -> list[str]:
    """Return the arguments of `ramet` for one run on the config in `folder`."""
    arguments = ["rl", "@", str(folder / "rl.toml"), "--run.name", name]
    arguments += ["--max_steps", str(steps), "--orchestrator.batch_size", str(batch_size)]
    arguments += ["--orchestrator.train.source.cost.env.args", json.dumps(env_args)]
    return arguments


def measure_tasks(folder: Path) -> None:
    """Print the peak memory of a step with small tasks, and with large ones."""

    def peak_megabytes(task_bytes: int) -> float:
        name = f"tasks-{task_bytes}"
        arguments = rl_arguments(folder, name, steps=1, batch_size=32, env_args={"task_bytes": task_bytes})
        return run_for_peak_memory([*RAMET, *arguments], folder / "log") / 1e6

    small = peak_megabytes(1)
    large = peak_megabytes(LARGE_TASK_BYTES)
    print(f"Memory: {small:.0f} MB, and {large:.0f} MB with tasks of 10 MB: {large - small:+.0f} MB")


def measure_turns(folder: Path, method: str, short_turns: int) -> None:
    """Print the cost of steps with short episodes, and of steps whose episodes have ten times as many turns."""
    long_turns = 10 * short_turns
    schedules = {
        "skipped": ([short_turns] * 5 + [long_turns]) * 2,
        "subtracted": [short_turns] * 3 + [long_turns],
    }
    timed_turns = schedules[method]
    # The first step is a warm-up, and the last only marks the end of the one before it.
    turns = [2, *timed_turns, 2]

    report = folder / "step_starts.json"
    arguments = rl_arguments(folder, method, steps=len(turns), batch_size=8, env_args={"turns": turns})
    run_for_peak_memory([sys.executable, __file__, "--timed", method, str(report), *arguments], folder / "log")

    def print_growth(title: str, unit: str, timed_costs: list[float]) -> None:
        steps = list(zip(timed_turns, timed_costs, strict=True))
        short = fmean(cost for count, cost in steps if count == short_turns)
        long = fmean(cost for count, cost in steps if count == long_turns)
        print(
            f"{title}: {short:.2f} {unit} for {short_turns} turns, and {long:.2f} {unit} for {long_turns}:"
            f" {long / short:.1f} times"
        )

    if method == "skipped":
        megabytes = [0.0] * len(turns)
        for line in (folder / method / "episodes.jsonl").read_bytes().splitlines():
            megabytes[json.loads(line)["step"] - 1] += len(line) / 1e6
        print_growth("Disk", "MB", megabytes[1:-1])
    step_starts = json.loads(report.read_text())
    seconds = [end - start for start, end in pairwise(step_starts[1:])]
    print_growth(f"Time outside the model, which is {method}", "s", seconds)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--template", type=Path, help="a chat template that ends turns with <|im_end|>")
    parser.add_argument("--only", choices=["tasks", "skipped", "subtracted"])
    parser.add_argument("--turns", type=int, default=20, help="turns of a short episode; a long one has ten times more")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # The model then runs only on the thread that is timed.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_model(folder / "model", args.template.read_text() if args.template else CHATML)
        (folder / "rl.toml").write_text(CONFIG.format(folder=folder, script=Path(__file__).resolve()))
        if args.only in (None, "tasks"):
            measure_tasks(folder)
        for method in ("skipped", "subtracted"):
            if args.only in (None, method):
                measure_turns(folder, method, args.turns)


def timed_child(method: str, report: str, *arguments: str) -> None:
    if method == "skipped":
        skip_the_model()
    launch_with_timers(Path(report), list(arguments))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--timed"]:
        timed_child(*sys.argv[2:])
    else:
        main()

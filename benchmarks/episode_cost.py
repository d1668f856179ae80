"""How an RL step's cost grows with the size of its tasks and the number of its turns.

    python benchmarks/episode_cost.py [--template FILE.jinja]

Memory is the peak PSS of all processes, in runs of 4 tasks with 8 episodes each.

Disk and time come from runs whose steps have 8 episodes each. A first step pays for what is done once, so that no
start-up cost flatters the ratio. Time is the processor time of the launcher and its worker over whole steps. It covers
rendering, the scheduler, the prefix cache, packing the trainer's samples, and all logging. It is measured in two ways:

- With the model's passes skipped: the engine draws fixed tokens, and the trainer packs its samples and runs none.
- With the model run, and the time of its passes subtracted. This reads higher. The passes grow with the square of the
  length, and meanwhile `live.json` is written every few seconds, and they leave the processor's caches cold.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from functools import wraps
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil

from ramet import Environment

SKIPPED_TURNS = [2, *([20] * 5 + [200]) * 2, 2]
"""The turns of each step's episodes, where the model is skipped. The last step only marks the end of the one before."""
SUBTRACTED_TURNS = [2, 20, 20, 20, 200, 2]
CONFIG = """
seq_len = 16384
model.name = "{folder}/model"
output_dir = "{folder}"
inference.kv_cache_tokens = 100_000  # "auto" measures a pass of the model, which may be skipped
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


class Tasks:
    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict:
        return {"id": index, "text": "x" * self._size}


def environment(task_bytes: int = 0, turns: list[int] | None = None) -> Environment:
    async def rollout(task, policy):
        messages = [{"role": "user", "content": f"Task {task['id']}"}]
        for turn in range(turns[task["id"]] if turns else 1):
            reply = await policy.chat(messages)
            messages += [reply.message, {"role": "user", "content": f"{turn:03}"}]
        return policy.seed / 2**32

    return Environment(tasks=Tasks(task_bytes), rollout=rollout)


def skip_the_model() -> None:
    from ramet.sample.engine.model_runner import ModelRunner
    from ramet.sample.engine.sampler import SampledToken
    from ramet.train import trainer

    def run(self, plan):
        return [SampledToken(40 + (job.request.seed + len(job.tokens)) % 50, -1.0, None, {}) for job in plan.to_sample]

    ModelRunner.run = run
    trainer.own_forests = lambda forests, mesh: []
    trainer.clip_gradient = lambda *arguments: 0.0


def launch_with_timers(report: Path, arguments: list[str]) -> None:
    """Run `ramet` in this process, and write down the processor time that had passed as each step began."""
    from ramet.cli.main import main
    from ramet.orchestrate.orchestrator import Orchestrator
    from ramet.sample.engine.core import Engine
    from ramet.sample.engine.model_runner import ModelRunner
    from ramet.train import trainer

    in_model = Counter()
    marks = []

    def count(owner, name: str, sign: int) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def timed(*arguments, **keywords):
            started = time.thread_time()
            try:
                return function(*arguments, **keywords)
            finally:
                in_model[name] += sign * (time.thread_time() - started)

        setattr(owner, name, timed)

    count(ModelRunner, "run", 1)
    count(Engine, "publish", 1)
    count(trainer.ForestTrainer, "step", 1)
    count(trainer, "forests_for", -1)
    count(trainer, "StepLoss", -1)
    prepare = Orchestrator.prepare

    async def marked(self, step):
        workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
        marks.append(time.process_time() + workers - in_model.total())
        report.write_text(json.dumps(marks))
        return await prepare(self, step)

    Orchestrator.prepare = marked
    sys.argv = ["ramet", *arguments]
    main()


def make_model(folder: Path, template: Path | None) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    special = ["<|im_start|>", "<|im_end|>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    chatml = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    )
    text = template.read_text() if template else chatml
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=text).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokens), eos_token_id=1, max_position_embeddings=16384, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def measure_tasks(folder: Path) -> None:
    from measure import run_for_peak_memory

    peaks = []
    for size in (1, 10_000_000):
        command = [sys.executable, "-m", "ramet", "rl", "@", str(folder / "rl.toml"), "--run.name", f"tasks-{size}"]
        command += ["--max_steps", "1", "--orchestrator.batch_size", "32"]
        command += ["--orchestrator.train.source.cost.env.args.task_bytes", str(size)]
        peaks.append(run_for_peak_memory(command, folder / "log") / 1e6)
    print(f"Memory: {peaks[0]:.0f} MB, and {peaks[1]:.0f} MB with tasks of 10 MB: {peaks[1] - peaks[0]:+.0f} MB")


def measure_turns(folder: Path, way: str, turns: list[int]) -> None:
    from measure import run_for_peak_memory

    report = folder / "marks.json"
    command = [sys.executable, __file__, "--timed", way, str(report), "rl", "@", str(folder / "rl.toml")]
    command += ["--run.name", way, "--max_steps", str(len(turns)), "--orchestrator.batch_size", "8"]
    command += ["--orchestrator.train.source.cost.env.args", json.dumps({"turns": turns})]
    run_for_peak_memory(command, folder / "log")

    def compare(title: str, unit: str, by_step: list[float]) -> None:
        steps = list(zip(turns, by_step, strict=False))
        short, long = (fmean(value for count, value in steps if count == wanted) for wanted in (20, 200))
        print(f"{title}: {short:.2f} {unit} for 20 turns, and {long:.2f} {unit} for 200: {long / short:.1f} times")

    if way == "skipped":
        disk = [0.0] * len(turns)
        for line in (folder / way / "episodes.jsonl").read_bytes().splitlines():
            disk[json.loads(line)["step"] - 1] += len(line) / 1e6
        compare("Disk", "MB", disk)
    marks = json.loads(report.read_text())
    compare(f"Time outside the model, which is {way}", "s", [after - before for before, after in pairwise(marks)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--template", type=Path, help="a chat template that ends turns with <|im_end|>")
    parser.add_argument("--only", choices=["tasks", "skipped", "subtracted"])
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # The model then runs on the thread that is timed.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model", options.template)
        (folder / "rl.toml").write_text(CONFIG.format(folder=folder, script=Path(__file__).resolve()))
        if options.only in (None, "tasks"):
            measure_tasks(folder)
        for way, turns in (("skipped", SKIPPED_TURNS), ("subtracted", SUBTRACTED_TURNS)):
            if options.only in (None, way):
                measure_turns(folder, way, turns)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--timed"]:
        if sys.argv[2] == "skipped":
            skip_the_model()
        launch_with_timers(Path(sys.argv[3]), sys.argv[4:])
    else:
        main()

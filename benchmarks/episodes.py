"""How many episodes a second the orchestrator moves, and whether its memory grows.

    python benchmarks/episodes.py [--episodes 100000] [--inflight 2000]

Everything is real but the two parts that compute: a worker process plays the episodes, SmolLM2's template and
tokenizer render them, GRPO makes samples, and every episode is written to the run directory. The sampler is scripted
to answer with 32 tokens after about a second, and the trainer does nothing.
"""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import aclosing, closing
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from ramet.algorithms.grpo import GRPO
from ramet.chat.renderer import Renderer
from ramet.config.loader import load_dict
from ramet.monitor.config import ReportingConfig
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.chat_clients import TokenChatClient
from ramet.orchestrate.config import ConcurrencyConfig, OrchestratorConfig
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.orchestrator import Orchestrator
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source, running_sources
from ramet.records import Completion, StepResult
from ramet.rundir.run_directory import RunDirectory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 32


class Scripted:
    """Both the sampler and the trainer."""

    idle_seconds = 0.0

    def __init__(self):
        self.version = self.open_requests = self.most_open_requests = 0

    async def sample(self, request):
        chance = random.Random(request.seed)
        self.open_requests += 1
        self.most_open_requests = max(self.most_open_requests, self.open_requests)
        await asyncio.sleep(chance.uniform(1.0, 1.5))
        self.open_requests -= 1
        tokens = chance.choices(range(300, 3000), k=REPLY_TOKENS)
        return Completion(tokens, [-1.0] * REPLY_TOKENS, [self.version], "length")

    def release(self, episode_id):
        pass

    async def publish(self, version):
        self.version = version

    async def step(self, step, samples):
        return StepResult({"tokens/trained": sum(len(sample.targets) for sample in samples)}, updated=True)


def resident_megabytes():
    launcher = psutil.Process()
    return [process.memory_info().rss / 1e6 for process in (launcher, *launcher.children())]


async def run(episodes, inflight, monitor):
    env = {"id": f"{Path(__file__).with_name('episode_envs.py')}:single_turn"}
    settings = {"batch_size": 2 * inflight, "train": {"source": [{"name": "scripted", "env": env}]}}
    config = load_dict(OrchestratorConfig, settings)
    steps, own = episodes // config.batch_size, config.train.source[0]
    source = Source("train", own, config.group_size, 0, monitor.run.log_stem)
    renderer, scripted = Renderer(AutoTokenizer.from_pretrained(MODEL)), Scripted()
    monitor.set_token_decoder(renderer.decode)
    dispatcher = Dispatcher(ConcurrencyConfig(max_inflight=inflight), lockstep=False)
    client = TokenChatClient(MODEL, renderer, scripted, dispatcher, seq_len=2048)
    async with running_sources([source]), aclosing(RolloutRunner(dispatcher, {source: client}, {})) as runner:
        monitor.add_component(runner)
        parts = Mixture({source: own}, None), {source.name: GRPO(config.algo)}, runner, scripted, scripted, monitor
        orchestrator, start, done, memory = Orchestrator(config, steps, *parts), time.perf_counter(), 0, []
        for step in range(1, steps + 1):
            await orchestrator.prepare(step)
            metrics, groups = await orchestrator.train(step)
            monitor.record(step, metrics, groups)
            done += metrics["episodes/ok"]
            memory.append((done, resident_megabytes()))
        seconds = time.perf_counter() - start
    print(f"\n{done} episodes at {done / seconds:.0f} a second, with up to {scripted.most_open_requests} in flight")
    for count, (launcher, worker) in memory[len(memory) // 5 - 1 :: max(1, len(memory) // 5)]:
        print(f"after {count:>7}: launcher {launcher:.0f} MB, worker {worker:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--inflight", type=int, default=2000)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Monitor(RunDirectory(Path(folder), "rl"), ReportingConfig())) as monitor,
    ):
        asyncio.run(run(arguments.episodes, arguments.inflight, monitor))


if __name__ == "__main__":
    main()

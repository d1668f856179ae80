"""Measures how many episodes a second an RL run can move, and whether its memory grows.

    python benchmarks/episodes.py [--episodes 100000] [--inflight 2000]

Everything is real but the model. The steps are those of `ramet rl`: a worker process runs the episodes, SmolLM2's
template and tokenizer render them, GRPO makes samples, and every episode is written to the run directory.
The sampler is scripted to answer with 32 tokens after about a second, and the trainer does nothing.
"""

import asyncio
import random
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

import psutil
from common import HERE, MODEL, argument_parser
from transformers import AutoTokenizer

from ramet.algorithms.per_source import PerSourceAlgorithm
from ramet.chat.renderer import Renderer
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.monitor.config import ReportingConfig
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.chat_clients import TokenChatClient
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.rollout_buffer import RolloutBuffer
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import running_sources
from ramet.recipes.rl import RLRecipe, train_sources
from ramet.recipes.supervision import RunContext
from ramet.records import Completion, Metrics, Request, Sample
from ramet.rundir.run_directory import RunDirectory
from ramet.system.signals import Stop

REPLY_TOKENS = 32
MEMORY_LINES = 5
"""The report shows the memory at about this many points of the run."""


class ScriptedSession:
    """Stands in for a session and its sampler, and computes nothing."""

    lr = 0.0
    idle_seconds = 0.0

    def __init__(self) -> None:
        self.version = 0
        self.most_open_requests = 0
        self._open_requests = 0

    async def sample(self, request: Request) -> Completion:
        rng = random.Random(request.seed)
        self._open_requests += 1
        self.most_open_requests = max(self.most_open_requests, self._open_requests)
        await asyncio.sleep(rng.uniform(1.0, 1.5))
        self._open_requests -= 1
        tokens = rng.choices(range(300, 3000), k=REPLY_TOKENS)
        return Completion(tokens, [-1.0] * REPLY_TOKENS, [self.version], "length")

    def release(self, episode_id: str) -> None:
        pass

    async def catch_up(self) -> None:
        pass

    async def reset_prefix_cache(self) -> None:
        pass

    async def forward_backward(self, samples: Sequence[Sample], loss: object) -> Metrics:
        return {"tokens/trained": sum(len(sample.targets) for sample in samples)}

    async def optim_step(self, lr: float) -> Metrics:
        self.version += 1
        return {}


class MemoryReading(NamedTuple):
    """The resident memory of the two processes, after some number of episodes."""

    episodes: int
    launcher_bytes: int
    worker_bytes: int


def read_memory(episodes: int) -> MemoryReading:
    launcher = psutil.Process()
    [worker] = launcher.children()
    return MemoryReading(episodes, launcher.memory_info().rss, worker.memory_info().rss)


def rl_config(episodes: int, inflight: int) -> RLConfig:
    batch_size = 2 * inflight
    source = {"name": "scripted", "env": {"id": f"{HERE / 'episode_envs.py'}:single_turn"}}
    settings = {
        "max_steps": max(1, episodes // batch_size),
        "model": {"name": MODEL},
        "orchestrator": {
            "batch_size": batch_size,
            "concurrency": {"max_inflight": inflight},
            "train": {"source": [source]},
        },
    }
    return load_dict(RLConfig, settings)


@asynccontextmanager
async def running_recipe(config: RLConfig, session: ScriptedSession, monitor: Monitor) -> AsyncIterator[RLRecipe]:
    """Put the RL recipe together as `ramet rl` does, but on the scripted session."""
    settings = config.orchestrator
    [source] = train_sources(config, monitor.run.log_stem)
    renderer = Renderer(AutoTokenizer.from_pretrained(MODEL))
    monitor.set_token_decoder(renderer.decode)
    algorithm = PerSourceAlgorithm(settings.algorithms, session, renderer, teachers={})
    dispatcher = Dispatcher(settings.concurrency, lockstep=False)
    client = TokenChatClient(MODEL, renderer, session, dispatcher, config.context)

    async with running_sources([source]), aclosing(RolloutRunner(dispatcher, {source: client}, {})) as runner:
        monitor.add_component(runner)
        mixture = Mixture({source: source.config}, None)
        async with aclosing(RolloutBuffer(settings, config.max_steps, mixture, runner, session)) as buffer:
            recipe = RLRecipe(config, RunContext(monitor, Stop()), session, buffer, algorithm)
            await recipe.start(None)
            yield recipe


async def measure(config: RLConfig, monitor: Monitor) -> None:
    session = ScriptedSession()
    finished = 0
    readings = []
    async with running_recipe(config, session, monitor) as recipe:
        started = time.perf_counter()
        for step in range(1, config.max_steps + 1):
            metrics, groups = await recipe.step(step)
            monitor.record(step, metrics, groups)
            finished += metrics["episodes/ok"]
            readings.append(read_memory(finished))
        rate = finished / (time.perf_counter() - started)

    print(f"\n{finished} episodes at {rate:.0f} a second, with up to {session.most_open_requests} in flight")
    interval = max(1, len(readings) // MEMORY_LINES)
    for episodes, launcher_bytes, worker_bytes in readings[interval - 1 :: interval]:
        print(f"after {episodes:>7}: launcher {launcher_bytes / 1e6:.0f} MB, worker {worker_bytes / 1e6:.0f} MB")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--inflight", type=int, default=2000, help="episodes at a time; a batch has twice as many")
    args = parser.parse_args()
    config = rl_config(args.episodes, args.inflight)
    with tempfile.TemporaryDirectory() as folder:
        run = RunDirectory(Path(folder), "rl")
        with closing(Monitor(run, ReportingConfig())) as monitor:
            asyncio.run(measure(config, monitor))


if __name__ == "__main__":
    main()

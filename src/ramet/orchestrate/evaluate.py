"""Evaluation during training. The caller holds back the next update, so all of it is on one policy version."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from ramet.concurrently import together
from ramet.monitor.monitor import Monitor
from ramet.monitor.scores import Scoreboard, as_metrics
from ramet.orchestrate.player import Player
from ramet.orchestrate.source import Draw, Source
from ramet.orchestrate.source_config import EvalSources
from ramet.records import Group


def eval_sources(config: EvalSources | None, seed: int, log_stem: Path) -> list[Source]:
    return [Source("eval", source, source.group_size, seed, log_stem) for source in config.source] if config else []


class Evaluator:
    name = "eval"

    def __init__(
        self,
        sources: list[Source],
        interval: int,
        player: Player,
        monitor: Monitor,
        publish: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        """`publish` brings the sampler up to a step, where training does not."""
        self._publish = publish
        self._sources, self.interval, self._player, self._monitor = sources, interval, player, monitor

    async def measure(self, step: int) -> None:
        started = time.monotonic()
        self._monitor.doing("evaluating")
        if self._publish:
            await self._publish(step)
        draws = []
        for source in self._sources:
            source.rewind()
            while draw := await source.draw(epochs=1):
                draws.append((source, draw))
        groups: list[Group] = await together(self._play(source, draw, step) for source, draw in draws)
        seconds = time.monotonic() - started
        for source in self._sources:
            self._player.health[source].check_ever_worked()
        # Nothing is awaited from here on, so an evaluation that is interrupted writes nothing.
        boards = {source.name: Scoreboard() for source in self._sources}
        for record in self._monitor.record_episodes(step, groups):
            boards[record["source"]].add(record)
        summaries = {name: board.summary() for name, board in boards.items()}
        self._monitor.record(step, {"time/eval": seconds} | as_metrics(summaries))

    async def _play(self, source: Source, draw: Draw, step: int) -> Group:
        group = await self._player.group(source, draw, step)
        self._monitor.beat()
        return group

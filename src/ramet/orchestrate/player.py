"""Playing a task: from a draw to a finished group."""

import time
from collections.abc import Mapping
from functools import partial

from ramet.chat.renderer import Renderer
from ramet.env.process import Answerer
from ramet.env.wire import Rollout
from ramet.orchestrate.concurrently import together
from ramet.orchestrate.conversation import Conversation, keyed_seed
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.health import SourceHealth
from ramet.orchestrate.source import Draw, Source
from ramet.records import Episode, Group, Sampler


class Player:
    def __init__(
        self, dispatcher: Dispatcher, renderer: Renderer, seq_len: int, samplers: Mapping[Source, Sampler]
    ) -> None:
        self._dispatcher, self._renderer, self._seq_len, self._samplers = dispatcher, renderer, seq_len, samplers
        self._health: dict[Source, SourceHealth] = {}

    def health(self, source: Source) -> SourceHealth:
        if source not in self._health:
            self._health[source] = SourceHealth(source, partial(self._episode, source, f"probe-{source.name}", 0))
        return self._health[source]

    async def group(self, source: Source, draw: Draw, round_: int) -> Group:
        """`round_` tells apart the uses of a task: the epoch in training, and the step in evaluation."""
        health = self.health(source)
        number = health.next_group_number()
        group_id, task_id = f"{source.kind}-{source.name}-{round_}-{draw.index}", draw.task.get("id", draw.index)
        while True:
            episodes = await together(
                self._episode(source, f"{group_id}-{sibling}", sibling, draw) for sibling in range(source.group_size)
            )
            for episode in sorted(episodes, key=lambda episode: episode.outcome != "ok"):
                health.note(draw, episode)
            group = Group(group_id, source.kind, source.name, draw.task, task_id, draw.hash, draw.epoch, episodes)
            if not await health.should_repeat(group, number):
                return group

    async def aclose(self) -> None:
        await together(health.close() for health in self._health.values())

    async def _episode(self, source: Source, episode_id: str, sibling: int, draw: Draw) -> Episode:
        episode = Episode(episode_id, keyed_seed(source.seed, source.name, draw.index, draw.epoch, sibling))
        sample = partial(self._dispatcher.sample, episode_id, self._samplers[source])

        def begin() -> Answerer:
            return Conversation(episode, self._renderer, source.config.sampling, self._seq_len, sample).chat

        async with self._dispatcher.slot(source):
            started = time.monotonic()
            # The environment's seed has 32 bits, which every library takes.
            ending = await source.pool.run(Rollout(draw.task, episode_id, episode.seed % 2**32), begin)
        episode.seconds = time.monotonic() - started
        episode.outcome, episode.cause, episode.error = ending.outcome, ending.cause, ending.error
        episode.reward = ending.value
        return episode

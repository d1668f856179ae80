"""Playing a task: from a draw to a finished group."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from ramet.env.gateway import Gateway
from ramet.env.jobs import Attempt, EpisodeOver, JobResult, RolloutJob, ScoreGroupJob, WorkerJob
from ramet.env.misses import CUT_OFF_CAUSES
from ramet.env.validation import check_call
from ramet.env.workers.pool import WORKER_FAILURE_CAUSES
from ramet.errors import UserError
from ramet.orchestrate.budget import Budget
from ramet.orchestrate.chat_clients import ChatClient, ChatModel, ReplayChatClient
from ramet.orchestrate.conversation import Conversation
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.health import SourceHealth, shows_life
from ramet.orchestrate.sdk_tool_errors import count_sdk_tool_errors
from ramet.orchestrate.source import Source, TaskInstance, keyed_seed
from ramet.records import Episode, Group, Metrics, Scope, Watched
from ramet.rollouts import ChatCall, Reply, Result, Task
from ramet.system import clock
from ramet.system.concurrency import gather_or_cancel


class _Playing(NamedTuple):
    source: Source
    group: Group
    episode: Episode
    started: float


class RolloutRunner(Watched):
    def __init__(
        self,
        dispatcher: Dispatcher,
        clients: Mapping[Source, ChatClient],
        frozen: Mapping[str, ChatModel],
        tasks_per_minute: float | None = None,
    ) -> None:
        """`clients` has the policy of each source, and `frozen` the models that seats may name."""
        self._dispatcher, self._clients, self._frozen = dispatcher, clients, frozen
        self._gateway, self._probe_numbers = Gateway(), count(1)
        self._spacing, self._next_start = 60 / tasks_per_minute if tasks_per_minute else 0, 0.0
        self.health = {source: SourceHealth(source, partial(self._probe, source)) for source in clients}
        self._playing: dict[int, _Playing] = {}

    async def run_group(
        self, source: Source, instance: TaskInstance, round_: int, siblings: Sequence[int] | None = None
    ) -> Group:
        """`round_` tells apart the uses of a task: the epoch in training, and the step in evaluation."""
        health = self.health[source]
        number = health.next_group_number()
        await self._wait_for_the_rate_limit()
        while True:
            group = await self._play(
                source, instance, f"{source.kind}-{source.name}-{round_}-{instance.index}", siblings
            )
            for episode in sorted(group.episodes, key=lambda episode: episode.outcome != "ok"):
                health.note(instance, episode)
            if not await health.should_repeat(group, number):
                return group

    def check_errors(self) -> None:
        """At the end of a run: raise if a source has never worked, or too many of its episodes have failed."""
        for health in self.health.values():
            health.check_ever_worked()
            health.errors.check()

    def gauges(self) -> Metrics:
        return self._dispatcher.gauges()

    def running(self) -> list[tuple[Group, Episode, float]]:
        return [playing[1:] for playing in list(self._playing.values())]

    def waits(self) -> list[str]:
        waiting: dict[tuple[Source, bool], list[_Playing]] = {}
        for playing in list(self._playing.values()):
            waiting.setdefault((playing.source, playing.episode.unanswered is not None), []).append(playing)
        sentences = []
        for (source, on_the_model), (oldest, *others) in waiting.items():
            idle = source.config.env.timeout.idle
            whom = "the model" if on_the_model else f"their own code (env.timeout.idle is {idle:g} s)"
            sentences.append(
                f"Episodes of {source.name!r} that wait for {whom}: {1 + len(others)}. "
                f"The oldest, {oldest.episode.id}, began {clock.now() - oldest.started:.0f} s ago."
            )
        return sentences + [wait for health in self.health.values() for wait in health.waits()]

    async def aclose(self) -> None:
        await gather_or_cancel(health.close() for health in self.health.values())
        await self._gateway.aclose()

    async def _wait_for_the_rate_limit(self) -> None:
        now = clock.now()
        start = max(now, self._next_start)
        self._next_start = start + self._spacing
        if start > now:
            await asyncio.sleep(start - now)

    async def _probe(self, source: Source, instance: TaskInstance, replay: Episode | None) -> Episode:
        # Without a replay it has seeds that no episode has had, since a rollout may fail on one reply every time.
        first = source.group_size * next(self._probe_numbers)
        siblings = range(first, first + source.group_size)
        group = await self._play(source, instance, f"probe-{source.kind}-{source.name}", siblings, replay)
        return min(group.episodes, key=lambda episode: not shows_life(episode))

    async def _play(
        self,
        source: Source,
        instance: TaskInstance,
        group_id: str,
        siblings: Sequence[int] | None,
        replay: Episode | None = None,
    ) -> Group:
        group = Group(group_id, source.kind, source.name, instance.task, instance.id, instance.hash, instance.epoch, [])
        group.episodes = await gather_or_cancel(
            self._episode(source, instance, group, sibling, replay) for sibling in siblings or range(source.group_size)
        )
        if source.pool.scores_groups and group.successful:
            await self._score(source, group)
        return group

    async def _episode(
        self, source: Source, instance: TaskInstance, group: Group, sibling: int, replay: Episode | None
    ) -> Episode:
        seed = replay.seed if replay else keyed_seed(source.seed, source.name, instance.index, instance.epoch, sibling)
        episode = Episode(f"{group.id}-{sibling}", seed, model=self._clients[source].name, group_id=group.id)
        async with self._dispatcher.slot(source):
            started = clock.now()
            begin = partial(self._attempt, source, episode, instance.task, replay)
            self._playing[id(episode)] = _Playing(source, group, episode, started)
            try:
                ending = await source.pool.run(begin, queued=self._dispatcher.parked)
                _settle(episode, ending, "worker" if ending.cause in WORKER_FAILURE_CAUSES else "episode")
                count_sdk_tool_errors(episode)
            finally:
                del self._playing[id(episode)]
                self._clients[source].release(episode.id)
                self._dispatcher.forget(episode.id)
        self.moved = clock.now()
        episode.seconds = self.moved - started
        return episode

    @contextmanager
    def _attempt(
        self, source: Source, episode: Episode, task: Task, replay: Episode | None
    ) -> Iterator[tuple[WorkerJob, Attempt]]:
        client = self._clients[source]
        policy = ChatModel(ReplayChatClient(client, replay) if replay else client, source.config.sampling)
        conversation = Conversation(episode, policy, self._frozen, trained=source.kind == "train")
        budget = Budget(source.config.env.budget)

        async def chat(call: ChatCall) -> Reply:
            if ending := budget.begin_call(call):
                attempt.end_early(ending)
                raise EpisodeOver
            try:
                check_call(call)
                reply = await conversation.chat(call)
            except UserError as error:
                budget.note_failure(error)
                raise
            budget.note_reply(call, episode.turns[-1])
            self.moved = clock.now()
            return reply

        attempt = Attempt(chat, episode.caught)
        with self._gateway.register(attempt) as secret:
            # The environment's seed has 32 bits, which every library takes.
            yield RolloutJob(task, episode.id, episode.seed % 2**32, self._gateway.base_url, secret), attempt

    async def _score(self, source: Source, group: Group) -> None:
        episodes = group.successful
        job = ScoreGroupJob(group.task, [episode.transcript(group.task) for episode in episodes])
        ending = await source.pool.run_without_model(job, source.config.env.timeout)
        if ending.outcome == "timeout":  # The model had finished, so this is no miss of its own.
            ending = replace(ending, outcome="error", error=f"score_group did not finish. {ending.error}")
        for episode, own in zip(episodes, ending.value or [ending] * len(episodes), strict=True):
            if own.outcome == "ok" and episode.result:
                own = JobResult("ok", _rescored(episode.result, own.value))
            _settle(episode, own, "episode" if ending.outcome == "ok" else "group")


def _rescored(old: Result, new: Result) -> Result:
    """What the rollout logged stays, unless `score_group` gives the same name."""
    parts, metrics = {**old.parts, **new.parts}, {**old.metrics, **new.metrics}
    return Result(
        new.reward, parts, metrics, {**old.info, **new.info}, old.passed if new.passed is None else new.passed
    )


def _policy_missed(episode: Episode, cause: str | None) -> bool:
    """Whether the reply that an SDK raised for can be the policy's, and not that of a judge or a simulated user."""
    if not episode.turns or episode.turns[-1].model is not None:
        return False
    return episode.cut_off or cause not in CUT_OFF_CAUSES


def _settle(episode: Episode, ending: JobResult, scope: Scope) -> None:
    if ending.outcome == "miss" and not _policy_missed(episode, ending.cause):
        ending = replace(ending, outcome="error")
    if ending.outcome == "ok" and isinstance(rewards := ending.value.reward, Mapping):
        unpaid = sorted({turn.seat for turn in episode.turns if turn.train} - rewards.keys())
        if unpaid:
            why = f"The seat {unpaid[0]!r} made calls that are trained, and the rewards are only for {list(rewards)}."
            ending = JobResult("error", cause="BadReward", error=why)
    episode.outcome, episode.result = ending.outcome, ending.value
    episode.cause, episode.error = ending.cause, ending.error
    episode.scope = None if ending.outcome == "ok" else scope

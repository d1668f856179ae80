"""Runs a task several times, and returns the episodes as a group.

The user's rollout function runs in a worker process (see `ramet.env`). Its model calls come back to this process, where
a `Conversation` answers and records them, and a `Budget` limits them. The `RolloutRunner` connects those parts.
Training, evaluation and `ramet check` all get their groups from its `run_group` method.

The episodes of a group are called *siblings*. If a worker dies, or `env.retries` asks for it, an episode is run again
from its start, and each such run is an *attempt*.
"""

import asyncio
from collections import defaultdict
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
from ramet.orchestrate.health import SourceHealth, environment_worked
from ramet.orchestrate.sdk_tool_errors import count_sdk_tool_errors
from ramet.orchestrate.source import Source, TaskInstance, keyed_seed
from ramet.records import Episode, Group, Metrics, Scope, Watched
from ramet.rollouts import ChatCall, Reply, Result, Task
from ramet.system import clock
from ramet.system.concurrency import gather_or_cancel


class _RunningEpisode(NamedTuple):
    """An episode that holds a slot, with the time at which it got that slot."""

    source: Source
    group: Group
    episode: Episode
    started: float


class RolloutRunner(Watched):
    """Runs groups of episodes for a set of sources, and tracks whether each source is working.

    It also tells the monitor what is running. The monitor asks from another thread, so those methods iterate over
    copies of the runner's dicts.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        clients: Mapping[Source, ChatClient],
        frozen: Mapping[str, ChatModel],
        tasks_per_minute: float | None = None,
    ) -> None:
        """Create a runner. `clients` has each source's policy, and `frozen` the other models that a call may name."""
        self._dispatcher = dispatcher
        self._clients = clients
        self._frozen = frozen
        self._gateway = Gateway()
        self._seconds_between_groups = 60 / tasks_per_minute if tasks_per_minute else 0
        self._next_group_start = 0.0
        self._probe_numbers = count(1)
        self._running: dict[int, _RunningEpisode] = {}
        self.health = {source: SourceHealth(source, partial(self._probe, source)) for source in clients}

    async def run_group(
        self, source: Source, instance: TaskInstance, round_: int, siblings: Sequence[int] | None = None
    ) -> Group:
        """Run the episodes of one task, and return them as a group. A group that fails in an outage is run again.

        `round_` goes into the group's id, to tell the uses of a task apart. It is the epoch in training, and the step
        in evaluation. `siblings` has the numbers of the episodes to run, if not all of the group's are needed.
        """
        health = self.health[source]
        group_number = health.next_group_number()
        group_id = f"{source.kind}-{source.name}-{round_}-{instance.index}"
        await self._wait_for_rate_limit()
        while True:
            group = await self._run_group_once(source, instance, group_id, siblings)
            # Successes are recorded first, or the group's failures would count as those of a source that never worked.
            for episode in sorted(group.episodes, key=lambda episode: episode.outcome != "ok"):
                health.record(instance, episode)
            if not await health.should_repeat(group, group_number):
                return group

    def check_errors(self) -> None:
        """Raise if a source has never worked, or too many of its episodes have failed. Call it at the end of a run."""
        for health in self.health.values():
            health.check_ever_worked()
            health.errors.check()

    async def aclose(self) -> None:
        """Stop probing the sources, and shut down the OpenAI-compatible gateway."""
        await gather_or_cancel(health.close() for health in self.health.values())
        await self._gateway.aclose()

    def gauges(self) -> Metrics:
        """Return the numbers of running and queued episodes, and the sampler's load, as metrics."""
        return self._dispatcher.gauges()

    def running(self) -> list[tuple[Group, Episode, float]]:
        """Return each running episode, with its group and the time at which it started."""
        return [(running.group, running.episode, running.started) for running in list(self._running.values())]

    def waits(self) -> list[str]:
        """Describe what the running episodes are waiting for, in a sentence for each source and kind of wait."""
        waiting: dict[tuple[Source, bool], list[_RunningEpisode]] = defaultdict(list)
        for running in list(self._running.values()):
            waits_for_model = running.episode.unanswered is not None
            waiting[running.source, waits_for_model].append(running)

        sentences = []
        for (source, waits_for_model), episodes in waiting.items():
            idle_timeout = source.config.env.timeout.idle
            awaited = "the model" if waits_for_model else f"their own code (env.timeout.idle is {idle_timeout:g} s)"
            oldest = episodes[0]
            sentences.append(
                f"Episodes of {source.name!r} that wait for {awaited}: {len(episodes)}. "
                f"The oldest, {oldest.episode.id}, began {clock.now() - oldest.started:.0f} s ago."
            )
        for health in self.health.values():
            sentences += health.waits()
        return sentences

    async def _wait_for_rate_limit(self) -> None:
        """Reserve the next start time that `tasks_per_minute` allows, and sleep until then."""
        now = clock.now()
        start = max(now, self._next_group_start)
        self._next_group_start = start + self._seconds_between_groups
        if start > now:
            await asyncio.sleep(start - now)

    async def _probe(self, source: Source, instance: TaskInstance, replay: Episode | None) -> Episode:
        """Run a task only to see whether its source works, and return an episode that worked if there is one.

        If `replay` is given, the model's replies are those of that episode.
        """
        # Each probe has new sibling numbers, and so new seeds, because a rollout may always fail on a certain reply.
        first_sibling = source.group_size * next(self._probe_numbers)
        siblings = range(first_sibling, first_sibling + source.group_size)
        group = await self._run_group_once(source, instance, f"probe-{source.kind}-{source.name}", siblings, replay)
        return next(filter(environment_worked, group.episodes), group.episodes[0])

    async def _run_group_once(
        self,
        source: Source,
        instance: TaskInstance,
        group_id: str,
        siblings: Sequence[int] | None,
        replay: Episode | None = None,
    ) -> Group:
        """Run a group's episodes concurrently, and then the environment's `score_group` if it has one."""
        group = Group(
            id=group_id,
            kind=source.kind,
            source=source.name,
            task=instance.task,
            task_id=instance.id,
            task_hash=instance.hash,
            epoch=instance.epoch,
            episodes=[],
        )
        siblings = siblings or range(source.group_size)
        group.episodes = await gather_or_cancel(
            self._run_episode(source, instance, group, sibling, replay) for sibling in siblings
        )
        if source.pool.scores_groups and group.successful:
            await _score_group(source, group)
        return group

    async def _run_episode(
        self, source: Source, instance: TaskInstance, group: Group, sibling: int, replay: Episode | None
    ) -> Episode:
        """Wait for a slot, run one episode in the source's workers, and return it with its outcome."""
        client = self._clients[source]
        seed = replay.seed if replay else keyed_seed(source.seed, source.name, instance.index, instance.epoch, sibling)
        episode = Episode(f"{group.id}-{sibling}", seed, model=client.name, group_id=group.id)
        begin_attempt = partial(self._attempt, source, episode, instance.task, replay)
        async with self._dispatcher.slot(source):
            started = clock.now()
            self._running[id(episode)] = _RunningEpisode(source, group, episode, started)
            try:
                result = await source.pool.run(begin_attempt, queued=self._dispatcher.parked)
                scope: Scope = "worker" if result.cause in WORKER_FAILURE_CAUSES else "episode"
                _set_outcome(episode, result, scope)
                count_sdk_tool_errors(episode)
            finally:
                del self._running[id(episode)]
                client.release(episode.id)
                self._dispatcher.forget(episode.id)
        finished = clock.now()
        episode.seconds = finished - started
        self.moved = finished
        return episode

    @contextmanager
    def _attempt(
        self, source: Source, episode: Episode, task: Task, replay: Episode | None
    ) -> Iterator[tuple[WorkerJob, Attempt]]:
        """Set up one attempt at an episode. Yield the job for the worker, and the `Attempt` that answers its calls."""
        client = self._clients[source]
        if replay:
            client = ReplayChatClient(client, replay)
        policy = ChatModel(client, source.config.sampling)
        conversation = Conversation(episode, policy, self._frozen, trained=source.kind == "train")
        budget = Budget(source.config.env.budget)

        async def answer(call: ChatCall) -> Reply:
            over_budget = budget.begin_call(call)
            if over_budget:
                attempt.end_early(over_budget)
                raise EpisodeOver
            try:
                check_call(call)
                reply = await conversation.chat(call)
            except UserError as error:
                budget.record_failure(error)
                raise
            budget.record_reply(call, episode.turns[-1])
            self.moved = clock.now()
            return reply

        attempt = Attempt(answer, episode.caught)
        # The environment gets a seed of 32 bits, because every random number library accepts that.
        environment_seed = episode.seed % 2**32
        with self._gateway.register(attempt) as secret:
            yield RolloutJob(task, episode.id, environment_seed, self._gateway.base_url, secret), attempt


async def _score_group(source: Source, group: Group) -> None:
    """Run the environment's `score_group` on the successful episodes, and give them the results that it returns."""
    episodes = group.successful
    job = ScoreGroupJob(group.task, [episode.transcript(group.task) for episode in episodes])
    group_result = await source.pool.run_without_model(job, source.config.env.timeout)
    if group_result.outcome == "timeout":
        # A timeout would count against the policy, but the policy had already finished.
        group_result = replace(group_result, outcome="error", error=f"score_group did not finish. {group_result.error}")

    # If the job as a whole failed, each episode fails with it.
    episode_results = group_result.value or [group_result] * len(episodes)
    scope: Scope = "episode" if group_result.outcome == "ok" else "group"
    for episode, result in zip(episodes, episode_results, strict=True):
        if result.outcome == "ok" and episode.result:
            result = JobResult("ok", _merge_results(episode.result, result.value))
        _set_outcome(episode, result, scope)


def _merge_results(from_rollout: Result, from_group: Result) -> Result:
    """Return the result of `score_group`, together with whatever the rollout logged that it does not replace."""
    return Result(
        reward=from_group.reward,
        parts={**from_rollout.parts, **from_group.parts},
        metrics={**from_rollout.metrics, **from_group.metrics},
        info={**from_rollout.info, **from_group.info},
        passed=from_rollout.passed if from_group.passed is None else from_group.passed,
    )


def _set_outcome(episode: Episode, result: JobResult, scope: Scope) -> None:
    """Record on an episode how its job ended. `scope` says what failed, in case anything did.

    The worker cannot see the recorded turns, so two of its verdicts are checked against them here.
    """
    if result.outcome == "miss" and not _is_miss_of_policy(episode, result.cause):
        result = replace(result, outcome="error")
    if result.outcome == "ok":
        result = _check_seat_rewards(episode, result)
    episode.outcome = result.outcome
    episode.result = result.value
    episode.cause = result.cause
    episode.error = result.error
    episode.scope = None if result.outcome == "ok" else scope


def _is_miss_of_policy(episode: Episode, cause: str | None) -> bool:
    """Return whether the reply that an agent's SDK could not use may be the policy's.

    Such a *miss* gets the lowest reward, so the policy must not be blamed for the reply of a judge or a simulated user.
    """
    if not episode.turns or episode.turns[-1].model is not None:
        return False
    return episode.cut_off or cause not in CUT_OFF_CAUSES


def _check_seat_rewards(episode: Episode, result: JobResult) -> JobResult:
    """Return a successful result unchanged, or an error if it has rewards by seat and lacks one for a trained seat."""
    rewards = result.value.reward
    if not isinstance(rewards, Mapping):
        return result
    trained_seats = {turn.seat for turn in episode.turns if turn.train}
    missing = trained_seats - rewards.keys()
    if not missing:
        return result
    message = (
        f"The seat {min(missing)!r} made calls that are trained, but the rewards are only for {list(rewards)}. "
        "Return a reward for that seat too."
    )
    return JobResult("error", cause="BadReward", error=message)

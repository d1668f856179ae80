"""How long a pool of engines had too little to do.

Several engines as one `Sampler`.

A task per engine checks its health. One that fails a check or a call leaves, and its requests are sent to another.
Once it passes again, it is given the current weights, and only then requests. So whichever engine answers a request
has at least the version that was published when the request was made, which the staleness bound relies on.

A failure that no engine can make good is raised by the next request. The run is then between steps, and can be saved.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import NoReturn

from ramet.errors import RunError
from ramet.records import Completion, Load, Metrics, Request, Watched
from ramet.sample.config import InferenceConfig
from ramet.sample.remote.base_weights_check import BaseWeightsCheck
from ramet.sample.remote.client import EngineFailed, EngineSilent, NotServed
from ramet.sample.remote.engine_state import EngineState, WeightLoader, WeightTransport
from ramet.sample.remote.router import Router
from ramet.sample.remote.token_format import ExtraOutputs

BUSY_SHARE = 0.25
"""A step of a few requests takes about as long as one of many. Below this share of the peak, engines count as idle."""


class Idleness:
    def __init__(self) -> None:
        self._open = self._peak = 0
        self._total, self._since = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        return self._total + (self._open <= BUSY_SHARE * self._peak) * (time.monotonic() - self._since)

    def count(self, requests: int) -> None:
        """Positive for those that open, and negative for those that close."""
        self._total, self._since = self.seconds, time.monotonic()
        self._open += requests
        self._peak = max(self._peak, self._open)

    def forget_peak(self) -> None:
        self.count(0)
        self._peak = self._open


logger = logging.getLogger(__name__)

MAX_FAILURES = 5
"""Of one request, or in a row of one engine's updates. By then the fault is not the engine's."""
RECHECK_SECONDS = 0.5
MIN_CHECK_TIMEOUT = 5.0
PAUSE_SECONDS = 300
"""A pause waits for one forward pass. The other engines stand still meanwhile."""
_PROBE = Request([0], max_tokens=7, top_k=1, return_sampling_mask=False)


class EnginePool(Watched):
    def __init__(
        self,
        members: Sequence[EngineState],
        courier: WeightTransport,
        config: InferenceConfig,
        needs: ExtraOutputs,
        seq_len: int,
        base_check: BaseWeightsCheck | None = None,
    ) -> None:
        self.members, self._courier, self._config, self._needs, self._seq_len = members, courier, config, needs, seq_len
        self._base_check = base_check
        self._check_timeout = max(config.health_interval, MIN_CHECK_TIMEOUT)
        self._router, self._idleness, self._salt = Router(), Idleness(), secrets.token_hex(8)
        self._version: int | None = None
        self._updating = asyncio.Lock()
        self._changed = asyncio.Event()
        self._publishing, self._preemptions = False, 0
        self._last_failure = ""
        self._fatal: RunError | None = None

    @property
    def idle_seconds(self) -> float:
        return self._idleness.seconds

    def gauges(self) -> Metrics:
        return {"inference/engines": sum(member.version is not None for member in self.members)}

    def waits(self) -> list[str]:
        deadline = f"(inference.ready_timeout is {self._config.ready_timeout:g} s)"
        absent = [member.number for member in self.members if not member.server_info]
        behind = [member.number for member in self.members if member.server_info and member.version != self._version]
        awaited = {"answer": absent, f"take version {self._version}": behind}
        return [f"Requests wait for the engines {who} to {what} {deadline}." for what, who in awaited.items() if who]

    async def watch(self, member: EngineState) -> None:
        """Run this for each member, as long as the pool is in use."""
        with self._failing_later():
            await self._watch(member)

    async def _watch(self, member: EngineState) -> NoReturn:
        while True:
            member.lost.clear()
            member.client.url = await member.site.url()
            await member.site.record_health_check(await self._check(member))
            if member.server_info and member.version is None and self._version is not None:
                async with self._updating:
                    await self._update([member] if member.server_info and member.version is None else [])
            if member.version is None:
                await asyncio.sleep(RECHECK_SECONDS)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(member.lost.wait(), self._config.health_interval)

    async def wait_until_ready(self, count: int) -> None:
        await self._until(
            lambda: sum(bool(member.server_info) for member in self.members) >= count, "the engines to start"
        )

    async def sample(self, request: Request) -> Completion:
        self._idleness.count(+1)
        try:
            for _ in range(MAX_FAILURES):
                await self._until(lambda: bool(self._router.open_episodes) and not self._publishing, "an engine")
                member = self.members[self._router.place(request.episode_id, request.group_id) or 0]
                departures = member.departures
                try:
                    return await self._generate(member, request)
                except EngineFailed as failure:
                    if member.departures == departures:  # else it has left already, and may be back
                        self._leave(member, failure)
            raise RunError(f"A request failed {MAX_FAILURES} times. At last, {self._last_failure}.")
        finally:
            self._idleness.count(-1)

    def release(self, episode_id: str) -> None:
        self._router.release(episode_id)

    async def load(self) -> Load:
        async def refresh(member: EngineState) -> None:
            with contextlib.suppress(EngineFailed, RunError):  # the health check decides who is down
                earlier, member.load = member.load, await member.client.load(MIN_CHECK_TIMEOUT)
                self._preemptions += max(0, member.load.preemptions - earlier.preemptions)

        live = [member for member in self.members if member.version is not None]
        await asyncio.gather(*map(refresh, live))
        return Load(max((member.load.kv_usage for member in live), default=0.0), self._preemptions)

    async def publish(self, version: int) -> None:
        """Returns once every engine has acknowledged the version, or has left."""
        if version == self._version or self._fatal:
            return
        self._idleness.forget_peak()
        async with self._updating:
            with self._failing_later():
                await self._courier.stage(version)
                if self._base_check and not all(member.probed for member in self.members):
                    await self._base_check.score_with_the_trainer()
                self._version, self._publishing = version, True
                await self._update([member for member in self.members if member.server_info])
            self._publishing = False
            self._announce()

    @contextlib.contextmanager
    def _failing_later(self) -> Iterator[None]:
        try:
            yield
        except RunError as failure:
            self._fatal = self._fatal or failure
            self._announce()

    async def _generate(self, member: EngineState, request: Request) -> Completion:
        version = member.version
        assert version is not None
        adapter = {"model": member.adapters[-1]} if member.adapters else {}
        try:
            salt = f"{self._salt}-{version}"
            completion = await member.client.generate(request, self._needs, cache_salt=salt, **adapter)
        except NotServed:
            if adapter:
                raise EngineFailed("it no longer has the adapter, so it may have restarted") from None
            raise
        if not completion.versions:
            raise RunError(f"The engine at {member.client.url} does not say which weights sampled. Upgrade vLLM.")
        if min(completion.versions) < version:
            raise EngineFailed("it sampled with other weights than it was given, so it may have restarted")
        if adapter and version not in completion.versions:  # vLLM keeps a request on the adapter that it named
            completion.versions.insert(0, version)
        completion.engine = member.number
        return completion

    async def _check(self, member: EngineState) -> bool:
        try:
            server_info = await member.client.check(self._check_timeout)
        except EngineFailed as failure:
            self._leave(member, failure)
            return False
        if server_info.seq_len and server_info.seq_len < self._seq_len:
            place = member.client.url
            raise RunError(f"The engine at {place} takes {server_info.seq_len} tokens, and seq_len is {self._seq_len}.")
        member.server_info = server_info
        self._announce()
        return True

    async def _update(self, members: list[EngineState]) -> None:
        label, timeout = str(self._version), self._config.ready_timeout
        departures = {member: member.departures for member in members}

        async def pause(member: EngineState) -> None:
            try:
                await member.client.post("/pause?mode=keep&clear_cache=false", None, min(timeout, PAUSE_SECONDS))
            except EngineSilent:
                await member.site.terminate()
                raise

        async def resume(member: EngineState) -> None:
            await member.client.post("/update_weight_version", {"new_version": label}, timeout)
            if (acknowledged := await member.client.version(timeout)) != label:
                raise EngineFailed(f"it reports version {acknowledged}, and was sent {label}")
            await member.client.post("/resume", None, timeout)
            await self._probe(member)
            if member not in survivors():
                return
            if member.version is None and member.departures:
                logger.warning("Engine %d is back, with version %s.", member.number, label)
            member.version, member.failed_updates = self._version, 0
            self._router.join(member.number)

        def survivors() -> list[EngineState]:
            """One that left meanwhile is none, even if it is back: it may be another process."""
            return [member for member in members if member.server_info and member.departures == departures[member]]

        await self._call_all(members, pause)
        if paused := survivors():
            async with self._courier.transfer(paused) as load:
                if load is None:
                    return
                await self._call_all(paused, load)
            await self._call_all(survivors(), resume)
            self._announce()

    async def _probe(self, member: EngineState) -> None:
        """Check once, after its first update, that an engine gives the trainer's probabilities."""
        if not member.server_info or member.probed:
            return
        # A token that is the only one kept has probability 1, unless vLLM reports the model's raw probabilities.
        if (
            member.server_info.is_vllm
            and median((await member.client.generate(_PROBE, ExtraOutputs())).logprobs) < -1e-6
        ):
            raise RunError(f"Start the vLLM at {member.client.url} with --logprobs-mode processed_logprobs.")
        if self._base_check:
            await self._base_check.refuse_another_base(member)
        member.probed = True

    async def _call_all(self, members: list[EngineState], call: WeightLoader) -> None:
        outcomes = await asyncio.gather(*map(call, members), return_exceptions=True)
        for member, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, EngineFailed):
                self._leave(member, outcome)
                member.failed_updates += 1
                if member.failed_updates >= MAX_FAILURES:
                    raise RunError(f"{MAX_FAILURES} weight updates in a row failed. At last, {self._last_failure}.")
            elif outcome:
                raise outcome

    def _leave(self, member: EngineState, why: EngineFailed) -> None:
        self._last_failure = f"engine {member.number} at {member.client.url} failed: {why}"
        if member.server_info:
            logger.warning("Engine %d at %s has left: %s.", member.number, member.client.url, why)
            member.departures += 1
        member.server_info, member.version, member.adapters = None, None, []
        self._router.leave(member.number)
        member.client.abandon_calls()
        member.lost.set()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool], awaited: str) -> None:
        try:
            async with asyncio.timeout(seconds := self._config.ready_timeout):
                while not (self._fatal or condition()):
                    await self._changed.wait()
        except TimeoutError:
            last = f" At last, {self._last_failure}." if self._last_failure else ""
            raise RunError(f"Waited {seconds:g} s (inference.ready_timeout) for {awaited}.{last}") from None
        if self._fatal:
            raise self._fatal

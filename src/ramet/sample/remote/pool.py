"""The engine pool, which makes several engines in other processes act as one `Sampler`.

One task for each engine checks its health. An engine that fails a check or a call *leaves* the pool, and its requests
are sent to another. Once it passes a check again, it gets the current weights, and only then requests. So whichever
engine answers a request has at least the version that was published when the request was made. The limit on how old an
episode's weights may be (`max_off_policy_steps`) relies on that.

A failure from which the pool cannot recover is stored, and raised by the next request. The run is then between two
steps, where it can still be saved.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from statistics import median

from ramet.errors import RunError
from ramet.records import Completion, Load, Metrics, Request, Watched
from ramet.sample.config import InferenceConfig
from ramet.sample.remote.base_weights_check import BaseWeightsCheck
from ramet.sample.remote.client import EngineFailed, EngineTimedOut, NotServed
from ramet.sample.remote.engine_state import EngineState, WeightTransport
from ramet.sample.remote.router import Router
from ramet.sample.remote.token_format import ExtraOutputs

logger = logging.getLogger(__name__)

MAX_FAILURES = 5
"""The run ends when one request has failed this often, or this many of one engine's updates in a row."""
RECHECK_SECONDS = 0.5
"""The time between health checks of an engine that is down."""
MIN_CHECK_TIMEOUT = 5.0
PAUSE_TIMEOUT = 300
"""A pause waits for only one forward pass, and the other engines stand still meanwhile. So its deadline is short."""
BUSY_FRACTION = 0.25
"""The engines count as idle while at most this fraction of the peak number of requests is open. That is because a
forward pass over a few requests takes about as long as one over many."""
_TOP_1_REQUEST = Request([0], max_tokens=7, top_k=1, return_sampling_mask=False)


class EnginePool(Watched):
    """Routes requests to healthy engines, and keeps their weights up to date. Run `watch` for each engine."""

    def __init__(
        self,
        members: Sequence[EngineState],
        transport: WeightTransport,
        config: InferenceConfig,
        outputs: ExtraOutputs,
        seq_len: int,
        base_check: BaseWeightsCheck | None = None,
    ) -> None:
        """`members` are the engines, each at the index of its `number`. Each must accept `seq_len` tokens."""
        self.members = members
        self._transport = transport
        self._config = config
        self._outputs = outputs
        self._seq_len = seq_len
        self._base_check = base_check
        self._router = Router()
        self._idle_timer = _IdleTimer()
        self._cache_salt = secrets.token_hex(8)
        self._version: int | None = None
        self._is_publishing = False
        self._update_lock = asyncio.Lock()
        self._state_changed = asyncio.Event()
        self._preemptions = 0
        self._last_failure = ""
        self._fatal_error: RunError | None = None

    # Sampling

    async def sample(self, request: Request) -> Completion:
        """Sample one completion on its episode's engine. If that engine fails, the request moves to another."""
        self._idle_timer.add_open_requests(1)
        try:
            for _ in range(MAX_FAILURES):
                await self._wait_until(self._accepts_requests, "an engine")
                engine = self.members[self._router.place(request.episode_id, request.group_id)]
                departures = engine.departures
                try:
                    return await self._generate(engine, request)
                except EngineFailed as failure:
                    # If the engine has left since the request was sent, it may be back and healthy by now.
                    if engine.departures == departures:
                        self._remove(engine, failure)
            raise RunError(f"A request failed {MAX_FAILURES} times. The last time, {self._last_failure}.")
        finally:
            self._idle_timer.add_open_requests(-1)

    def release(self, episode_id: str) -> None:
        """Forget which engine a finished episode was on."""
        self._router.release(episode_id)

    def _accepts_requests(self) -> bool:
        has_an_engine = bool(self._router.open_episodes)  # It has a key for each engine that takes requests.
        return has_an_engine and not self._is_publishing

    async def _generate(self, engine: EngineState, request: Request) -> Completion:
        """Sample on one engine, and check that it used the weights that it was given."""
        version = engine.version
        assert version is not None
        adapter_fields = engine.adapter_fields
        # The salt keeps the request from reading what older weights, or another run, left in the engine's cache.
        salt = f"{self._cache_salt}-{version}"
        try:
            completion = await engine.client.generate(request, self._outputs, cache_salt=salt, **adapter_fields)
        except NotServed:
            if adapter_fields:
                raise EngineFailed("it no longer has the adapter, so it may have restarted") from None
            raise
        if not completion.versions:
            raise RunError(f"The engine at {engine.client.url} does not say which weights it used. Upgrade vLLM.")
        if min(completion.versions) < version:
            raise EngineFailed("it sampled with other weights than it was given, so it may have restarted")
        # vLLM keeps a request on the adapter that the request named, whichever version it reports.
        if adapter_fields and version not in completion.versions:
            completion.versions.insert(0, version)
        completion.engine = engine.number
        return completion

    # Weight updates

    async def publish(self, version: int) -> None:
        """Send the trainer's weights as `version`. Return once every engine has acknowledged them, or has left."""
        if version == self._version or self._fatal_error:
            return
        self._idle_timer.reset_peak()
        async with self._update_lock:
            with self._deferring_fatal_errors():
                await self._transport.stage(version)
                if self._base_check and not all(engine.verified for engine in self.members):
                    await self._base_check.score_with_trainer()
                self._version = version
                self._is_publishing = True
                await self._update([engine for engine in self.members if engine.server_info])
            self._is_publishing = False
            self._notify_waiters()

    async def _update(self, engines: list[EngineState]) -> None:
        """Pause the engines, load the staged weights into them, and resume them. An engine that fails leaves."""
        departures = {engine: engine.departures for engine in engines}

        def has_stayed(engine: EngineState) -> bool:
            # An engine that has left and come back may be another process, which was never paused.
            return engine.server_info is not None and engine.departures == departures[engine]

        await self._call_all(engines, self._pause)
        paused = list(filter(has_stayed, engines))
        if not paused:
            return
        async with self._transport.transfer(paused) as load_weights:
            if load_weights is None:
                return
            await self._call_all(paused, load_weights)
        loaded = list(filter(has_stayed, engines))
        await self._call_all(loaded, partial(self._resume, has_stayed=has_stayed))
        self._notify_waiters()

    async def _pause(self, engine: EngineState) -> None:
        timeout = min(self._config.ready_timeout, PAUSE_TIMEOUT)
        try:
            await engine.client.post("/pause?mode=keep&clear_cache=false", None, timeout)
        except EngineTimedOut:
            await engine.handle.terminate()
            raise

    async def _resume(self, engine: EngineState, has_stayed: Callable[[EngineState], bool]) -> None:
        """Label the weights that an engine has just loaded, resume it, and let it take requests."""
        label = str(self._version)
        timeout = self._config.ready_timeout
        await engine.client.post("/update_weight_version", {"new_version": label}, timeout)
        acknowledged = await engine.client.weight_version(timeout)
        if acknowledged != label:
            raise EngineFailed(f"it reports version {acknowledged}, and was sent {label}")
        await engine.client.post("/resume", None, timeout)
        await self._verify_once(engine)
        if not has_stayed(engine):
            return
        if engine.version is None and engine.departures:
            logger.warning("Engine %d is back, with version %s.", engine.number, label)
        engine.version = self._version
        engine.failed_updates = 0
        self._router.join(engine.number)

    async def _verify_once(self, engine: EngineState) -> None:
        """Check, after an engine's first update, that it gives the trainer's probabilities."""
        if not engine.server_info or engine.verified:
            return
        if engine.server_info.is_vllm:
            # With top-k of 1 each token has probability 1, unless vLLM reports the probabilities before truncation.
            completion = await engine.client.generate(_TOP_1_REQUEST, ExtraOutputs())
            if median(completion.logprobs) < -1e-6:
                raise RunError(f"Start the vLLM at {engine.client.url} with --logprobs-mode processed_logprobs.")
        if self._base_check:
            await self._base_check.verify(engine)
        engine.verified = True

    async def _call_all(self, engines: list[EngineState], call: Callable[[EngineState], Awaitable[None]]) -> None:
        """Run one stage of an update on all the engines at once, and remove those on which it fails."""
        outcomes = await asyncio.gather(*map(call, engines), return_exceptions=True)
        for engine, outcome in zip(engines, outcomes, strict=True):
            if isinstance(outcome, EngineFailed):
                self._remove(engine, outcome)
                engine.failed_updates += 1
                if engine.failed_updates >= MAX_FAILURES:
                    raise RunError(
                        f"{MAX_FAILURES} weight updates in a row failed. The last time, {self._last_failure}."
                    )
            elif outcome is not None:
                raise outcome

    # Health

    async def watch(self, engine: EngineState) -> None:
        """Check an engine's health until this is cancelled, and bring the engine back in whenever it recovers."""
        with self._deferring_fatal_errors():
            while True:
                engine.departed.clear()
                engine.client.url = await engine.handle.url()
                is_healthy = await self._check_health(engine)
                await engine.handle.record_health_check(is_healthy)
                await self._send_weights_if_missing(engine)
                if engine.version is None:
                    await asyncio.sleep(RECHECK_SECONDS)
                else:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(engine.departed.wait(), self._config.health_interval)

    async def wait_until_ready(self, count: int) -> None:
        """Wait until `count` engines pass their health checks."""

        def enough_are_healthy() -> bool:
            return sum(engine.server_info is not None for engine in self.members) >= count

        await self._wait_until(enough_are_healthy, "the engines to start")

    async def _check_health(self, engine: EngineState) -> bool:
        """Return whether the engine answers. One that does not leaves the pool."""
        try:
            server_info = await engine.client.check_health(max(self._config.health_interval, MIN_CHECK_TIMEOUT))
        except EngineFailed as failure:
            self._remove(engine, failure)
            return False
        if server_info.seq_len and server_info.seq_len < self._seq_len:
            raise RunError(
                f"The engine at {engine.client.url} takes {server_info.seq_len} tokens, and seq_len is "
                f"{self._seq_len}. Start it with a longer context, or lower seq_len."
            )
        engine.server_info = server_info
        self._notify_waiters()
        return True

    async def _send_weights_if_missing(self, engine: EngineState) -> None:
        """Update an engine that has started or recovered since the latest version was published."""

        def lacks_weights() -> bool:
            return engine.server_info is not None and engine.version is None

        if self._version is not None and lacks_weights():
            async with self._update_lock:
                # The update that held the lock may have included this engine.
                if lacks_weights():
                    await self._update([engine])

    def _remove(self, engine: EngineState, failure: EngineFailed) -> None:
        """Make an engine leave the pool. Its open calls fail at once, so that their requests move to another."""
        self._last_failure = f"engine {engine.number} at {engine.client.url} failed: {failure}"
        if engine.server_info:
            logger.warning("Engine %d at %s has left the pool: %s.", engine.number, engine.client.url, failure)
            engine.departures += 1
        engine.server_info = None
        engine.version = None
        engine.adapters = []
        self._router.leave(engine.number)
        engine.client.abandon_calls()
        engine.departed.set()

    # Reporting

    @property
    def idle_seconds(self) -> float:
        """The total time for which the engines had too few requests to be busy."""
        return self._idle_timer.seconds

    async def load(self) -> Load:
        """Return the highest KV cache usage among the engines, and the number of preemptions on all of them."""
        serving = [engine for engine in self.members if engine.version is not None]
        await asyncio.gather(*map(self._refresh_load, serving))
        kv_usage = max((engine.load.kv_usage for engine in serving), default=0.0)
        return Load(kv_usage, self._preemptions)

    async def _refresh_load(self, engine: EngineState) -> None:
        # A failure is ignored here, because the health checks decide which engines are down.
        with contextlib.suppress(EngineFailed, RunError):
            earlier = engine.load
            engine.load = await engine.client.load(MIN_CHECK_TIMEOUT)
            # An engine's count starts again from 0 when it restarts.
            self._preemptions += max(0, engine.load.preemptions - earlier.preemptions)

    def gauges(self) -> Metrics:
        """Report how many engines take requests."""
        return {"inference/engines": sum(engine.version is not None for engine in self.members)}

    def waits(self) -> list[str]:
        """Say which engines are down, and which do not have the current weights yet."""
        deadline = f"(inference.ready_timeout is {self._config.ready_timeout:g} s)"
        down = [engine.number for engine in self.members if not engine.server_info]
        behind = [engine.number for engine in self.members if engine.server_info and engine.version != self._version]
        sentences = []
        if down:
            sentences.append(f"Requests wait for the engines {down} to answer {deadline}.")
        if behind:
            sentences.append(f"Requests wait for the engines {behind} to take version {self._version} {deadline}.")
        return sentences

    # Waiting

    async def _wait_until(self, condition: Callable[[], bool], description: str) -> None:
        """Wait until `condition` holds. Raise the pool's fatal error if it has one, or gets one meanwhile."""
        timeout = self._config.ready_timeout
        try:
            async with asyncio.timeout(timeout):
                while not (self._fatal_error or condition()):
                    await self._state_changed.wait()
        except TimeoutError:
            message = f"The run waited {timeout:g} s (inference.ready_timeout) for {description}."
            if self._last_failure:
                message += f" Most recently, {self._last_failure}."
            raise RunError(message) from None
        if self._fatal_error:
            raise self._fatal_error

    def _notify_waiters(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    @contextlib.contextmanager
    def _deferring_fatal_errors(self) -> Iterator[None]:
        """Catch a `RunError`, and store it for the next request to raise."""
        try:
            yield
        except RunError as error:
            self._fatal_error = self._fatal_error or error
            self._notify_waiters()


class _IdleTimer:
    """Adds up the time for which at most `BUSY_FRACTION` of the peak number of requests was open."""

    def __init__(self) -> None:
        self._open_requests = 0
        self._peak = 0
        self._total = 0.0
        self._updated_at = time.monotonic()

    @property
    def seconds(self) -> float:
        if self._open_requests > BUSY_FRACTION * self._peak:
            return self._total
        return self._total + (time.monotonic() - self._updated_at)

    def add_open_requests(self, change: int) -> None:
        self._update_total()
        self._open_requests += change
        self._peak = max(self._peak, self._open_requests)

    def reset_peak(self) -> None:
        self._update_total()
        self._peak = self._open_requests

    def _update_total(self) -> None:
        self._total = self.seconds
        self._updated_at = time.monotonic()

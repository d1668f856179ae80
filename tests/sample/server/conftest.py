"""The server's app in the test's own process, where a test can see and wait for each step of the engine."""

import asyncio
from contextlib import closing

import httpx
import pytest

from ramet.chat.renderer import Renderer
from ramet.model.device import Device
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.sample.server.app import server_app
from ramet.sample.server.served_model import ServedModel
from ramet.system.concurrency import background_tasks
from ramet.weights.receiver import WeightReceiver
from tests import tiny
from tests.servers import KEY

SEQ_LEN = 2048


class LocalServer(httpx.AsyncClient):
    """A client of the app, which also exposes the engine behind it."""

    def __init__(self, app, sampler):
        headers = {"Authorization": f"Bearer {KEY}"}
        super().__init__(transport=httpx.ASGITransport(app), base_url="http://test", headers=headers)
        self.app = app
        self.sampler = sampler
        self.engine = sampler.engine
        self.engine.step = self._counted_step
        self.steps = []
        """The number of tokens that each step ran."""
        self._loop = asyncio.get_running_loop()
        self._stepped = asyncio.Event()

    def _counted_step(self):
        before = self.engine.computed_tokens
        finished = Engine.step(self.engine)
        self.steps.append(self.engine.computed_tokens - before)
        self._loop.call_soon_threadsafe(self._stepped.set)
        return finished

    async def wait_for_steps(self, count):
        """Return after `count` steps in all. Each step needs the event loop, so only a few more can have begun."""
        while len(self.steps) < count:
            await self._stepped.wait()
            self._stepped.clear()

    async def wait_until_idle(self):
        async with asyncio.timeout(120):
            while self.sampler.open_requests:
                await asyncio.sleep(0.001)


@pytest.fixture
async def local_server(model_folder):
    model = tiny.ramet_model(model_folder).requires_grad_(False)
    renderer = Renderer(tiny.tokenizer())
    engine = Engine(model, EngineConfig(kv_cache_tokens=2 * SEQ_LEN), SEQ_LEN, renderer.decode)
    with closing(Device()) as device:
        sampler = EmbeddedSampler(engine, device)
        await sampler.publish(0)
        served = ServedModel("tiny", "tiny", SEQ_LEN, renderer, sampler, None, WeightReceiver(model), [])
        async with LocalServer(server_app(served, KEY), sampler) as server, background_tasks(sampler.serve()):
            yield server

"""The models that take part in a run's episodes, each loaded or connected once."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING

from ramet.launch.config import CommandConfig
from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.endpoint import EndpointSpeaker
from ramet.orchestrate.player import Player
from ramet.orchestrate.source import Source
from ramet.orchestrate.speakers import Speaker, TokenSpeaker

if TYPE_CHECKING:
    from ramet.chat.config import RendererConfig
    from ramet.launch.local_model import LocalModel
    from ramet.model.device import Device


class Cast:
    """What it opens is closed with `stack`. It imports torch only for a model that runs here."""

    def __init__(
        self,
        config: CommandConfig,
        stack: AsyncExitStack,
        concurrency: ConcurrencyConfig,
        device: "Device | None" = None,
        lockstep: bool = False,
    ) -> None:
        self._config, self._stack, self._device = config, stack, device
        self._dispatcher = Dispatcher(concurrency.max_inflight, lockstep)
        self._frozen: dict[str, LocalModel] = {}

    async def frozen(self, name: str, renderer: "RendererConfig | None" = None) -> "LocalModel":
        from ramet.launch.local_model import frozen_model
        from ramet.model.device import Device

        if self._device is None:
            self._device = Device()
            self._stack.callback(self._device.close)
        if name not in self._frozen:
            loading = frozen_model(self._device, self._config, name, renderer)
            self._frozen[name] = await self._stack.enter_async_context(loading)
        return self._frozen[name]

    def speaker(self, model: "LocalModel", rendered_as: "LocalModel | None" = None) -> Speaker:
        renderer = (rendered_as or model).renderer
        renderer.require_template()
        return TokenSpeaker(model.name, renderer, model.sampler, self._dispatcher, self._config.context)

    async def player(self, policies: Mapping[Source, Speaker], tasks_per_minute: float | None = None) -> Player:
        voices = {}
        for key, model in self._config.models.items():
            speaker: Speaker
            if model.base_url:
                speaker = await self._stack.enter_async_context(aclosing(EndpointSpeaker(model.name, model)))
            else:
                speaker = self.speaker(await self.frozen(model.name))
            voices[key] = speaker, model.sampling
        player = Player(self._dispatcher, policies, voices, tasks_per_minute)
        return await self._stack.enter_async_context(aclosing(player))

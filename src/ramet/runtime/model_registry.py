"""The models that take part in a run's episodes, each loaded or connected once."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, NamedTuple

from ramet.algorithms.config import TeacherConfig
from ramet.config.schemas import CommandConfig
from ramet.errors import UserError
from ramet.orchestrate.chat_clients import ChatClient, ChatModel, TokenChatClient
from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.endpoint_client import EndpointChatClient
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source
from ramet.records import Sampler, Scorer, TokenSource
from ramet.system.concurrency import background_tasks

if TYPE_CHECKING:
    from ramet.chat.config import RendererConfig
    from ramet.chat.renderer import Renderer
    from ramet.model.device import Device
    from ramet.runtime.local_model import LocalModel


class Teacher(NamedTuple):
    sampler: TokenSource
    scorer: Scorer


class ModelRegistry:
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
        self._dispatcher = Dispatcher(concurrency, lockstep)
        self._frozen: dict[str, LocalModel] = {}
        self._teachers: dict[str, Teacher] = {}

    async def frozen(self, name: str, renderer: "RendererConfig | None" = None) -> "LocalModel":
        from ramet.model.device import Device
        from ramet.runtime.local_model import frozen_model

        if self._device is None:
            self._device = Device()
            self._stack.callback(self._device.close)
        if name not in self._frozen:
            loading = frozen_model(self._device, self._config, name, renderer)
            self._frozen[name] = await self._stack.enter_async_context(loading)
        return self._frozen[name]

    async def teacher(self, config: TeacherConfig, policy: "Renderer") -> Teacher:
        if config.name not in self._teachers:
            teacher: Teacher
            if config.base_url:
                from ramet.sample.remote.teacher import RemoteTeacher  # brings in httpx, which a dry run does without

                remote = await self._stack.enter_async_context(aclosing(RemoteTeacher(config.name, config)))
                teacher, alike = Teacher(remote, remote), await remote.shares_vocabulary(policy)
                if remote.seq_len and remote.seq_len < self._config.context:
                    raise UserError(
                        f"The teacher {config.name} takes {remote.seq_len} tokens, and seq_len is "
                        f"{self._config.context}. Lower seq_len, or start the teacher with a longer context."
                    )
            else:
                local = await self.frozen(config.name)
                teacher = Teacher(local.sampler, local)
                alike = local.renderer.tokenizer.get_vocab() == policy.tokenizer.get_vocab()
            if not alike:
                raise UserError(
                    f"The teacher {config.name} has another vocabulary than the policy, so it cannot share tokens."
                )
            self._teachers[config.name] = teacher
        return self._teachers[config.name]

    async def policy(self, name: str, renderer: "Renderer", sampler: Sampler) -> ChatClient:
        """The number of episodes in flight follows its load."""
        await self._stack.enter_async_context(background_tasks(self._dispatcher.track_load(sampler)))
        return self.chat_client(name, renderer, sampler)

    def chat_client(self, name: str, renderer: "Renderer", sampler: TokenSource) -> ChatClient:
        renderer.require_template()
        return TokenChatClient(name, renderer, sampler, self._dispatcher, self._config.context)

    async def rollout_runner(
        self, policies: Mapping[Source, ChatClient], tasks_per_minute: float | None = None
    ) -> RolloutRunner:
        frozen_models = {}
        for key, model in self._config.models.items():
            client: ChatClient
            if model.base_url:
                client = await self._stack.enter_async_context(aclosing(EndpointChatClient(model.name, model)))
            else:
                local = await self.frozen(model.name)
                client = self.chat_client(local.name, local.renderer, local.sampler)
            client.check(model.sampling)
            frozen_models[key] = ChatModel(client, model.sampling)
        for source, policy in policies.items():
            policy.check(source.config.sampling)
        runner = RolloutRunner(self._dispatcher, policies, frozen_models, tasks_per_minute)
        return await self._stack.enter_async_context(aclosing(runner))

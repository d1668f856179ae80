"""Opens every model that a run's episodes talk to, other than the policy: teachers, judges and simulated users.

A model on this machine is a frozen session, and is loaded once however many sources use it.
A model at a `base_url` is a client. The registry then builds the `RolloutRunner` that runs episodes with them all.
"""

from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, NamedTuple

from ramet.algorithms.config import TeacherConfig
from ramet.chat.config import RendererConfig
from ramet.config.schemas import CommandConfig, TrainingConfig, frozen_session_config
from ramet.errors import UserError
from ramet.orchestrate.chat_clients import ChatClient, ChatModel, TokenChatClient
from ramet.orchestrate.config import ConcurrencyConfig, FrozenModelConfig
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.endpoint_client import EndpointChatClient
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source
from ramet.records import Scorer, TokenSource
from ramet.system.concurrency import background_tasks

if TYPE_CHECKING:
    from ramet.chat.renderer import Renderer
    from ramet.runtime.async_session import AsyncSession


class Teacher(NamedTuple):
    """A model that has the policy's vocabulary, so that it can sample in the policy's place and score its tokens."""

    sampler: TokenSource
    scorer: Scorer


class ModelRegistry:
    """Holds a run's frozen models until `stack` is closed. It imports torch only if one of them runs here."""

    def __init__(
        self,
        config: CommandConfig,
        stack: AsyncExitStack,
        concurrency: ConcurrencyConfig,
        policy: "AsyncSession | None" = None,
        lockstep: bool = False,
    ) -> None:
        """Frozen models share the device of `policy`, if it has one here. `lockstep` is for a deterministic run."""
        self._config = config
        self._stack = stack
        self._device = policy.device if policy else None
        self._dispatcher = Dispatcher(concurrency, lockstep)
        self._sessions: dict[str, AsyncSession] = {}
        self._teachers: dict[str, Teacher] = {}

    async def frozen_session(self, name: str, renderer: RendererConfig | None = None) -> "AsyncSession":
        """Return a frozen session of this model, and load it if this is its first use."""
        from ramet.runtime.async_session import AsyncSession  # This imports torch.

        if name not in self._sessions:
            budget = self._config.training.micro_batch_tokens if isinstance(self._config, TrainingConfig) else "auto"
            config = frozen_session_config(self._config, name, renderer or RendererConfig(), budget)
            session = await self._stack.enter_async_context(AsyncSession(config, frozen=True, device=self._device))
            await self._stack.enter_async_context(background_tasks(session.raise_on_failure()))
            self._device = session.device
            self._sessions[name] = session
        return self._sessions[name]

    async def teacher(self, config: TeacherConfig, policy: "Renderer") -> Teacher:
        """Return the teacher, and refuse one whose vocabulary is not that of the policy's renderer."""
        if config.name not in self._teachers:
            open_teacher = self._remote_teacher if config.base_url else self._local_teacher
            self._teachers[config.name] = await open_teacher(config, policy)
        return self._teachers[config.name]

    async def policy_client(self, session: "AsyncSession") -> ChatClient:
        """Return the chat client of the policy. From now on, the number of episodes in flight follows its load."""
        await self._stack.enter_async_context(background_tasks(self._dispatcher.track_load(session.sampler)))
        return self.chat_client(session.config.model.name, session.renderer, session.sampler)

    def chat_client(self, name: str, renderer: "Renderer", sampler: TokenSource) -> ChatClient:
        """Return a client that renders messages with `renderer`, and samples the replies from `sampler`."""
        renderer.require_template()
        return TokenChatClient(name, renderer, sampler, self._dispatcher, self._config.context)

    async def rollout_runner(
        self, policies: Mapping[Source, ChatClient], tasks_per_minute: float | None = None
    ) -> RolloutRunner:
        """Return the runner of these sources, each with its policy's client. Seats may also use `[models]`."""
        frozen_models = {}
        for key, model in self._config.models.items():
            client = await self._frozen_client(model)
            client.check(model.sampling)
            frozen_models[key] = ChatModel(client, model.sampling)
        for source, policy in policies.items():
            policy.check(source.config.sampling)
        runner = RolloutRunner(self._dispatcher, policies, frozen_models, tasks_per_minute)
        return await self._stack.enter_async_context(aclosing(runner))

    async def _frozen_client(self, model: FrozenModelConfig) -> ChatClient:
        if model.base_url:
            return await self._stack.enter_async_context(aclosing(EndpointChatClient(model.name, model)))
        session = await self.frozen_session(model.name)
        return self.chat_client(model.name, session.renderer, session.sampler)

    async def _local_teacher(self, config: TeacherConfig, policy: "Renderer") -> Teacher:
        session = await self.frozen_session(config.name)
        if session.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise _other_vocabulary(config)
        return Teacher(session.sampler, session)

    async def _remote_teacher(self, config: TeacherConfig, policy: "Renderer") -> Teacher:
        from ramet.sample.remote.teacher import RemoteTeacher  # A dry run does without this import.

        remote = await self._stack.enter_async_context(aclosing(RemoteTeacher(config.name, config)))
        shares_vocabulary = await remote.shares_vocabulary(policy)  # This also asks the server for its `seq_len`.
        if remote.seq_len and remote.seq_len < self._config.context:
            raise UserError(
                f"The teacher {config.name} takes {remote.seq_len} tokens, and seq_len is "
                f"{self._config.context}. Lower seq_len, or start the teacher with a longer context."
            )
        if not shares_vocabulary:
            raise _other_vocabulary(config)
        return Teacher(remote, remote)


def _other_vocabulary(config: TeacherConfig) -> UserError:
    return UserError(f"The teacher {config.name} has another vocabulary than the policy, so it cannot share tokens.")

"""The session, which owns a model's weights and offers the few verbs that every kind of training is written on.

    async with AsyncSession(config) as session:
        [replies] = await session.sample([session.render(messages)], n=8)
        await session.forward_backward([reply.as_example(advantage(reply)) for reply in replies])
        await session.optim_step(lr=1e-6)

The verbs are the same whether the model is in this process, sharded over ranks, or also served by engines.
The session decides when the sampler pauses, which version of the weights it has, and when its cache is emptied.
It knows nothing of environments, datasets or run directories: those belong to the recipes, which call it.
"""

import asyncio
import logging
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ramet.chat.prompts import PromptOptions
from ramet.config.loader import load_dict
from ramet.config.schemas import SessionConfig
from ramet.errors import UserError
from ramet.files.images import image_sources
from ramet.model import architecture
from ramet.model.device import Device
from ramet.model.hf import load
from ramet.orchestrate.source import keyed_seed
from ramet.records import Floats, Metrics, Sample, Sampler, Watched
from ramet.rollouts import Message
from ramet.rundir.run_directory import lock_directory
from ramet.runtime import preflight
from ramet.runtime.background import Background
from ramet.runtime.batches import Batch, Example, SampledReply, SequenceLoss, TokenLoss, to_samples
from ramet.runtime.deployment import Deployment
from ramet.runtime.destinations import check_export_destination, check_save_destination
from ramet.runtime.generation import SamplingOptions, checked_prompts, sample_replies
from ramet.runtime.saves import (
    OPEN_IT_INSTEAD,
    RESERVED_STATE_KEYS,
    checked_state,
    verified_checkpoint,
    write_checkpoint,
)
from ramet.runtime.sequence_loss import linearise
from ramet.runtime.session_sampler import SessionSampler
from ramet.runtime.tokenizer import NO_TOKEN_LIMIT, check_embedding, load_renderer
from ramet.runtime.worker import ModelWorker, WorkerSpec
from ramet.runtime.worker_group import LocalWorkers, WorkerGroup
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.sample.remote.pool import EnginePool
from ramet.system.concurrency import uninterrupted
from ramet.train.loss_parts import LossSpec

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_NOT_OPEN = "This session is not open. Use it inside its `with` block."


class AsyncSession(Watched):
    """A model that can be sampled from and trained. Use it with `async with`, or use `Session` in ordinary code."""

    def __init__(
        self,
        config: Mapping[str, Any] | SessionConfig,
        *,
        frozen: bool = False,
        checkpoint: PathLike | None = None,
        version: int = 0,
        work_dir: PathLike | None = None,
        log_name: str = "session",
        device: Device | None = None,
    ) -> None:
        """Check the config. The model is loaded when the session is entered.

        Args:
            config: The keys of an RL config that describe the model, the trainer and the deployment.
            frozen: Load the model only to sample and to score, as for a teacher or a reference.
            checkpoint: A save to start from. This does what `load` does, before any engine gets the weights.
            version: The version number that the starting weights get.
            work_dir: Where other processes keep their logs and exchange weights. The default is a temporary folder.
            log_name: What the names of those logs start with.
            device: Another session's `device`, to take turns on it rather than compete for it.
        """
        if not isinstance(config, SessionConfig):
            config = load_dict(SessionConfig, config)
            preflight.check_not_damaged(config.model.name)
            if checkpoint and not frozen:
                verified_checkpoint(_absolute(checkpoint))
        self.config = config
        self.version = version
        """The version of the weights. It rises by one with every update, and with every `load`."""
        self.device = device
        """The device of a model in this process, and otherwise None."""
        self._is_frozen = frozen
        self._checkpoint = _absolute(checkpoint) if checkpoint else None
        self._work_dir = _absolute(work_dir) if work_dir else None
        self._log_name = log_name
        self._stack = AsyncExitStack()
        self._components: list[Watched] = []
        self._open_workers: WorkerGroup | None = None
        self._sampler: SessionSampler | None = None
        self._was_entered = False
        self._save_lock = asyncio.Lock()
        self._call_order = asyncio.Lock()
        """Every verb that uses the weights holds this, except `sample`. So they run in the order of their calls."""
        self._unseeded_calls = 0
        if frozen and (checkpoint or not self.config.is_one_process):
            raise UserError("A frozen session takes no checkpoint, and runs on one device without engines.")

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise UserError("A session can be opened only once. Make a new one.")
        self._was_entered = True
        try:
            await self._start()
        except BaseException as error:
            await self.__aexit__(type(error), error, error.__traceback__)
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._open_workers = None
        self._sampler = None
        self._components = []
        await self._stack.__aexit__(kind, error, traceback)

    # Text and tokens

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self.renderer.tokenizer

    def render(self, messages: list[Message], tools: list[Any] | None = None, **template_args: Any) -> list[int]:
        """Return the token ids of a conversation, ready for the assistant's reply."""
        _check_messages(messages)
        for name in template_args:
            if name in ("add_generation_prompt", "continue_final_message", "tokenize"):
                raise UserError(
                    f"render takes no {name}: it always returns token ids that end where the assistant's reply starts. "
                    "For a conversation to train on, use render_examples."
                )
            if not self.renderer.reads_argument(name):
                raise UserError(f"The chat template of {self.config.model.name} never reads {name}. Leave it out.")
        token_ids = self.renderer.prompt_ids(messages, tools or None, NO_TOKEN_LIMIT, (), PromptOptions(template_args))
        assert token_ids is not None
        return list(token_ids)

    def render_examples(self, messages: list[Message], tools: list[Any] | None = None) -> list[Example]:
        """Return a conversation as examples for supervised learning, with a weight of 1 on the assistant's tokens.

        There is one example, and one more each time that the chat template rewrites earlier turns.
        """
        _check_messages(messages)
        sequences = self.renderer.training_sequences(messages, tools or None, frozenset({"assistant"}), {})
        examples = [Example(list(item.token_ids), [0.0, *map(float, item.trained[1:])]) for item in sequences]
        if not any(any(example.weights) for example in examples):
            raise UserError('This conversation has nothing to train on. It needs a message with the role "assistant".')
        return examples

    def parse(self, reply: SampledReply, tools: list[Any] | None = None) -> Message:
        """Return a reply as an assistant message in OpenAI's form, with its reasoning and tool calls set apart."""
        if not isinstance(reply, SampledReply):
            raise UserError(f"parse takes a reply that `sample` returned, not a {type(reply).__name__}.")
        message, _ = self.renderer.parse(reply.prompt_ids, reply.text, tools or None)
        return message

    # Sampling

    @property
    def sampler(self) -> Sampler:
        """What `sample` is built on. It takes single requests, which is how the episodes of environments use it."""
        preflight.check_can_sample(self.config)
        if self._sampler is None:
            raise UserError(_NOT_OPEN)
        return self._sampler

    async def sample(
        self,
        prompts: Iterable[Sequence[int]],
        n: int = 1,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
    ) -> list[list[SampledReply]]:
        """Sample `n` replies to each prompt, from the current weights.

        The same seed gives the same replies. Without one, each call gets a new seed that follows from the config's.
        """
        if seed is None:
            self._unseeded_calls += 1
            seed = keyed_seed(self.config.seed, self.version, self._unseeded_calls)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        options = SamplingOptions.from_arguments(
            n=n, max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, stop=stops, seed=seed
        )
        prompts = checked_prompts(prompts, self._workers.info.vocabulary_size, self.config.context)
        return await sample_replies(self.sampler, self.renderer, prompts, options, self.config.context)

    # Training

    @property
    def lr(self) -> float:
        """The config's `trainer.optim.lr`, which `optim_step` uses unless it is given another."""
        return float(self.config.trainer.optim.lr)

    async def forward(self, batch: Batch) -> list[Tensor]:
        """Return, for each example, the log-probabilities of the tokens whose weight is not 0. Nothing is trained."""
        return _as_tensors(await self.score(batch))

    async def score(self, samples: Batch) -> list[Floats]:
        """Do what `forward` does, and return NumPy arrays. This makes the session a `Scorer` for ramet's algorithms."""
        checked_samples = self.to_samples(samples)
        async with self._call_order:
            return await self._workers.score(checked_samples)

    async def forward_backward(self, batch: Batch, loss: TokenLoss | SequenceLoss | None = None) -> Metrics:
        """Add the gradient of a loss on this batch to the gradient so far, and return metrics such as `loss`.

        The default loss is the sum of `-weight * log p` over all tokens. Nothing is averaged, so calls add up.
        `loss` may be a `TokenLoss`, or a function from what `forward` returns to a scalar. With a function, the
        weights only select the tokens that it sees. If a pass fails, the whole gradient so far is discarded.
        """
        workers = self._trainable_workers
        samples = self.to_samples(batch, needs_replies=isinstance(loss, TokenLoss))
        if not callable(loss) and not isinstance(loss, TokenLoss | None):
            raise UserError(f"loss must be a function or a ramet.TokenLoss, not {type(loss).__name__}.")

        async with self._call_order:
            if callable(loss):
                value, samples = linearise(loss, samples, _as_tensors(await workers.score(samples)))
                return await self._add_gradient(workers, samples, None) | {"loss": value}
            return await self._add_gradient(workers, samples, loss)

    async def optim_step(self, lr: float | None = None) -> Metrics:
        """Clip the gradient, update the weights, and clear the gradient. Sampling then uses the new weights.

        `lr` defaults to `trainer.optim.lr`. Nothing changes if there is no gradient, or if it is not finite.
        """
        workers = self._trainable_workers
        rate = self.lr if lr is None else float(lr)
        if not 0 <= rate < math.inf:
            raise UserError(f"lr must be a finite number of 0 or more, not {lr}.")
        async with self._call_order, self.trainers_turn():
            metrics, updated = await workers.optim_step(rate)
            if updated:
                self._raise_version()
        if metrics["optim/skipped"]:
            logger.warning("An update is skipped, because its gradient is not finite.")
        if updated and self._sampler:
            metrics |= await self._sampler.publish_if_used()
        return metrics

    async def zero_grad(self) -> None:
        """Discard the gradient so far."""
        async with self._call_order:
            await self._trainable_workers.call(ModelWorker.zero_grad)

    def to_samples(self, batch: Batch, needs_replies: bool = False) -> list[Sample]:
        """Check a batch against this model, and return it in the trainer's form, which the verbs also take."""
        return to_samples(batch, self._workers.info.vocabulary_size, self._max_length, needs_replies)

    # Files

    async def save(
        self, path: PathLike, state: Mapping[str, Any] | None = None, *, on_copied: Callable[[], None] | None = None
    ) -> None:
        """Write the weights and the optimizer's state as a checkpoint, which replaces an earlier save at that path.

        `state` is any JSON of the caller's own, which `load` gives back. The folder appears only once it is whole.
        With `on_copied`, the files are written from a copy, and it is called as soon as training may go on.
        A save that has begun is finished, even if the caller is cancelled.
        """
        workers = self._trainable_workers
        folder = _absolute(path)
        state = checked_state(state or {})

        # Later calls wait until this turn ends, which is when the tensors have been copied or the save has ended.
        await self._call_order.acquire()
        turn = ExitStack()
        turn.callback(self._call_order.release)

        def end_turn_early() -> None:
            assert on_copied
            turn.close()
            on_copied()

        with turn:
            async with self._save_lock:
                check_save_destination(folder, in_use=workers.info.source_folders)
                # The workers cannot be stopped, and would answer the next save with the result of an abandoned one.
                writing = write_checkpoint(workers, folder, state, end_turn_early if on_copied else None)
                await uninterrupted(asyncio.create_task(writing))

    async def load(self, path: PathLike) -> dict[str, Any]:
        """Go back to a checkpoint's weights and optimizer state, clear the gradient, and return the saved `state`."""
        workers = self._trainable_workers
        folder = _absolute(path)
        async with self._call_order:
            state = await asyncio.to_thread(verified_checkpoint, folder)
            reason = await workers.call(ModelWorker.check_checkpoint, folder)
            if reason:
                raise UserError(f"The checkpoint {folder} cannot be loaded: {reason}. {OPEN_IT_INSTEAD}")
            async with self.changing_weights():
                await workers.load(folder)
        return {key: value for key, value in state.items() if key not in RESERVED_STATE_KEYS}

    async def export(self, path: PathLike) -> None:
        """Write the model to a new folder that plain `transformers` loads. An adapter also goes to `adapter/` in it."""
        folder = _absolute(path)
        async with self._call_order:
            check_export_destination(folder)
            await self._trainable_workers.call(ModelWorker.export, folder)

    # Direct access, which `ramet check` uses to compare the model with a reference

    @property
    def local_worker(self) -> ModelWorker:
        """The worker of a model in this process. Use its tensors only through `device`."""
        assert isinstance(self._workers, LocalWorkers)
        return self._workers.worker

    def trainers_turn(self) -> AbstractAsyncContextManager[None]:
        """Keep the sampler off the weights for the length of the block."""
        return self._sampler.trainers_turn() if self._sampler else nullcontext()

    @asynccontextmanager
    async def changing_weights(self) -> AsyncIterator[None]:
        """Let the block change the weights. They then get a new version, and sampling uses them."""
        async with self.trainers_turn():
            yield
            self._raise_version()
        if self._sampler:
            await self._sampler.publish_if_used()

    # Health

    async def raise_on_failure(self) -> NoReturn:
        """Wait until a rank or an engine fails between calls, and raise the reason. The weights may still be saved."""
        await self._background.raise_on_failure()

    def gauges(self) -> Metrics:
        return {key: value for component in self._components for key, value in component.gauges().items()}

    def waits(self) -> list[str]:
        return [wait for component in self._components for wait in component.waits()]

    def give_up(self, failure: Exception) -> None:
        for component in self._components:
            component.give_up(failure)

    # Internals

    @property
    def _workers(self) -> WorkerGroup:
        if self._open_workers is None:
            raise UserError(_NOT_OPEN)
        return self._open_workers

    @property
    def _trainable_workers(self) -> WorkerGroup:
        if self._is_frozen:
            raise UserError("This session is frozen, so it can only sample and score.")
        return self._workers

    async def _add_gradient(self, workers: WorkerGroup, samples: list[Sample], loss: TokenLoss | None) -> Metrics:
        async with self.trainers_turn():
            batches = await asyncio.to_thread(workers.info.packer.for_training, samples)
            metrics = await workers.forward_backward(batches, loss.spec if loss else LossSpec())
        if loss is None:
            metrics.pop("loss/rl", None)  # The default loss has only this part.
        return metrics

    def _raise_version(self) -> None:
        self.version += 1
        if self._sampler:
            self._sampler.set_version(self.version)

    async def _start(self) -> None:
        self._background = Background()
        spec = self._prepare_spec()
        deployment = Deployment(spec, self.renderer, self._stack, self._background)
        self._components = deployment.components
        engine: EmbeddedSampler | EnginePool | None
        if self.config.is_one_process:
            if self.device is None:
                self.device = Device()
                self._stack.callback(self.device.close)
            self._open_workers, engine = await deployment.start_here(self.device)
        else:
            work_dir = self._work_dir or self._temporary_work_dir()
            log_stem = work_dir / "logs" / self._log_name
            log_stem.parent.mkdir(parents=True, exist_ok=True)
            if self._work_dir and self.config.has_engines:
                self._claim_work_dir(self._work_dir)
            self._open_workers, engine = await deployment.start_processes(log_stem, work_dir / "weights")
        if engine:
            self._sampler = SessionSampler(engine, self._background, None if self._is_frozen else self.version)

    def _prepare_spec(self) -> WorkerSpec:
        """Check the config, fetch the model's files, and load the tokenizer."""
        preflight.check_deployment(self.config)
        preflight.check_devices_fit(self.config)
        preflight.check_parallelism(self.config)
        if self.config.deployment.nodes > 1 and "SLURM_JOB_NODELIST" not in os.environ:
            raise UserError(f"[deployment] has {self.config.deployment.nodes} nodes, so it must run in a Slurm job.")

        name = self.config.model.name
        folder = preflight.starting_folder(name, self._checkpoint)  # Any download comes before other processes start.
        self._max_length = architecture.context_limit(load.load_config(name, folder, self.config.seq_len))
        self.config = self.config.fitted_to(self._max_length)
        self.renderer = load_renderer(name, folder, self.config.renderer, self.config.context)
        """Turns messages into tokens and back. `render` and `parse` are built on it."""
        if self._is_frozen:
            check_embedding(name, folder, self.renderer)
            return WorkerSpec(self.config, folder, self.tokenizer, self.renderer.stop_ids, start=None)
        return WorkerSpec.for_training(self.config, folder, self.renderer, self._checkpoint)

    def _claim_work_dir(self, work_dir: Path) -> None:
        """Keep a second session out of the folder, since the engines of one would load the weights of the other."""
        try:
            self._stack.enter_context(lock_directory(work_dir / "logs"))  # A run has locked `work_dir` itself.
        except UserError:
            raise UserError(f"Another session is using {work_dir}. Give each session a work_dir of its own.") from None

    def _temporary_work_dir(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="ramet-session-"))

        def remove_unless_mentioned(_kind: object, error: BaseException | None, _traceback: object) -> None:
            if str(folder) not in str(error):  # A failure's message may point to a log in there.
                shutil.rmtree(folder, ignore_errors=True)

        self._stack.push(remove_unless_mentioned)
        return folder


def _as_tensors(logprobs: list[Floats]) -> list[Tensor]:
    return [torch.from_numpy(values.copy()) for values in logprobs]


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def _check_messages(messages: list[Message]) -> None:
    if not isinstance(messages, list) or not messages or not all(isinstance(item, dict) for item in messages):
        raise UserError('Messages must be a list such as [{"role": "user", "content": "Hello"}].')
    if image_sources(messages):
        raise UserError("These messages have an image, which token ids cannot carry. Use `ramet rl` or `ramet sft`.")

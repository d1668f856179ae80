"""`ramet.Session`, the session for scripts and notebooks.

It runs an `AsyncSession` on an event loop in a thread of its own, and each verb waits for its result there.
That loop goes on between calls, so engines stay supervised. It also works where the caller's thread already runs a
loop, as a notebook's does. `async_session.py` has the implementation.
"""

import asyncio
import gc
import threading
import weakref
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar

from torch import Tensor

from ramet.errors import UserError
from ramet.records import Metrics
from ramet.rollouts import Message
from ramet.runtime.async_session import AsyncSession, PathLike
from ramet.runtime.batches import Batch, Example, SampledReply, SequenceLoss, TokenLoss
from ramet.runtime.sequence_loss import linearise
from ramet.system import clock

T = TypeVar("T")


class Session:
    """A model that can be sampled from and trained, on one device or on many.

        with ramet.Session({"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}}) as session:
            [replies] = session.sample([session.render(messages)], n=8, max_tokens=32)
            session.forward_backward([reply.as_example(advantage(reply)) for reply in replies])
            session.optim_step(lr=2e-5)

    In a notebook, leave out `with`, and call `close` when you are done.
    """

    def __init__(self, config: Mapping[str, Any], *, frozen: bool = False, work_dir: PathLike | None = None) -> None:
        """Load the model, and start any other processes that the config asks for.

        Args:
            config: The keys of an RL config that describe the model, the trainer and the deployment.
            frozen: Load the model only to sample and to score, as for a teacher or a reference.
            work_dir: Where other processes keep their logs and exchange weights. The default is a temporary folder.
        """
        self._session = AsyncSession(config, frozen=frozen, work_dir=work_dir)
        self._thread = _SessionThread(self._session)
        # The model is also freed when this object is dropped, as happens when a notebook's cell runs again.
        self._finalizer = weakref.finalize(self, self._thread.close_when_dropped)
        try:
            self._thread.opened.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._thread.error = error
        self.close()

    def close(self) -> None:
        """Free the model, and end the session's processes. Whatever has not been saved is lost."""
        if self._finalizer.detach():
            self._thread.close()
            gc.collect()  # A model has reference cycles, so its memory is freed only by a collection.

    @property
    def version(self) -> int:
        """The version of the weights. It rises by one with every update, and with every `load`."""
        return self._session.version

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._session.tokenizer

    def render(self, messages: list[Message], tools: list[Any] | None = None, **template_args: Any) -> list[int]:
        """Return the token ids of a conversation, ready for the assistant's reply."""
        return self._session.render(messages, tools, **template_args)

    def render_examples(self, messages: list[Message], tools: list[Any] | None = None) -> list[Example]:
        """Return a conversation as examples for supervised learning, with a weight of 1 on the assistant's tokens."""
        return self._session.render_examples(messages, tools)

    def parse(self, reply: SampledReply, tools: list[Any] | None = None) -> Message:
        """Return a reply as an assistant message in OpenAI's form, with its reasoning and tool calls set apart."""
        return self._session.parse(reply, tools)

    def sample(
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
        """Sample `n` replies to each prompt, from the current weights. The same seed gives the same replies."""
        sampling = self._session.sample(
            prompts, n, max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, stop=stop, seed=seed
        )
        return self._thread.run(sampling)

    def forward(self, batch: Batch) -> list[Tensor]:
        """Return, for each example, the log-probabilities of the tokens whose weight is not 0. Nothing is trained."""
        return self._thread.run(self._session.forward(batch))

    def forward_backward(self, batch: Batch, loss: TokenLoss | SequenceLoss | None = None) -> Metrics:
        """Add the gradient of a loss on this batch to the gradient so far, and return metrics such as `loss`.

        The default loss is the sum of `-weight * log p` over all tokens. Nothing is averaged, so calls add up.
        `loss` may be a `TokenLoss`, or a function from what `forward` returns to a scalar. With a function, the
        weights only select the tokens that it sees. If a pass fails, the whole gradient so far is discarded.
        """
        if not callable(loss):
            return self._thread.run(self._session.forward_backward(batch, loss))
        # The user's function runs on the user's thread, where `print` and a debugger work as usual.
        samples = self._session.to_samples(batch)
        value, samples = linearise(loss, samples, self.forward(samples))
        return self.forward_backward(samples) | {"loss": value}

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Clip the gradient, update the weights, and clear the gradient. Sampling then uses the new weights.

        `lr` defaults to `trainer.optim.lr`. Nothing changes if there is no gradient, or if it is not finite.
        """
        return self._thread.run(self._session.optim_step(lr), finish_if_interrupted=True)

    def zero_grad(self) -> None:
        """Discard the gradient so far, as after a step that was interrupted."""
        self._thread.run(self._session.zero_grad())

    def save(self, path: PathLike, state: Mapping[str, Any] | None = None) -> None:
        """Write the weights, the optimizer's state and any JSON `state` of your own. An earlier save is replaced."""
        self._thread.run(self._session.save(path, state), finish_if_interrupted=True)

    def load(self, path: PathLike) -> dict[str, Any]:
        """Go back to a checkpoint's weights and optimizer state, clear the gradient, and return the saved `state`."""
        return self._thread.run(self._session.load(path), finish_if_interrupted=True)

    def export(self, path: PathLike) -> None:
        """Write the model to a new folder that plain `transformers` loads. An adapter also goes to `adapter/` in it."""
        self._thread.run(self._session.export(path))


class _SessionThread:
    """Keeps an `AsyncSession` open on an event loop of its own, and runs coroutines there."""

    def __init__(self, session: AsyncSession) -> None:
        self.opened: Future[None] = Future()
        self.error: BaseException | None = None
        """The exception that ended the user's `with` block, if any."""
        self._session = session
        self._main_task: Future[asyncio.Task[Any]] = Future()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_loop, name="ramet-session", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T], finish_if_interrupted: bool = False) -> T:
        """Run a coroutine on the loop, and wait for it. Ctrl-C cancels it, unless it must finish."""
        if self._is_closed:
            work.close()
            raise UserError("This session is closed. Open a new one.")
        future = asyncio.run_coroutine_threadsafe(work, self._main_task.result().get_loop())
        try:
            return future.result()
        except KeyboardInterrupt:
            if finish_if_interrupted:
                future.exception()
            future.cancel()
            raise

    def close(self) -> None:
        """Close the session, and wait until its threads and processes have ended."""
        self._begin_closing()
        self._thread.join()

    def close_when_dropped(self) -> None:
        """Close a session that is no longer used, or is still open when the interpreter exits."""
        self._begin_closing()
        # The garbage collector may call this on any thread, even on one that closing has to wait for.
        if threading.current_thread() is threading.main_thread():
            self._thread.join()

    def _begin_closing(self) -> None:
        self._is_closed = True
        task = self._main_task.result()
        with suppress(RuntimeError):  # The loop has already ended if the session could not be opened.
            task.get_loop().call_soon_threadsafe(task.cancel)

    def _run_loop(self) -> None:
        with suppress(asyncio.CancelledError):
            clock.run(self._keep_open())

    async def _keep_open(self) -> None:
        task = asyncio.current_task()
        assert task
        self._main_task.set_result(task)
        try:
            await self._session.__aenter__()
        except BaseException as error:
            self.opened.set_exception(error)
            return
        self.opened.set_result(None)
        try:
            await asyncio.Event().wait()
        finally:
            await self._session.__aexit__(type(self.error) if self.error else None, self.error, None)

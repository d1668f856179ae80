"""The plain data that passes between a user's rollout function and the rest of ramet.

A rollout runs in a worker process. For each model call, it sends a `ChatCall` to the launcher (the main process of the
run) and gets a `Reply`. At the end it returns a `Result`. These types are kept apart from `ramet.records` so that a
worker can start without importing NumPy.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, cast

from ramet.errors import UserError
from ramet.shared_lists import shared_list_field

Message = dict[str, Any]
"""A chat message in OpenAI's format, such as `{"role": "user", "content": "Hello"}`."""

Task = dict[str, Any]
"""One problem of an environment, as a JSON-like dict."""

FinishReason = Literal["stop", "length", "context"]
"""Why a reply ended: at an end token or stop string, at its token limit, or because `seq_len` was full."""

Outcome = Literal["ok", "miss", "timeout", "error", "cancelled"]
"""How an episode ended.

In a miss, an agent SDK raised an exception because a reply was cut off or did not parse. An episode is "cancelled"
until it has one of the other outcomes, and so stays that way if the run stops first.
"""

DEFAULT_SEAT = "policy"
"""The seat of a call that names none. A seat is one agent's role in an episode that may have several agents."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The keys under which different providers and chat templates keep the reasoning of an assistant message."""

TEMPLATE_FIELDS = ("reasoning_effort", "documents")
"""The fields of a chat request that are passed to the chat template as arguments of the same name."""


@shared_list_field("prompt_ids")
@dataclass(frozen=True)
class Reply:
    """The model's answer to one call of `policy.chat`."""

    text: str
    """The decoded tokens, including any reasoning, without the end token."""
    message: Message
    """The parsed assistant message in OpenAI's format, ready to append to the conversation."""
    finish_reason: FinishReason
    prompt_ids: list[int]
    token_ids: list[int]
    """The sampled tokens."""
    logprobs: list[float]
    """The log-probability of each sampled token."""
    tool_errors: list[str] = field(default_factory=list)
    """One explanation for each tool call that could not be parsed."""


@dataclass(frozen=True)
class Result:
    """A reward together with the details that a rollout wants logged. A rollout may also return a bare reward."""

    reward: float | Mapping[str, float]
    """A number, or one number for each seat."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """The components of the reward, which are logged by name."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Other numbers to log by name."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """Any JSON-like data to save with the episode."""
    passed: bool | None = None
    """Whether the episode counts as solved in pass@k. By default it does if the reward is at least 1."""


@dataclass(frozen=True)
class Transcript:
    """A successful episode, in the form that `score_group` and a user's algorithm receive."""

    id: str
    task: Task
    reward: float
    result: Result
    """What the rollout returned."""
    replies: list[Reply]
    """One reply for each call of the policy."""
    messages: list[Message]
    """The conversation of the last call, followed by its reply."""


@dataclass(frozen=True)
class ChatCall:
    """One request for an assistant message, made through `policy.chat` or an OpenAI-compatible endpoint."""

    messages: list[Message]
    tools: list[Any]
    """Tool schemas in OpenAI's format."""
    max_completion_tokens: int | None
    stop: tuple[str, ...]
    train: bool
    """Whether the reply's tokens may get a gradient."""
    seat: str
    model: str | None
    """The name of the frozen model that answers, or None for the policy."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Chat template arguments for this call, which override those of the config."""
    sampling: dict[str, float] = field(default_factory=dict)
    """The `temperature` and `top_p` that the caller asks for. They apply only if the reply is not trained."""
    number: int | None = None
    """The number by which a later call of the episode may refer to this one."""
    continues: int | None = None
    """The number of an earlier call whose messages come before `messages`, and so are not sent again."""
    worker_error: str | None = None
    """Why the worker rejected this call. It is sent anyway, so that it counts against the episode's budget."""


@dataclass(frozen=True)
class StoredReply(Reply):
    """The reply to a numbered call that the launcher has stored, so that later calls may continue from it."""

    continued: bool = False
    """Whether `prompt_ids` holds only the tokens that follow the prompt of the call that this one continued."""


def with_prompt_ids(reply: Reply, prompt_ids: Sequence[int], kind: type[Reply] = Reply, **extra: Any) -> Reply:
    """Return a copy of `reply` with other prompt ids, which may be a `SharedList`.

    The copy is of the class `kind`, and `extra` gives the fields that this class adds to `Reply`.
    """
    values = {field.name: getattr(reply, field.name) for field in fields(Reply) if field.name != "prompt_ids"}
    return kind(prompt_ids=cast(list[int], prompt_ids), **values, **extra)


def check_template_fields(names: Collection[str], template_reads: Callable[[str], bool]) -> None:
    """Raise `UserError` if a request sets one of `TEMPLATE_FIELDS` that the chat template would ignore.

    Other template arguments simply have no effect where the template does not read them, as in transformers.
    """
    for name in TEMPLATE_FIELDS:
        if name in names and not template_reads(name):
            raise UserError(f"This model's chat template never reads {name}. Leave it out of the request.")

"""The data that a user's rollout sees. Apart from `records`, so that a worker starts without NumPy.

The fields of a chat request that reach the chat template as arguments of the same name.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, cast

from ramet.errors import UserError
from ramet.shared_lists import shared_list_field

Message = dict[str, Any]
Task = dict[str, Any]
FinishReason = Literal["stop", "length", "context"]
Outcome = Literal["ok", "miss", "timeout", "error", "cancelled"]
"""A miss is an episode that an SDK's exception ended, for a reply that was cut off or did not parse."""

DEFAULT_SEAT = "policy"


@shared_list_field("prompt_ids")
@dataclass(frozen=True)
class Reply:
    """What `policy.chat` returns."""

    text: str
    """The raw decode, reasoning included, without the end token."""
    message: Message
    """The parsed assistant message, in OpenAI's form, to append to the conversation."""
    finish_reason: FinishReason
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    tool_errors: list[str] = field(default_factory=list)
    """What was wrong with each tool call that could not be parsed."""


@dataclass(frozen=True)
class Result:
    """What a rollout returns when it has more to say than the reward."""

    reward: float | Mapping[str, float]
    """A number, or one for each seat."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """What the reward is made of. Logged by name, as `metrics` are."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    info: Mapping[str, Any] = field(default_factory=dict)
    """Saved with the episode."""
    passed: bool | None = None
    """For pass@k. Unset, it is whether the reward is at least 1."""


@dataclass(frozen=True)
class Transcript:
    """A successful episode, as the user's functions see it."""

    id: str
    task: Task
    reward: float
    result: Result
    """What the rollout returned."""
    replies: list[Reply]
    """One per call of the policy."""
    messages: list[Message]
    """The conversation of the last call, with its reply."""


TEMPLATE_FIELDS = ("reasoning_effort", "documents")
"""Each asks something of the model. Any other argument has no effect where it is not read, as in transformers."""


def check_template_fields(names: Collection[str], template_reads: Callable[[str], bool]) -> None:
    for name in TEMPLATE_FIELDS:
        if name in names and not template_reads(name):
            raise UserError(f"This model's chat template never reads {name}. Leave it out of the request.")


@dataclass(frozen=True)
class StoredReply(Reply):
    """The reply to a call that has a number. The launcher has kept the call, so that later ones may continue it."""

    continued: bool = False
    """Whether `prompt_ids` are only those that follow the prompt of the call that this one continued."""


def with_prompt_ids(reply: Reply, prompt_ids: Sequence[int], kind: type[Reply] = Reply, **more: Any) -> Reply:
    """Return the reply with these prompt ids, which may be a `SharedList`."""
    values = {field.name: getattr(reply, field.name) for field in fields(Reply) if field.name != "prompt_ids"}
    return kind(prompt_ids=cast(list[int], prompt_ids), **values, **more)


@dataclass(frozen=True)
class ChatCall:
    messages: list[Message]
    tools: list[Any]
    max_completion_tokens: int | None
    stop: tuple[str, ...]
    train: bool
    seat: str
    model: str | None
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments of the chat template for this call, over those of the config."""
    sampling: dict[str, float] = field(default_factory=dict)
    """The `temperature` and `top_p` that the caller asks for. They apply where the reply is not trained."""
    number: int | None = None
    """The number by which a later call of the episode may continue this one."""
    continues: int | None = None
    """The number of an answered call whose messages come before `messages`."""
    worker_error: str | None = None
    """Why the worker refused this call. It is sent all the same, so that it counts against the episode's budget."""


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

"""Turns an `Episode` into a record: the JSON object that is one line of `episodes.jsonl`.

docs/run-directory.md lists the fields. In a conversation, each turn's prompt repeats the turns before it, so a record
stores each message once, and its turns refer to messages by index. A long prompt even refers to the start of an earlier
prompt instead of repeating its indices. The size of a record thus grows linearly with the number of turns.
"""

import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from operator import is_
from typing import Any

from ramet.errors import UserError
from ramet.files.images import thumbnail
from ramet.files.json_values import to_jsonable
from ramet.records import Episode, Group, Turn
from ramet.rollouts import Message, Result
from ramet.shared_lists import shared_prefix_length

EpisodeRecord = dict[str, Any]
"""One line of `episodes.jsonl`."""
TokenTexts = Callable[[list[int]], list[str]]
"""A function that returns the text of each of the given token ids, for the dashboard to show tokens one by one."""

MAX_TEXT = 200_000
"""Longer texts are truncated, and larger images shrunk, so that one runaway tool result cannot swell the file."""
MAX_REPEATED_INDICES = 64
"""A prompt that shares more leading messages than this with an earlier prompt refers to that prompt."""
COMPARED_TURNS = 32
"""How many turns back that earlier prompt may be."""
MAX_TOKENS_PER_CHARACTER = 6
"""How many tokens are decoded together in search of a character that is split over several."""
REPLACEMENT_CHARACTER = "\ufffd"
"""What a tokenizer decodes an incomplete character to."""


def episode_record(step: int | None, group: Group, episode: Episode, token_texts: TokenTexts) -> EpisodeRecord:
    """Build the record of an episode. `step` is None for an episode that is still running."""
    table = _MessageTable()
    # The list is copied because a running episode may gain a turn while another thread builds its record.
    turns = [_turn_record(turn, table, token_texts) for turn in list(episode.turns)]
    unanswered = [table.index_of(message) for message in episode.unanswered or ()]
    result = episode.result or Result(0.0)
    return {
        "id": episode.id,
        "kind": group.kind,
        "source": group.source,
        "task_id": group.task_id,
        "task_hash": group.task_hash,
        "group_id": group.id,
        "epoch": group.epoch,
        "step": step,
        "outcome": episode.outcome,
        "reward": episode.reward,
        "advantage": episode.advantage,
        "passed": episode.passed,
        "seat_rewards": episode.seat_rewards,
        "seat_advantages": episode.advantages if episode.seat_rewards else {},
        "parts": result.parts,
        "metrics": result.metrics,
        "info": _truncate(result.info),
        "model": episode.model,
        "versions": episode.versions,
        "cause": episode.cause,
        "error": _truncate(episode.error),
        "scope": episode.scope,
        **episode.caught.as_record(),
        "seconds": round(episode.seconds, 3),
        "messages": _truncate(table.messages),
        "turns": turns,
        "unanswered": unanswered,
    }


def policy_turns(record: EpisodeRecord) -> list[dict[str, Any]]:
    """Return the turns that the policy sampled. The other turns name a frozen model, such as a judge."""
    return [turn for turn in record["turns"] if not turn["model"]]


def sampled_tokens(record: EpisodeRecord) -> int:
    """Return how many tokens the policy sampled in the episode."""
    return sum(turn["completion_tokens"] for turn in policy_turns(record))


def is_cut_off(record: EpisodeRecord) -> bool:
    """Return whether one of the policy's replies reached a token limit."""
    return any(turn["finish_reason"] != "stop" for turn in policy_turns(record))


def make_token_texts(decode: Callable[[list[int]], str]) -> TokenTexts:
    """Build a `TokenTexts` function from a tokenizer's `decode`.

    A character that is split over several tokens is given to the last of them, and the others get empty texts.
    """

    @cache
    def decode_one(token: int) -> str:
        return decode([token])

    def token_texts(ids: list[int]) -> list[str]:
        texts = [decode_one(token) for token in ids]
        for start in range(len(ids)):
            if not texts[start].endswith(REPLACEMENT_CHARACTER):
                continue
            last_stop = min(start + MAX_TOKENS_PER_CHARACTER, len(ids))
            for stop in range(start + 2, last_stop + 1):
                joined = decode(ids[start:stop])
                if REPLACEMENT_CHARACTER not in joined:
                    texts[start:stop] = [""] * (stop - start - 1) + [joined]
                    break
        return texts

    return token_texts


class _MessageTable:
    """The distinct messages of one episode, numbered in the order in which they first appear."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._index_by_content: dict[Hashable, int] = {}
        self._index_by_id: dict[int, int] = {}  # The episode keeps each message alive, so no id is used again.
        self._prompts: list[Sequence[Message]] = []

    def index_of(self, message: Message) -> int:
        """Return the index of a message, and add the message if no equal one is in the table."""
        if id(message) not in self._index_by_id:
            index = self._index_by_content.setdefault(_content_key(message), len(self.messages))
            if index == len(self.messages):
                self.messages.append(message)
            self._index_by_id[id(message)] = index
        return self._index_by_id[id(message)]

    def add_prompt(self, prompt: Sequence[Message]) -> dict[str, Any]:
        """Add the next turn's prompt, and return its fields: `prompt`, or else `prompt_start` and `prompt_rest`."""
        turn = 0
        shared = 0
        if len(prompt) > MAX_REPEATED_INDICES:
            turn, shared = self._find_shared_prefix(prompt)
        self._prompts.append(prompt)
        if shared <= MAX_REPEATED_INDICES:
            return {"prompt": [self.index_of(message) for message in prompt]}
        return {
            "prompt_start": {"turn": turn, "count": shared},
            "prompt_rest": [self.index_of(message) for message in prompt[shared:]],
        }

    def _find_shared_prefix(self, prompt: Sequence[Message]) -> tuple[int, int]:
        """Return a recent turn whose prompt starts as this one does, and how many messages the two share."""
        recent_turns = range(len(self._prompts))[-COMPARED_TURNS:]
        # Prompts that are views of one shared list know their common length without comparing messages.
        for turn in reversed(recent_turns):
            shared = shared_prefix_length(self._prompts[turn], prompt)
            if shared:
                return turn, shared
        candidates = [(turn, _count_identical(self._prompts[turn], prompt)) for turn in recent_turns]
        return max(candidates, key=lambda candidate: candidate[1], default=(0, 0))


def _turn_record(turn: Turn, table: _MessageTable, token_texts: TokenTexts) -> dict[str, Any]:
    completion = turn.completion
    return {
        **table.add_prompt(turn.messages),
        "reply": table.index_of(turn.reply.message),
        "seat": turn.seat,
        "model": turn.model,
        "finish_reason": completion.finish_reason,
        "train": turn.train,
        "versions": completion.versions,
        "engine": completion.engine,
        "prompt_tokens": turn.prompt_tokens,
        "completion_tokens": turn.completion_tokens,
        "tool_errors": turn.reply.tool_errors,
        "token_ids": completion.token_ids,
        "tokens": None if turn.model else token_texts(completion.token_ids),  # A frozen model has its own vocabulary.
        "logprobs": [round(logprob, 4) for logprob in completion.logprobs],
    }


def _count_identical(first: Sequence[Message], second: Sequence[Message]) -> int:
    """Count the leading messages that are the very same objects in two prompts."""
    are_identical = map(is_, first, second)
    return sum(takewhile(bool, are_identical))


def _content_key(message: Message) -> Hashable:
    """Return a hashable key that equal messages have in common."""
    try:
        return frozenset(message.items())
    except TypeError:  # The message holds a list: tool calls, or content in parts.
        return json.dumps(to_jsonable(message), sort_keys=True)


def _truncate(value: Any) -> Any:
    """Return a JSON value with every text cut to `MAX_TEXT` characters, and every longer image shrunk."""
    if isinstance(value, str) and len(value) > MAX_TEXT:
        if value.startswith("data:image/"):
            with suppress(UserError):
                return thumbnail(value)
        return f"{value[:MAX_TEXT]}[... {len(value) - MAX_TEXT:,} more characters]"
    if isinstance(value, dict):
        return {key: _truncate(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_truncate(item) for item in value]
    return value

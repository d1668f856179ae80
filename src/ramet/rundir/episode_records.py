"""An episode as a line of `episodes.jsonl`."""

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
from ramet.records import Episode, Group
from ramet.rollouts import Message, Result
from ramet.shared_lists import shared_prefix_length

EpisodeRecord = dict[str, Any]
TokenTexts = Callable[[list[int]], list[str]]

BROKEN, MAX_SPLIT = "\ufffd", 6
MAX_TEXT = 200_000
"""Longer texts are stored cut, and larger images shrunk: one runaway tool result must not swell the file."""
MAX_REPEATED_INDICES = 64
"""A prompt that starts with more messages of an earlier prompt than this refers to them, and does not repeat them."""
COMPARED_TURNS = 32
"""How many turns back that earlier prompt may be."""


def make_token_texts(decode: Callable[[list[int]], str]) -> TokenTexts:
    """A character that is split over tokens stands at the last of them, and the others are empty."""
    alone = cache(lambda token: decode([token]))

    def texts(ids: list[int]) -> list[str]:
        found, start = [alone(token) for token in ids], 0
        while start < len(ids):
            stops = range(start + 2, min(start + MAX_SPLIT, len(ids)) + 1) if found[start].endswith(BROKEN) else ()
            for stop in stops:
                if BROKEN not in (text := decode(ids[start:stop])):
                    found[start:stop] = [""] * (stop - start - 1) + [text]
                    break
            start += 1
        return found

    return texts


class _MessageTable:
    """Numbers an episode's messages, so that each is stored once, and writes its prompts with those numbers."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._by_content: dict[Hashable, int] = {}
        self._by_identity: dict[int, int] = {}  # The episode keeps each message alive, so no id is used again.
        self._prompts: list[Sequence[Message]] = []

    def index_of(self, message: Message) -> int:
        if id(message) not in self._by_identity:
            index = self._by_content.setdefault(_content_key(message), len(self.messages))
            if index == len(self.messages):
                self.messages.append(message)
            self._by_identity[id(message)] = index
        return self._by_identity[id(message)]

    def prompt_fields(self, prompt: Sequence[Message]) -> EpisodeRecord:
        """Return the fields that give the next turn's prompt."""
        turn, count = self._longest_start(prompt) if len(prompt) > MAX_REPEATED_INDICES else (0, 0)
        self._prompts.append(prompt)
        if count <= MAX_REPEATED_INDICES:
            return {"prompt": list(map(self.index_of, prompt))}
        return {"prompt_start": {"turn": turn, "count": count}, "prompt_rest": list(map(self.index_of, prompt[count:]))}

    def _longest_start(self, prompt: Sequence[Message]) -> tuple[int, int]:
        """Return a recent turn whose prompt starts as this one does, and how many messages they have in common."""
        recent = range(len(self._prompts))[-COMPARED_TURNS:]
        for turn in reversed(recent):
            count = shared_prefix_length(self._prompts[turn], prompt)
            if count:
                return turn, count
        counts = [(turn, sum(takewhile(bool, map(is_, self._prompts[turn], prompt)))) for turn in recent]
        return max(counts, key=lambda pair: pair[1], default=(0, 0))


def _content_key(message: Message) -> Hashable:
    """Return a key that equal messages have in common."""
    try:
        return frozenset(message.items())
    except TypeError:  # It has tool calls, or content in parts.
        return json.dumps(to_jsonable(message), sort_keys=True)


def episode_record(step: int | None, group: Group, episode: Episode, token_texts: TokenTexts) -> EpisodeRecord:
    table = _MessageTable()
    result = episode.result or Result(0.0)
    turns = [
        {
            **table.prompt_fields(turn.messages),
            "reply": table.index_of(turn.reply.message),
            "seat": turn.seat,
            "model": turn.model,
            "finish_reason": turn.completion.finish_reason,
            "train": turn.train,
            "versions": turn.completion.versions,
            "engine": turn.completion.engine,
            "prompt_tokens": turn.prompt_tokens,
            "completion_tokens": turn.completion_tokens,
            "tool_errors": turn.reply.tool_errors,
            "token_ids": turn.completion.token_ids,
            "tokens": None if turn.model else token_texts(turn.completion.token_ids),
            "logprobs": [round(logprob, 4) for logprob in turn.completion.logprobs],
        }
        for turn in list(episode.turns)
    ]
    unanswered = [table.index_of(message) for message in episode.unanswered or ()]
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
        "info": _cut(result.info),
        "model": episode.model,
        "versions": episode.versions,
        "cause": episode.cause,
        "error": _cut(episode.error),
        "scope": episode.scope,
        **episode.caught.as_record(),
        "seconds": round(episode.seconds, 3),
        "messages": _cut(table.messages),
        "turns": turns,
        "unanswered": unanswered,
    }


def sampled_tokens(record: EpisodeRecord) -> int:
    return sum(turn["completion_tokens"] for turn in record["turns"] if not turn["model"])


def is_cut_off(record: EpisodeRecord) -> bool:
    return any(turn["finish_reason"] != "stop" for turn in record["turns"] if not turn["model"])


def _cut(value: Any) -> Any:
    if isinstance(value, str) and len(value) > MAX_TEXT:
        if value.startswith("data:image/"):
            with suppress(UserError):
                return thumbnail(value)
        return f"{value[:MAX_TEXT]}[... {len(value) - MAX_TEXT:,} more characters]"
    if isinstance(value, dict):
        return {key: _cut(item) for key, item in value.items()}
    return [_cut(item) for item in value] if isinstance(value, list) else value

"""Builders of small episodes and groups, for the tests of algorithms."""

from dataclasses import replace

from ramet.records import Completion, Episode, Group, Request, Turn
from ramet.rollouts import Reply, Result


def turn(prompt, tokens, train=True):
    completion = Completion(list(tokens), [-1.0] * len(tokens), [0], "stop")
    reply = Reply("text", {"role": "assistant", "content": "text"}, "stop", prompt, list(tokens), completion.logprobs)
    return Turn(
        [{"role": "user", "content": "hello"}],
        [],
        Request(prompt, 99),
        completion,
        reply,
        train,
        len(prompt),
        len(tokens),
    )


def episode(reward, *reply_lengths, feedback=2):
    """Return an episode with replies of these lengths. A reward of None makes it an error.

    The first prompt has 3 tokens, and the environment adds `feedback` more after each reply.
    """
    turns = []
    history = [7, 7, 7]
    for length in reply_lengths or (1,):
        turns.append(turn(history, [8] * length))
        history = history + [8] * length + [9] * feedback
    if reward is None:
        return Episode("id", 0, turns, outcome="error")
    return Episode("id", 0, turns, outcome="ok", result=Result(reward))


def group(*episodes, task=None):
    return Group("group", "train", "source", task or {}, 0, "", 0, list(episodes))


def seated(name="id", **rewards):
    """Return a multi-agent episode with these rewards by seat, in which each seat has one turn of one token."""
    turns = [replace(turn([7], [8]), seat=seat) for seat in rewards]
    return Episode(name, 0, turns, outcome="ok", result=Result(rewards))

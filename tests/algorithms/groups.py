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
    """After a prompt of 3 tokens, with `feedback` more between replies. A reward of None is a failure."""
    turns, history = [], [7, 7, 7]
    for length in reply_lengths or (1,):
        turns.append(turn(history, [8] * length))
        history = history + [8] * length + [9] * feedback
    return Episode(
        "id", 0, turns, outcome="error" if reward is None else "ok", result=None if reward is None else Result(reward)
    )


def group(*episodes, task=None):
    return Group("group", "train", "source", task or {}, 0, "", 0, list(episodes))


def seated(name="id", **rewards):
    """A turn of one token for each seat."""
    turns = [replace(turn([7], [8]), seat=seat) for seat in rewards]
    return Episode(name, 0, turns, outcome="ok", result=Result(rewards))

"""Keep a list in alphabetical order over two turns: "dog bird" gives "bird dog", then "cat" gives "bird cat dog"."""

import itertools
import random
from collections import Counter
from statistics import fmean

from ramet import Environment, Result

WORDS = ["apple", "bird", "cat", "dog", "egg", "moon", "rain", "sun", "tree", "water"]
SYSTEM = "Reply with all the words so far, in alphabetical order."

# The split is by set of words, so no held-out list is trained on in any order.
rng = random.Random(0)
SETS = list(itertools.combinations(WORDS, 3))
rng.shuffle(SETS)
HELD_OUT = [rng.sample(words, 3) for words in SETS[:48]]
TRAIN = [order for words in SETS[48:] for order in itertools.permutations(words)]


def tasks(orders):
    return [{"turns": [[first, second], [third]]} for first, second, third in orders]


async def converse(task, policy):
    """Each turn's reply, with the right answer."""
    messages, words, pairs = [{"role": "system", "content": SYSTEM}], [], []
    for new in task["turns"]:
        messages.append({"role": "user", "content": f"{'Add' if words else 'Sort'}: {' '.join(new)}"})
        reply = await policy.chat(messages)
        messages.append(reply.message)
        words += new
        pairs.append((reply.text.split(), sorted(words)))
    return pairs


def overlap(given, answer):
    """The share of words, and of pairs of words in order, that the two lists have in common."""
    ours, right = (Counter([*words, *itertools.combinations(words, 2)]) for words in (given, answer))
    return (ours & right).total() / (ours | right).total()


async def similarity(task, policy):
    """Partial credit at every turn, so that a model that is never right at first has something to learn from."""
    pairs = await converse(task, policy)
    return fmean(overlap(given, answer) for given, answer in pairs)


async def exact_match(task, policy):
    right = [given == answer for given, answer in await converse(task, policy)]
    return Result(right[-1], metrics={"first_turn": right[0]})


train = Environment(tasks=tasks(TRAIN), rollout=similarity)
held_out = Environment(tasks=tasks(HELD_OUT), rollout=exact_match)

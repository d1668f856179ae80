"""Keep a list in alphabetical order over two turns: "dog bird" gives "bird dog", then "cat" gives "bird cat dog"."""

import itertools
import random
from collections import Counter
from statistics import fmean

from ramet import Environment, Result

WORDS = ["apple", "bird", "cat", "dog", "egg", "moon", "rain", "sun", "tree", "water"]
SYSTEM = "Reply with all the words so far, in alphabetical order."

# The tasks are split by their set of words, so that no held-out list is trained on in any order.
rng = random.Random(0)
WORD_SETS = list(itertools.combinations(WORDS, 3))
rng.shuffle(WORD_SETS)
HELD_OUT = [rng.sample(words, 3) for words in WORD_SETS[:48]]
TRAIN = [order for words in WORD_SETS[48:] for order in itertools.permutations(words)]


def make_tasks(word_lists):
    """Return a task for each list of three words. The first turn gives two of them, and the second adds the third."""
    return [{"turns": [[first, second], [third]]} for first, second, third in word_lists]


async def converse(task, policy):
    """Run the conversation, and return a pair for each turn: the words of the reply, and the right answer."""
    messages = [{"role": "system", "content": SYSTEM}]
    words_so_far = []
    turns = []
    for new_words in task["turns"]:
        instruction = "Add" if words_so_far else "Sort"
        messages.append({"role": "user", "content": f"{instruction}: {' '.join(new_words)}"})
        reply = await policy.chat(messages)
        messages.append(reply.message)
        words_so_far += new_words
        turns.append((reply.text.split(), sorted(words_so_far)))
    return turns


def count_words_and_pairs(words):
    return Counter([*words, *itertools.combinations(words, 2)])


def overlap(reply_words, answer):
    """Return the share of words, and of ordered pairs of words, that the two lists have in common."""
    in_reply = count_words_and_pairs(reply_words)
    in_answer = count_words_and_pairs(answer)
    return (in_reply & in_answer).total() / (in_reply | in_answer).total()


async def similarity(task, policy):
    """Give partial credit at every turn, so that a model that is never right at first has something to learn from."""
    turns = await converse(task, policy)
    return fmean(overlap(reply_words, answer) for reply_words, answer in turns)


async def exact_match(task, policy):
    """Give 1 if the last list is exactly right, and also log whether the first one was."""
    turns = await converse(task, policy)
    is_right = [reply_words == answer for reply_words, answer in turns]
    return Result(is_right[-1], metrics={"first_turn": is_right[0]})


train = Environment(tasks=make_tasks(TRAIN), rollout=similarity)
held_out = Environment(tasks=make_tasks(HELD_OUT), rollout=exact_match)

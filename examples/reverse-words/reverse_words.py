"""Reverse three words: "cat dog sun" becomes "sun dog cat"."""

import itertools
import random
from difflib import SequenceMatcher

from ramet import Environment

NOUNS = """cat dog sun car tree book fish bird hat cup door rain star moon milk cake ship road hand king
ball bed box cow egg farm fire frog gold hill lamp leaf map pen ring rock salt shoe snow wind""".split()  # noqa: SIM905

TRIPLES = list(itertools.permutations(NOUNS, 3))
random.Random(0).shuffle(TRIPLES)
TASKS = [
    {"prompt": f"Write these words in reverse order: {' '.join(words)}", "answer": " ".join(reversed(words))}
    for words in TRIPLES[:5000]
]


def score(reply, answer):
    """Return partial credit from 0 to 1.

    Similarity gives a model that is never right something to learn from. But similarity alone would also reward
    copying the words in their order, so most of the credit is for how many words are right from the start.
    """
    similarity = SequenceMatcher(None, reply, answer).ratio()

    # The end counts as a word, so that a reply which goes on after the answer loses some credit.
    reply_words = [*reply.split(), "<end>"]
    answer_words = [*answer.split(), "<end>"]
    correct = 0
    for reply_word, answer_word in zip(reply_words, answer_words, strict=False):
        if reply_word != answer_word:
            break
        correct += 1
    return 0.25 * similarity + 0.75 * correct / len(answer_words)


async def ask(task, policy):
    reply = await policy.chat([{"role": "user", "content": task["prompt"]}])
    return reply.text.strip()


async def partial_credit(task, policy):
    reply = await ask(task, policy)
    return score(reply, task["answer"])


async def exact_match(task, policy):
    reply = await ask(task, policy)
    return reply == task["answer"]


train = Environment(tasks=TASKS[64:], rollout=partial_credit)
held_out = Environment(tasks=TASKS[:64], rollout=exact_match)

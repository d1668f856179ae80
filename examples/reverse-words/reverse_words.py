"""Reverse three words: "cat dog sun" becomes "sun dog cat"."""

import itertools
import operator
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


async def ask(task, policy):
    reply = await policy.chat([{"role": "user", "content": task["prompt"]}])
    return reply.text.strip()


async def partial_credit(task, policy):
    """Similarity gives a model that is never right something to learn from. Alone, it would also pay for copying the
    words in their order, so most of the credit is for how far the reply is right from its start."""
    reply = await ask(task, policy)
    similarity = SequenceMatcher(None, reply, task["answer"]).ratio()
    said, wanted = [*reply.split(), "<end>"], [*task["answer"].split(), "<end>"]
    right = sum(itertools.takewhile(bool, map(operator.eq, said, wanted)))
    return 0.25 * similarity + 0.75 * right / len(wanted)


async def exact_match(task, policy):
    return await ask(task, policy) == task["answer"]


train = Environment(tasks=TASKS[64:], rollout=partial_credit)
held_out = Environment(tasks=TASKS[:64], rollout=exact_match)

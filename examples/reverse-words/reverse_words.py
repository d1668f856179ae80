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


async def ask(task, policy):
    reply = await policy.chat([{"role": "user", "content": task["prompt"]}])
    return reply.text.strip()


async def similarity(task, policy):
    """Partial credit, so that a model that is never right at first still has something to learn from."""
    return SequenceMatcher(None, await ask(task, policy), task["answer"]).ratio()


async def exact_match(task, policy):
    return await ask(task, policy) == task["answer"]


train = Environment(tasks=TASKS[64:], rollout=similarity)
held_out = Environment(tasks=TASKS[:64], rollout=exact_match)

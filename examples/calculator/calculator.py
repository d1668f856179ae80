"""Answer word problems with a calculator. SFT shows how to call it, and RL finds which operation a story needs."""

import itertools
import operator
import random
import re

from ramet import Environment, Result, tool_loop

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
STORIES = {
    "+": "A farm has {} cows and {} pigs. How many animals?",
    "-": "I had {} pens and lost {}. What is left?",
    "*": "Count the eggs in {} boxes of {} eggs each.",
}

# The split is by pair of numbers, so no held-out pair is trained on, in SFT or in RL.
PAIRS = list(itertools.product(range(100, 1000), range(10, 100)))
random.Random(0).shuffle(PAIRS)
HELD_OUT, WARM_UP, TRAIN = PAIRS[:48], PAIRS[48:60], PAIRS[60:3060]


def calculator(expression: str) -> int:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: For example, "12 * 34".
    """
    if not (match := re.fullmatch(r"(\d+) *([-+*]) *(\d+)", expression)):
        raise ValueError("expected a + b, a - b or a * b")  # the model gets this as the tool's answer
    return OPERATIONS[match[2]](int(match[1]), int(match[3]))


def tasks(pairs):
    return [
        {"question": STORIES[sign].format(a, b), "answer": str(OPERATIONS[sign](a, b))}
        for (a, b), sign in zip(pairs, itertools.cycle(STORIES))
    ]


async def solve(task, policy):
    messages = await tool_loop(policy, [{"role": "user", "content": task["question"]}], [calculator], max_turns=2)
    answer = (messages[-1]["content"] or "").strip()
    used_the_tool = any(message["role"] == "tool" for message in messages)
    return Result(answer == task["answer"], metrics={"used_the_tool": used_the_tool})


train = Environment(tasks=tasks(TRAIN), rollout=solve)
held_out = Environment(tasks=tasks(HELD_OUT), rollout=solve)

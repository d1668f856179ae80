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

# The tasks are split by their pair of numbers, so that no held-out pair is trained on, in SFT or in RL.
PAIRS = list(itertools.product(range(100, 1000), range(10, 100)))
random.Random(0).shuffle(PAIRS)
HELD_OUT = PAIRS[:48]
WARM_UP = PAIRS[48:60]
TRAIN = PAIRS[60:3060]


def calculator(expression: str) -> int:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: For example, "12 * 34".
    """
    match = re.fullmatch(r"(\d+) *([-+*]) *(\d+)", expression)
    if not match:
        # The model gets this message as the tool's result.
        raise ValueError("expected a + b, a - b or a * b")
    left, sign, right = match.groups()
    return OPERATIONS[sign](int(left), int(right))


def make_tasks(pairs):
    """Return a word problem for each pair of numbers. The three stories take turns."""
    tasks = []
    for (a, b), sign in zip(pairs, itertools.cycle(STORIES)):
        question = STORIES[sign].format(a, b)
        answer = OPERATIONS[sign](a, b)
        tasks.append({"question": question, "answer": str(answer)})
    return tasks


async def solve(task, policy):
    """Let the model use the calculator, and give 1 if its last message is exactly the answer."""
    prompt = [{"role": "user", "content": task["question"]}]
    messages = await tool_loop(policy, prompt, [calculator], max_turns=2)
    answer = (messages[-1]["content"] or "").strip()
    used_the_tool = any(message["role"] == "tool" for message in messages)
    return Result(answer == task["answer"], metrics={"used_the_tool": used_the_tool})


train = Environment(tasks=make_tasks(TRAIN), rollout=solve)
held_out = Environment(tasks=make_tasks(HELD_OUT), rollout=solve)

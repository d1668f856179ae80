"""Write sft.jsonl, which shows the model how to call the calculator and report its result.

Each story comes with every operation, right or wrong, so that choosing the operation is left for RL to learn.
"""

import itertools
import json
from pathlib import Path

from calculator import OPERATIONS, STORIES, WARM_UP, calculator

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": PARAMETERS}}]


def make_row(question, expression):
    """Return a conversation in which the assistant passes `expression` to the calculator, and repeats the result."""
    call = {"name": "calculator", "arguments": {"expression": expression}}
    result = str(calculator(expression))
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": result},
    ]
    return {"messages": messages, "tools": TOOLS}


with Path(__file__).with_name("sft.jsonl").open("w") as file:
    for (a, b), story in zip(WARM_UP, itertools.cycle(STORIES.values())):
        for sign in OPERATIONS:
            row = make_row(story.format(a, b), f"{a} {sign} {b}")
            file.write(json.dumps(row) + "\n")

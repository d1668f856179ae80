"""Look at a generated picture of one shape, and say how many corners it has."""

import random
import re

from PIL import Image, ImageDraw

from ramet import Environment

CORNERS = 0, 3, 4  # a circle, a triangle, a square
COLOURS = "red", "green", "blue", "orange", "purple", "black"
QUESTION = "How many corners does this shape have? Answer with a digit."


def draw(seed, corners):
    rng = random.Random(seed)
    image, colour = Image.new("RGB", (128, 128), "white"), rng.choice(COLOURS)
    centre, radius = (rng.randint(48, 80), rng.randint(48, 80)), rng.randint(28, 44)
    if corners:
        ImageDraw.Draw(image).regular_polygon((centre, radius), corners, rng.randrange(360), fill=colour)
    else:
        ImageDraw.Draw(image).circle(centre, radius, fill=colour)
    return image


async def rollout(task, policy):
    content = [{"type": "image", "image": draw(task["seed"], task["corners"])}, {"type": "text", "text": QUESTION}]
    reply = await policy.chat([{"role": "user", "content": content}])
    return re.findall(r"\d+", reply.text)[:1] == [str(task["corners"])]


TASKS = [{"seed": seed, "corners": CORNERS[seed % 3]} for seed in range(1000)]
train = Environment(TASKS[48:], rollout)
held_out = Environment(TASKS[:48], rollout)

"""Look at a generated picture of one shape, and say how many corners it has."""

import random
import re

from PIL import Image, ImageDraw

from ramet import Environment

CORNERS = (0, 3, 4)  # These are a circle, a triangle and a square.
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "How many corners does this shape have? Answer with a digit."


def draw_shape(seed, corners):
    """Return a picture of a shape. The seed decides its colour, place, size and rotation."""
    rng = random.Random(seed)
    colour = rng.choice(COLOURS)
    centre = (rng.randint(48, 80), rng.randint(48, 80))
    radius = rng.randint(28, 44)

    image = Image.new("RGB", (128, 128), "white")
    canvas = ImageDraw.Draw(image)
    if corners:
        canvas.regular_polygon((centre, radius), corners, rotation=rng.randrange(360), fill=colour)
    else:
        canvas.circle(centre, radius, fill=colour)
    return image


async def rollout(task, policy):
    """Show the model the picture, and give 1 if the first number in its reply is right."""
    image = draw_shape(task["seed"], task["corners"])
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    reply = await policy.chat([{"role": "user", "content": content}])
    first_number = re.search(r"\d+", reply.text)
    return first_number is not None and first_number[0] == str(task["corners"])


TASKS = [{"seed": seed, "corners": CORNERS[seed % 3]} for seed in range(1000)]
train = Environment(tasks=TASKS[48:], rollout=rollout)
held_out = Environment(tasks=TASKS[:48], rollout=rollout)

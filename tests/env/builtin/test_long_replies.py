"""The `math` reward reads only as much of a huge reply as can hold its answer."""

import pytest

from ramet.env.builtin.math_check import MathCheck

PROSE = "So we add 12 and 3. " * 50_000
REPLIES = {
    "a box at the end": (PROSE + r"\boxed{4}", True),
    "a box at the start": (r"\boxed{4} " + PROSE, True),
    "a last sentence": (PROSE + "The answer is 4", True),
    "one number that ends in the answer": ("1" + "0" * 10**6 + "4", False),
    "an endless box": (r"\boxed{" + "1+" * 10**5 + "4}", False),
    "an endless marked number": ("#### " + "4" * 10**6 + "x", False),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_a_huge_reply_is_scored(kind):
    reply, is_right = REPLIES[kind]
    assert MathCheck()("4", reply) is is_right

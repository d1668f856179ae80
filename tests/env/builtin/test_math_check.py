"""The `math` reward reads answers as people write them, and refuses an expected answer that is in doubt."""

import asyncio

import pytest

from ramet.env.builtin.math_check import MathCheck
from ramet.errors import UserError
from tests.env.builtin.scripted import ROW, load, run_episode


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("It costs $3, so 9 * 2 = $<<9*2=18>>18, not $5.\n#### 42", "So she has 42 eggs.", "She makes $18."),
        ("#### 1,080", "The total is 1080.", "80"),
        ("#### -3", "The answer is 5, I guess.\n#### -3", "#### 3"),
        ("12", "#### 1. Add\nThat gives 12.", "#### 12. Add\nThat gives 7."),
        (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", "2"),
        (r"Halve $1$ to get $\boxed{\frac{1}{2}}$.", "It is 0.5", "1"),
        ("The answer is 42", "42", "41"),
        (0.00001, r"$\frac{1}{100000}$", "1"),
        (0, "0", ""),
        (["4"], r"\boxed{4}", r"\boxed{5}"),
        ("7 (pears)", r"$\boxed{7}$", r"$\boxed{8}$"),
        ("7 pears", r"\boxed{7 \text{ pears}}", r"\boxed{70}"),
        ("$1,250.50", "It costs $1250.5.", "It costs $250.50."),
        ("1 234", "It is 1,234.", r"\boxed{235}"),
        ("5 million", r"\boxed{5000000}", r"\boxed{5}"),
        ("1 1/2", r"\boxed{1.5}", r"\boxed{5.5}"),
        ("-2½", r"\boxed{-2.5}", r"\boxed{-1.5}"),
        ("12 cm²", r"\boxed{12}", r"\boxed{144}"),
        ("2*pi*10^-3", r"\boxed{\frac{\pi}{500}}", r"\boxed{2\pi}"),
        ("25%", r"\boxed{25\%}", r"\boxed{26\%}"),
        ("2.5e6", r"$\boxed{2.5 \times 10^{6}}$", r"\boxed{-2.5 \times 10^{6}}"),
        (r"So $L=\boxed{4.5e33}$ erg.", r"\boxed{4.5 \times 10^{33}}", r"\boxed{4.6e33}"),
        ("1e-9", "It is 0.000000001.", r"\boxed{2 \times 10^{-9}}"),
        ("2e-1", r"\boxed{-1 + 2e}", r"\boxed{2}"),
        (r"\frac{1}{2^{80}}", r"\boxed{2^{-80}}", r"$\boxed{\frac{1}{2^{79}}}$"),
        (r"\frac{1}{3}", "About 0.3333333", "0.33"),
        ("12 and 35", r"$\boxed{35, 12}$", r"$\boxed{35}$"),
        ("-3,0", r"\boxed{0, -3}", r"\boxed{-3}"),
        ("3,5", r"\boxed{3.5}", r"\boxed{35}"),
        ("3 hours 20 minutes", r"\boxed{3 \text{ h } 20 \text{ min}}", r"$\boxed{20}$"),
        ("3 hours and 20 minutes", "It takes 3 hours 20 minutes.", r"$\boxed{20}$"),
        ("4", r"Let $\boxed{n}$ be the number that we look for. It is $\boxed{4}$.", r"\boxed{4} or \boxed{5}"),
        ("3:30 p.m.", "She arrives at 3:30 PM.", r"\boxed{1:10}"),
        ("east", r"\boxed{\text{East}}", r"$\boxed{seat}$"),
        ("east", "So she walks east.", "She does not walk east."),
        ("February 3rd", r"\boxed{February 3}", r"\boxed{March 3}"),
        ("seven", r"\boxed{7}", r"\boxed{evens}"),
        ("C", "The answer is (C).", r"\boxed{B}"),
        ("xyz", r"\boxed{zyx}", r"\boxed{xy}"),
        ("She has 3 red pens and buys 2 blue pens. So she has 5 pens.", r"\boxed{5}", r"\boxed{3}"),
        (r"So the area is $2\pi$.", r"\boxed{2 \pi}", r"\boxed{2}"),
    ],
)
async def test_math(dataset, answer, right, wrong):
    env = dataset(ROW | {"answer": answer}, reward="math")
    assert [(await run_episode(env, text))[0].reward for text in (right, wrong)] == [1, 0]


async def test_math_works_off_the_main_thread(dataset):
    result, _ = await asyncio.to_thread(lambda: asyncio.run(run_episode(dataset(ROW, reward="math"), "It is 4.")))
    assert result.reward == 1


@pytest.mark.parametrize(
    ("question", "answer", "undone", "right"),
    [
        ("What is 13 + 1?", "14", "Today, we learn about 13 + 1, the little equation that", "13 + 1 = 14"),
        ("What is 13 + 1?", "14", r"\boxed{13 + 1}", r"\boxed{13 + 1 = 14}"),
        ("What is 13 plus 1?", "14", "1 + 13", "So 13 + 1 is 14."),
        ("What is 13 + 1?", "14", "15 is what 13 + 1 makes.", "14 is what 13 + 1 makes."),
        ("What is 6 x 7?", "42", r"$6 \times 7$", "42"),
        ("What is 84 / 2?", "42", r"\boxed{\frac{84}{2}}", r"\boxed{42}"),
        ("What is 2^10?", "1024", r"\boxed{2^{10}}", "1,024"),
        ("What is 4^5?", "1024", r"\boxed{4^5}", r"\boxed{2^{10}}"),
        (r"What is $\frac14 + \frac14$? Is it 1/2?", "0.5", r"\boxed{\frac{1}{4} + \frac{1}{4}}", "1/2"),
        (r"Compute $\sqrt{144}$.", "12", r"\boxed{\sqrt{144}}", "12"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(x+1)^2}", r"\boxed{1+2x+x^2}"),
        ("Simplify $x+1+0$.", "1+x", r"\boxed{x+1+0}", r"\boxed{x+1}"),
    ],
)
async def test_repeating_the_questions_calculation_is_no_answer(dataset, question, answer, undone, right):
    env = dataset({"question": question, "answer": answer}, reward="math")
    assert [(await run_episode(env, reply))[0].reward for reply in (undone, right)] == [0, 1]


@pytest.mark.parametrize(
    "answer",
    [
        "3,5",
        "1.234,5",
        "(7)",
        "(1,234)",
        "(7%)",
        "(1 234)",
        "$ (7.00)",
        "12,34,567",
        "#NV",
        "#N/A",
        "#DIV/0!",
        "NaN",
        "1-Feb",
        "7-",
        "twenty-one",
        "",
        "She had 3 pens, and then lost 2 of them on the way",
    ],
)
def test_a_math_answer_that_is_in_doubt_is_refused_or_dropped_on_purpose(tmp_path, answer):
    (tmp_path / "rows.csv").write_text(f'prompt,answer\nfirst,1\nsecond,"{answer}"\nthird,3\n')
    with pytest.raises(UserError, match=r'(?s)rows.csv:3: .*1 of 3 rows.*bad_answers = "drop"'):
        load("dataset", name=tmp_path / "rows.csv", reward="math")
    env = load("dataset", name=tmp_path / "rows.csv", reward="math", bad_answers="drop")
    assert [task["prompt"] for task in env.tasks] == ["first", "third"]


async def test_math_runs_no_reply(dataset, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    env = dataset(ROW | {"answer": "x + 4"}, reward="math")
    for text in (
        code,
        f"${code}$",
        rf"\boxed{{\text{{{code}}}}}",
        rf"$\begin{{pmatrix}}\text{{{code}}}\end{{pmatrix}}$",
    ):
        assert (await run_episode(env, text))[0].reward == 0
    assert not (tmp_path / "ran").exists()


PROSE = "So we add 12 and 3. " * 50_000
HUGE_REPLIES = {
    "a box at the end": (PROSE + r"\boxed{4}", True),
    "a box at the start": (r"\boxed{4} " + PROSE, True),
    "a last sentence": (PROSE + "The answer is 4", True),
    "one number that ends in the answer": ("1" + "0" * 10**6 + "4", False),
    "an endless box": (r"\boxed{" + "1+" * 10**5 + "4}", False),
    "an endless marked number": ("#### " + "4" * 10**6 + "x", False),
}


@pytest.mark.parametrize("kind", HUGE_REPLIES)
def test_a_huge_reply_is_scored(kind):
    reply, is_right = HUGE_REPLIES[kind]
    assert MathCheck()("4", reply) is is_right

"""GRPO written by hand on `ramet.Session`. It teaches the quickstart's task: reverse three words.

python examples/custom-loop/grpo.py
"""

import runpy
from pathlib import Path
from statistics import mean

import ramet

quickstart = runpy.run_path(str(Path(__file__).parents[1] / "reverse-words/reverse_words.py"))
HELD_OUT = quickstart["TASKS"][:64]
TRAIN = quickstart["TASKS"][64:]
reward = quickstart["score"]  # It takes a reply and the right answer, and returns a number from 0 to 1.

CONFIG = {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "seq_len": 128, "seed": 1}
STEPS = 40
TASKS_PER_STEP = 4
GROUP_SIZE = 8


def sample(session, tasks, n, temperature):
    prompts = [session.render([{"role": "user", "content": task["prompt"]}]) for task in tasks]
    return session.sample(prompts, n=n, max_tokens=10, temperature=temperature)


def exact_match(session):
    groups = sample(session, HELD_OUT, n=1, temperature=0)
    return mean(reply.text.strip() == task["answer"] for task, [reply] in zip(HELD_OUT, groups, strict=True))


with ramet.Session(CONFIG) as session:
    print(f"Held-out exact match before training: {exact_match(session):.3f}")
    for step in range(STEPS):
        tasks = TRAIN[step * TASKS_PER_STEP : (step + 1) * TASKS_PER_STEP]
        groups = sample(session, tasks, n=GROUP_SIZE, temperature=1.0)

        # A reply's advantage is its reward minus the mean reward of the replies to the same task.
        batch = []
        step_rewards = []
        for task, replies in zip(tasks, groups, strict=True):
            rewards = [reward(reply.text.strip(), task["answer"]) for reply in replies]
            batch += [reply.as_example(value - mean(rewards)) for reply, value in zip(replies, rewards, strict=True)]
            step_rewards += rewards

        session.forward_backward(batch, loss=ramet.TokenLoss({"type": "ppo"}).averaged_over(batch))
        metrics = session.optim_step(lr=2e-5 * min(1, (STEPS - step) / 10))
        print(f"step {step + 1:2}  reward {mean(step_rewards):.3f}  grad norm {metrics['optim/grad_norm']:.2f}")

    print(f"Held-out exact match after training: {exact_match(session):.3f}")
    session.save("outputs/custom-loop")

"""Helpers that run a built-in environment in this process, with a policy whose reply is given."""

from types import SimpleNamespace

from ramet.config.loader import load_dict
from ramet.env.config import EnvConfig
from ramet.env.loading import load_environment
from ramet.rollouts import Reply

ROW = {"question": "2 + 2?", "answer": "4", "level": 1}
USER = {"role": "user", "content": "2 + 2?"}
SYSTEM = {"role": "system", "content": "Be brief."}


def load(env_id, **args):
    """Load a built-in environment, with its arguments validated as in a config."""
    config = load_dict(EnvConfig, {"id": env_id, "args": args})
    return load_environment(config.id, config.args)


async def run_episode(env, text, index=0, reasoning=""):
    """Run one episode in which the model replies `text`. Return the result, and the messages and tools that it got."""
    asked = []

    async def chat(messages, tools=()):
        asked.extend([*messages, *tools])
        return Reply(reasoning + text, {"role": "assistant", "content": text}, "stop", [1], [7, 8], [0.0, 0.0])

    return await env.rollout(env.tasks[index], SimpleNamespace(chat=chat)), asked

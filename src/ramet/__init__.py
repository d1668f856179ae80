"""Post-train language models, from a laptop CPU to a cluster, computing each token once.

`Environment` describes a task, and `run` trains or evaluates a model on it from a config.
`Session` lets you write a training loop of your own.
"""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.env.tool_loop import tool_loop
from ramet.errors import RunError, UserError
from ramet.rollouts import Reply, Result

if TYPE_CHECKING:
    from ramet.runtime.async_session import AsyncSession
    from ramet.runtime.batches import Example, SampledReply, TokenLoss
    from ramet.runtime.session import Session

__all__ = [
    "AsyncSession",
    "Environment",
    "Example",
    "Policy",
    "Reply",
    "Result",
    "RunError",
    "SampledReply",
    "Session",
    "TokenLoss",
    "UserError",
    "run",
    "tool_loop",
]

_LAZY_MODULES = {
    "AsyncSession": "ramet.runtime.async_session",
    "Example": "ramet.runtime.batches",
    "SampledReply": "ramet.runtime.batches",
    "Session": "ramet.runtime.session",
    "TokenLoss": "ramet.runtime.batches",
}
"""These names are imported on first use, so that an environment's worker starts without torch and NumPy."""


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'ramet' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def run(
    command: str,
    config: Mapping[str, Any],
    *,
    resume: bool | int | str | Path = False,
    clean: bool = False,
    on_step: Callable[[int, dict[str, float]], object] | None = None,
) -> Path:
    """Run `ramet <command>` on a config given as a dict, and return the run directory.

    Args:
        command: "rl", "sft" or "eval".
        config: The keys of that command's TOML file. A source's `env` may also be an `Environment` object.
        resume: True to go on from the latest checkpoint, or a step, or the path of another run's checkpoint.
        clean: Start afresh in a folder that already holds a run.
        on_step: A function that is called after each training step, with the step's number and its metrics.

    Raises:
        UserError: The config, or a file that it names, has a mistake.
        RunError: The run started and could not go on.
    """
    # These are imported here, so that importing an environment's file stays quick.
    from ramet.monitor.formatting import printable
    from ramet.recipes.launch import launch_from_dict
    from ramet.system.streams import protected_streams

    with protected_streams():
        try:
            return launch_from_dict(command, config, resume=resume, clean=clean, on_step=on_step)
        except (UserError, RunError) as error:
            # Python would print the message and its causes as they are, with any control characters in them.
            if printable(str(error)) != str(error):
                raise type(error)(printable(str(error))) from None
            raise

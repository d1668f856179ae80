"""Post-train language models, from a laptop CPU to a cluster, computing each token once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.env.tool_loop import tool_loop
from ramet.errors import RunError, UserError
from ramet.rollouts import Reply, Result

__all__ = ["Environment", "Policy", "Reply", "Result", "RunError", "UserError", "run", "tool_loop"]


def run(
    command: str, config: Mapping[str, Any], *, resume: bool | int | str | Path = False, clean: bool = False
) -> Path:
    """Run `ramet <command>` on a config given as a dict, and return the run directory.

    `resume` is True for the latest checkpoint, a step, or the path of another run's checkpoint.
    Raises `UserError` for a mistake in the config or the files that it names, and `RunError` for a failed run.
    """
    # These are imported here, so that importing an environment file stays quick.
    from ramet.monitor.formatting import printable
    from ramet.recipes.launch import run_dict
    from ramet.system.streams import protected_streams

    with protected_streams():
        try:
            return run_dict(command, config, resume=resume, clean=clean)
        except (UserError, RunError) as error:
            if printable(str(error)) != str(error):  # Python would print it, and its causes, as they are.
                raise type(error)(printable(str(error))) from None
            raise

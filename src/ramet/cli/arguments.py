"""The argument parser of the subcommands that have a few flags and no config, such as `ramet export`."""

import argparse
from typing import NoReturn

from ramet.errors import UserError


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `UserError`, so that a wrong flag ends a command as any other mistake does."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"ramet {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")

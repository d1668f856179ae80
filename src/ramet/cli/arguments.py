import argparse
from typing import NoReturn

from ramet.errors import UserError


class Parser(argparse.ArgumentParser):
    """For a command that has a few flags and no config. A mistake ends it as any other does."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"ramet {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")

"""The errors that end a command with a message instead of a traceback."""


class UserError(Exception):
    """A mistake in the user's config, files or code. The command exits with 2."""


class RunError(Exception):
    """A run that started and could not go on. The command exits with 1."""

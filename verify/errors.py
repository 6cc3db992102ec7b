"""The error for anything a user can put right."""


class UsageError(ValueError):
    """Bad input. The command prints the message without a traceback and exits with status 2."""

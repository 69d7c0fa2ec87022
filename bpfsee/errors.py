"""Failures that bpfsee explains to its user, each with its exit status."""


class BpfseeError(Exception):
    """One or two lines: the cause, the value, and the next step."""

    status = 125


class UsageError(BpfseeError):
    status = 2


class CommandNotExecutableError(BpfseeError):
    status = 126


class CommandNotFoundError(BpfseeError):
    status = 127

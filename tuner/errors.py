"""The errors that end a command with a message instead of a traceback."""


class SpectuneError(Exception):
    """A fault in the environment: the engine, the cluster, the disk."""

    exit_status = 1


class InputError(SpectuneError):
    """A mistake in something the user gave. The message names the place, the cause and the fix."""

    exit_status = 2

"""The ways in which a command ends without a traceback."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy, and commands exit with status 2."""


class Preempted(Exception):
    """SIGTERM or Ctrl-C stopped the work, which the same command will resume."""


class UpToDate(Exception):
    """The run folder already holds the results of these very inputs."""

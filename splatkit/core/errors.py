"""The errors that users are told of plainly, and the logger for what is only worth a remark."""

import logging
import os

log = logging.getLogger("splatkit")


class InputError(ValueError):
    """Something the user gave cannot be used. The command line prints it and exits with 2."""

    def __init__(self, subject: str | os.PathLike[str], cause: str, remedy: str) -> None:
        """`subject` is the file, flag or argument at fault; the others are plain clauses."""
        super().__init__(subject, cause, remedy)
        self.subject, self.cause, self.remedy = os.fspath(subject), cause, remedy

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause.rstrip('.')}. {self.remedy.rstrip('.')}."


def wrong_type(subject: str, value: object, remedy: str) -> InputError:
    """It names the type alone, since the value may print as pages."""
    return InputError(subject, f"is of type {type(value).__name__}", remedy)


class RunFailed(RuntimeError):
    """A run cannot go on, through no fault of its input. The command line prints it and exits 1."""


class RankLost(RunFailed):
    """Another process of the run has died or is cut off."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Any checkpoint is intact: run the command again with --resume."

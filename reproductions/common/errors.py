"""Errors in the user's input or code, which are reported without this project's traceback."""

import linecache
import re
import traceback
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import click

from reproductions.common.code_origin import is_user_file

SourceLocation = tuple[str, int]  # a file and a line number

# The command-line options that are also keyword arguments of a public function.
_OPTION = re.compile(
    r"(?<![^\s])--(batch-size|conv|data|dataset|hidden|jobs|label|out|quick|scheduler|validation)"
    r"\b(?!-)"
)
_MAX_TRACEBACK_FRAMES = 8


class InputError(click.ClickException, ValueError):
    """An error that the user can correct. A command prints its message and exits with status 1.

    `message` names options, such as --batch-size. `str` names the keywords, such as `batch_size`.
    """

    def __str__(self) -> str:
        return _OPTION.sub(lambda option: f"`{option[1].replace('-', '_')}`", self.message)


class MissingInputError(InputError):
    """A required file or result does not exist."""


def check_integers(min_value: int = 1, **values: int) -> None:
    """Raise InputError unless each of `values` is an int64 of at least `min_value`."""
    for name, value in values.items():
        if not isinstance(value, Integral) or not min_value <= value < 2**63:
            raise InputError(
                f"{name} is {value!r}; expected an integer from {min_value} to 2⁶³ − 1."
            )


class UserHint(str):
    """An exception note for the user. `Failure` shows these and omits all other notes."""


class Failure(NamedTuple):
    """An exception as picklable data: its message, and its frames in the user's code."""

    message: str
    frames: list[SourceLocation]  # outermost first

    @classmethod
    def from_exception(
        cls, error: BaseException, is_relevant_file: Callable[[str], bool] = is_user_file
    ) -> Failure:
        """Summarise `error`, keeping the frames whose file satisfies `is_relevant_file`."""
        frames = [
            (frame.f_code.co_filename, line_number)
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if is_relevant_file(frame.f_code.co_filename)
        ]
        if isinstance(error, SyntaxError) and error.filename:
            return cls(error.msg, [*frames, (error.filename, error.lineno or 1)])
        # PyTensor appends a long dump of the graph to an error in a compiled function.
        summary = str(error).strip().split("\nApply node that caused")[0].split("\n\n")[0]
        hints = [note for note in getattr(error, "__notes__", []) if isinstance(note, UserHint)]
        return cls("\n".join([f"{type(error).__name__}: {summary}", *hints]), frames)

    def format_traceback(self) -> str:
        """Return the innermost location and the message, followed by the callers' locations."""
        frames = reversed(self.frames[-_MAX_TRACEBACK_FRAMES:])
        locations = [f"{file}, line {line_number}" for file, line_number in frames]
        first_line = ": ".join([*locations[:1], self.message])
        return "\n  called from ".join([first_line, *locations[1:]])

    def format_with_source(self, default_location: SourceLocation | None = None) -> str:
        """Return the source line of the innermost frame or `default_location`, and the message."""
        for file, line_number in filter(None, [*reversed(self.frames), default_location]):
            if source := linecache.getline(file, line_number).strip():
                return f"{file}, line {line_number}: {source}\n{self.message}"
        return self.message

"""Console output, and the handling of I/O errors and Ctrl-C that all commands share."""

import atexit
import gc
import io
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import click
lazy from rich.console import Console
lazy from rich.progress import track

from reproductions.common.errors import InputError


class Command(click.Command):
    """A click command that reports an OSError, such as a full disk, without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover all of Unicode
            sys.stdout.reconfigure(errors="backslashreplace")
        # Keep the garbage collector from scanning the imported modules, during the run and at exit.
        gc.freeze()
        atexit.register(gc.freeze)
        try:
            with propagate_interrupt():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently when a reader such as `head` closes the pipe
        except OSError as error:
            raise InputError(str(error)) from error
        finally:
            gc.unfreeze()


def out_option(help_text: str) -> Callable[[Callable], Callable]:
    """Return a decorator that adds the option `--out`, for an output directory, to a command."""
    return click.option("--out", type=click.Path(file_okay=False, path_type=Path), help=help_text)


def create_console(stderr: bool = False) -> Console:
    """Return a Rich console that prints text verbatim, with no markup, emoji or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def track_progress[Item](items: Sequence[Item], description: str = "Running") -> Iterable[Item]:
    """Yield `items`, with a progress bar if stderr is a terminal."""
    console = create_console(stderr=True)
    return track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )


def log_message(message: str) -> None:
    """Print `message` to stderr."""
    if create_console().is_jupyter:  # Rich would create a separate output for each message
        print(message, file=sys.stderr)
    else:
        create_console(stderr=True).print(message, soft_wrap=True)


@contextmanager
def propagate_interrupt(on_interrupt: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Raise KeyboardInterrupt on exit if SIGINT arrived, even if the block caught or replaced it.

    Numba converts an interrupt during a compiled call into a SystemError. The signal handler
    calls `on_interrupt`.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    if not callable(previous_handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_interrupted = False

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        on_interrupt()
        previous_handler(signal_number, frame)

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if is_interrupted:
            raise KeyboardInterrupt from None

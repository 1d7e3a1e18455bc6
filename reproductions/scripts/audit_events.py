"""Subscribe to Python's audit events, which announce file operations, within a block."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

type AuditHandler = Callable[[str, tuple[Any, ...]], None]

_handlers: list[tuple[tuple[str, ...], AuditHandler]] = []
_dispatching_threads: set[int] = set()


@contextmanager
def handle_audit_events(prefixes: tuple[str, ...], handler: AuditHandler) -> Iterator[None]:
    """Call `handler` with each event whose name has one of `prefixes`, and with its arguments.

    Events that a handler itself causes are not dispatched.
    """
    _install_audit_hook()
    _handlers.append((prefixes, handler))
    try:
        yield
    finally:
        _handlers.remove((prefixes, handler))


@functools.cache
def _install_audit_hook() -> None:
    """Install one hook for all handlers, since Python cannot remove a hook."""
    sys.addaudithook(_dispatch_event)


def _dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
    for prefixes, handler in _handlers:
        if event.startswith(prefixes) and threading.get_ident() not in _dispatching_threads:
            try:
                _dispatching_threads.add(threading.get_ident())
                handler(event, arguments)
            finally:
                _dispatching_threads.discard(threading.get_ident())

"""Handles Ctrl-C, SIGTERM and SIGHUP so that no training step or save is left incomplete.

Python delivers signals to the main thread only. In other threads these context managers do nothing.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@dataclass
class _State:
    termination_signal: int | None = None  # Received inside `handle_termination`.
    interrupted: threading.Event | None = None  # Of the outermost `defer_interrupts`.
    sigint_handler: Any = None  # The handler that it replaced.


_state = _State()


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that an interrupt sets, instead of raising. A second Ctrl-C raises KeyboardInterrupt.

    Nested blocks share one event.
    """
    if not _is_main_thread():
        yield threading.Event()
        return
    is_outermost = _state.interrupted is None
    interrupted = _state.interrupted or threading.Event()
    if _state.termination_signal:  # Its KeyboardInterrupt was discarded, as it is inside a finalizer.
        interrupted.set()

    def handle_sigint(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, _state.sigint_handler)

    if is_outermost:
        _state.interrupted = interrupted
        _state.sigint_handler = signal.getsignal(signal.SIGINT)
    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, _state.sigint_handler if interrupted.is_set() else previous_handler)
        if is_outermost:
            _state.interrupted = None


@contextmanager
def handle_termination() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP act like Ctrl-C. The block then ends in SystemExit, since the process was told to end.

    A signal that is ignored, as under nohup, or that already has a handler, is left as it is.
    """
    if not (signals := _find_signals_with_handler(signal.SIG_DFL)):
        yield
        return
    try:
        with _replace_handlers(signals, _handle_termination_signal):
            yield
    except KeyboardInterrupt, SystemExit:
        if _state.termination_signal is None:
            raise
    finally:
        received, _state.termination_signal = _state.termination_signal, None
    if received:
        raise SystemExit(128 + received)


@contextmanager
def terminate_immediately() -> Iterator[None]:
    """Suspend `handle_termination` around a native call that may block forever, during which no handler would run."""
    with _replace_handlers(_find_signals_with_handler(_handle_termination_signal), signal.SIG_DFL):
        yield


def _handle_termination_signal(signal_number: int, _: object) -> None:
    if _state.termination_signal:
        return  # `timeout` and a closing terminal each send their signal twice.
    _state.termination_signal = signal_number
    _discard_output_to_closed_terminal()
    if _state.interrupted is None:
        raise KeyboardInterrupt
    _state.interrupted.set()


def _discard_output_to_closed_terminal() -> None:
    """After a hangup, each write to the terminal fails, which would raise before the work is saved."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # The stream has no file descriptor.
            descriptor = stream.fileno()
            try:
                os.write(descriptor, b"")
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _find_signals_with_handler(handler: Any) -> list[int]:
    return [
        signal_number
        for signal_number in TERMINATION_SIGNALS
        if _is_main_thread() and signal.getsignal(signal_number) is handler
    ]


@contextmanager
def _replace_handlers(signals: Iterable[int], handler: Any) -> Iterator[None]:
    previous_handlers = {signal_number: signal.signal(signal_number, handler) for signal_number in signals}
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

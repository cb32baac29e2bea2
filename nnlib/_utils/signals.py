"""Reliable delivery of SIGINT (Ctrl-C) as `KeyboardInterrupt`."""

import _thread
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_DELAY_SECONDS = 0.02


@contextmanager
def preserve_interrupts() -> Iterator[None]:
    """Re-raise a `KeyboardInterrupt` if Python discards it as unraisable.

    JAX registers a garbage collection callback. A SIGINT received during a collection raises in that callback, where
    exceptions are printed and ignored.
    """
    previous_hook = sys.unraisablehook

    def handle_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if issubclass(event.exc_type, KeyboardInterrupt):
            # An exception raised inside the hook would also be discarded.
            threading.Timer(_RETRY_DELAY_SECONDS, _thread.interrupt_main).start()
        else:
            previous_hook(event)

    if threading.current_thread() is not threading.main_thread():  # only the main thread receives signals
        yield
        return
    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook

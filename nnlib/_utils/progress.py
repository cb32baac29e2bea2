"""Progress output: bars, and a notice during a long compilation."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import TextIO

from tqdm import tqdm  # tqdm.auto warns in a notebook without ipywidgets, and a saved notebook loses its widgets

COMPILE_NOTICE_SECONDS = 2.0
_MAX_PHASE_GAP_SECONDS = 1.0  # a longer interval between phases starts a new compilation

_is_notice_enabled = ContextVar("is_notice_enabled", default=True)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _get_stream() -> TextIO:
    """Return the stream for progress output. A notebook displays standard error as a warning."""
    return sys.stdout if _is_in_notebook() else sys.stderr


def is_interactive() -> bool:
    """Return whether progress output goes to a terminal or a notebook."""
    return _is_in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def create_progress_bar(description: str, total: int | None, initial: int, unit: str, is_enabled: bool | None) -> tqdm:
    """Return a progress bar. If `is_enabled` is None, the bar is displayed only on a terminal or in a notebook."""
    return tqdm(
        desc=description,
        total=total or None,
        initial=initial,
        unit=unit,
        unit_scale=unit != "step",
        disable=not (is_interactive() if is_enabled is None else is_enabled),
        file=_get_stream(),
    )


@dataclass
class _Compilation:
    """Consecutive phases, such as rewriting, tracing and code generation, that are timed as one compilation."""

    elapsed_seconds: float = 0.0
    end_time: float = -math.inf
    is_reported: bool = False

    def print_notice(self) -> None:
        self.is_reported = True
        tqdm.write("nnlib is compiling...", _get_stream())  # `tqdm.write` redraws the active progress bars
        _get_stream().flush()


_compilation = _Compilation()


@contextmanager
def report_slow_compilation() -> Iterator[None]:
    """Time a compilation phase. Print one notice when the total time of the phases exceeds `COMPILE_NOTICE_SECONDS`."""
    global _compilation
    start_time = time.monotonic()
    if start_time - _compilation.end_time > _MAX_PHASE_GAP_SECONDS:
        _compilation = _Compilation()
    compilation = _compilation
    timer = threading.Timer(COMPILE_NOTICE_SECONDS - compilation.elapsed_seconds, compilation.print_notice)
    if _is_notice_enabled.get() and not compilation.is_reported and _get_stream() is not None:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        compilation.end_time = time.monotonic()
        compilation.elapsed_seconds += compilation.end_time - start_time


def apply_progress_argument[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make the keyword argument `progress=False` of `function` suppress the notice of `report_slow_compilation`."""

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        progress = kwargs.get("progress")
        token = _is_notice_enabled.set(progress is None or bool(progress))
        try:
            return function(*args, **kwargs)
        finally:
            _is_notice_enabled.reset(token)

    return call_function

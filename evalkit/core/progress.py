"""Progress with time left, wherever the work runs: a notebook, a terminal, or under `evalkit run`."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from html import escape
from pathlib import Path

from evalkit.core.jupyter import NOT_IN_REPORT, kernel_shell
from evalkit.core.units import show_duration

FILE_VARIABLE = "EVALKIT_PROGRESS_FILE"  # set by the pipeline, which shows what its kernels append there
_ALMOST = 0.99  # the most that is shown before the work has ended
_REDRAW_S = 0.5

Report = Callable[[float], object]  # takes the fraction done


def progress(label: str) -> AbstractContextManager[Report]:
    if file := os.environ.get(FILE_VARIABLE):
        return _to_file(label, Path(file))
    return _in_notebook(label) if kernel_shell() else _on_terminal(label)


def announce(text: str) -> None:
    """A line for whoever is waiting, in the place where progress is shown."""
    if file := os.environ.get(FILE_VARIABLE):
        _append(Path(file), text=text)
    else:
        print(text, file=sys.stdout if kernel_shell() else sys.stderr, flush=True)


def time_left(fraction: float, spent_s: float) -> str:
    return f"{fraction:.0%}, about {show_duration(max(spent_s * (1 - fraction) / fraction, 1))} left"


def _append(file: Path, **event: object) -> None:
    with file.open("a", encoding="utf-8") as events:
        events.write(json.dumps(event) + "\n")


@contextmanager
def _to_file(label: str, file: Path) -> Iterator[Report]:
    def append(fraction: float, ended: bool = False) -> None:
        _append(file, label=label, fraction=fraction, ended=ended, time=time.time())

    append(0.0)
    try:
        yield lambda fraction: append(min(fraction, _ALMOST))
    except Exception:
        append(0.0, ended=True)
        raise
    append(1.0, ended=True)


@contextmanager
def _in_notebook(label: str) -> Iterator[Report]:
    """Plain HTML, which needs no widget extension and still shows in a saved notebook."""
    from IPython.display import DisplayHandle

    handle, started_s = DisplayHandle(), time.monotonic()
    drawn_s, done = started_s, 0.0

    def draw(show: Callable[..., None], fraction: float | None, state: str) -> None:
        value, text = "" if fraction is None else f' value="{fraction:.3f}"', f"{label}: {state}"
        html = f'<div class="mathjax_ignore"><progress{value}></progress> {escape(text)}</div>'
        show({"text/html": html, "text/plain": text}, raw=True, metadata={NOT_IN_REPORT: True})

    def move(fraction: float) -> None:
        nonlocal drawn_s, done
        done = min(fraction, _ALMOST)
        if done > 0 and time.monotonic() - drawn_s > _REDRAW_S:
            drawn_s = time.monotonic()
            draw(handle.update, done, time_left(done, drawn_s - started_s))

    draw(handle.display, None, "in progress")
    try:
        yield move
    except BaseException as error:
        draw(handle.update, done, "failed" if isinstance(error, Exception) else "stopped")
        raise
    spent_s = time.monotonic() - started_s
    draw(handle.update, 1, f"done in {show_duration(spent_s)}" if spent_s >= 1 else "done")


@contextmanager
def _on_terminal(label: str) -> Iterator[Report]:
    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}% {bar} {elapsed}, {remaining} left"
    with tqdm(desc=label, total=1.0, bar_format=layout, mininterval=1, delay=1, ncols=90) as bar:
        yield lambda fraction: bar.update(min(fraction, _ALMOST) - bar.n)
        bar.update(1 - bar.n)

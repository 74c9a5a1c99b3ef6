"""Progress with time left, wherever the work runs: a notebook, a terminal, or under `evalkit run`."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

FILE_VARIABLE = "EVALKIT_PROGRESS_FILE"  # set by the pipeline, which shows what its kernels append there

Report = Callable[[float], None]  # takes the fraction done


@contextmanager
def progress(label: str) -> Iterator[Report]:
    if file := os.environ.get(FILE_VARIABLE):

        def append(fraction: float, ended: bool = False) -> None:
            with Path(file).open("a", encoding="utf-8") as events:
                event = {"label": label, "fraction": fraction, "ended": ended, "time": time.time()}
                events.write(json.dumps(event) + "\n")

        append(0.0)
        try:
            yield append
        except Exception:
            append(0.0, ended=True)
            raise
        append(1.0, ended=True)
        return

    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}% {bar} {elapsed}, {remaining} left"
    with tqdm(desc=label, total=1.0, bar_format=layout, mininterval=1, ncols=90) as bar:

        def move(fraction: float) -> None:
            bar.update(min(fraction, 1.0) - bar.n)

        yield move
        move(1.0)

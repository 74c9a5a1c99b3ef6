"""How fast each of two models runs while the other works on the same cores, against its speed alone.

    python -m benchmarks.sharing RUN:VARIANT RUN:VARIANT

Each is in a process of its own, with the threads and slots that it was timed with, as on a machine that they share.
"""

import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier
from typing import Any

from evalkit.run import Run
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Request
from evalkit.runtimes.runtime import Build

TURN_S, ROUNDS = 4.0, 3


def work(given: str, place: int, barrier: Barrier, results: Any) -> None:
    """In each round the first works alone, then the second, and then both."""
    folder, _, variant = given.rpartition(":")
    run = Run(folder)
    timed, entry = run.records("engines").set_index("variant").loc[variant], run.info.variant(variant).build
    assert entry
    build = Build.restore(entry)
    engine = build.load(int(timed["threads"])).engine(
        EngineSettings(int(timed["slots"]), int(timed["context"]))
    )
    request, spent_s = Request("word " * 16, 16, 4 * build.kind.decodes), {"alone": [], "together": []}
    for turn in [0, 1, 2] * ROUNDS:
        barrier.wait()
        until = time.perf_counter() + TURN_S
        while turn in (place, 2) and (start := time.perf_counter()) < until:
            engine.serve([request], concurrency=1, send_s=1, limit_s=60)
            spent_s["together" if turn == 2 else "alone"].append(time.perf_counter() - start)
    alone_s, together_s = (sum(each) / len(each) for each in spent_s.values())
    results.put(
        f"{variant}: {alone_s * 1e3:.1f} ms alone, and {alone_s / together_s:.0%} of that speed together"
    )


def main() -> None:
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(2), context.SimpleQueue()
    workers = [
        context.Process(target=work, args=(given, at, barrier, results))
        for at, given in enumerate(sys.argv[1:3])
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    while not results.empty():
        print(results.get())


if __name__ == "__main__":
    main()

"""What a crash costs: the server is killed under load and started again."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from evalkit.core.errors import StageError
from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.launch import Launched
from evalkit.runtimes.protocols import Request, Trial


class Failover(NamedTuple):
    requests_lost: int
    recovery_s: float  # from the kill to the first whole answer; NaN if the arrivals ended before one
    killed_at_s: float  # from the trial's start
    trial: Trial


def failover_drill(
    launched: Launched, endpoint: Endpoint, requests: Sequence[Request], *, kill_at_s: float, limit_s: float
) -> Failover:
    """The requests arrive on their schedule, which should outlast `kill_at_s` by well over `ready_s`.

    It takes `limit_s` at most, or the variant's timeout after the kill if the server does not come back.
    """
    endpoint.probe()
    ended = threading.Event()
    start = time.perf_counter()

    def crash() -> tuple[float, float]:
        if ended.wait(kill_at_s):
            raise StageError(f"The load ended before the server was to be killed, at {kill_at_s:g} s.")
        killed_at_s = time.perf_counter() - start
        launched.kill()
        dead_at_s = time.perf_counter() - start  # until now, the old process could still answer
        launched.start()
        return killed_at_s, dead_at_s

    with ThreadPoolExecutor(1) as pool:
        crashed = pool.submit(crash)
        try:
            trial = endpoint.serve(requests, concurrency=None, send_s=limit_s, limit_s=limit_s)
        finally:
            ended.set()
        killed_at_s, dead_at_s = crashed.result()

    answered_s = [
        timing.arrival_s + timing.latency_ms / 1000
        for timing in trial.timings
        if timing.status == "ok" and timing.arrival_s > dead_at_s
    ]
    recovered_s = min(answered_s, default=math.inf)
    lost = sum(
        timing.status in ("failed", "unfinished") and timing.arrival_s < recovered_s
        for timing in trial.timings
    )
    return Failover(lost, recovered_s - killed_at_s if answered_s else math.nan, killed_at_s, trial)

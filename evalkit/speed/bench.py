"""A loaded variant under a clock: it makes requests of the workload's sizes, and runs trials with them."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.runtimes.build import Build, runtime_class
from evalkit.runtimes.protocols import Request, Server
from evalkit.speed import telemetry
from evalkit.speed.course import Course, Plan, Result
from evalkit.speed.prompts import Prompts

if TYPE_CHECKING:
    from evalkit.runtimes.targets import Target


class Bench:
    def __init__(self, target: "Target", plan: Plan, course: Course, spawned_at: float) -> None:
        self.plan, self.course, self.spawned_at = plan, course, spawned_at
        self.deadline = spawned_at + course.left_s
        self.random = np.random.default_rng([plan.seed, course.round])  # the same sizes for every variant
        self.local, self.encodes = isinstance(target, Build), target.task != "generate"
        self.gpu = isinstance(target, Build) and target.device == "cuda"
        self.figures: dict[str, float] = {}
        self.threads = course.threads or (plan.thread_counts[-1],) * 2
        self.model: Any
        if isinstance(target, Build):
            loader, started = runtime_class(target), time.time()
            self.model = loader(target, self.threads[1])
            self.model.set_threads(*self.threads)
            self.server: Server = self.model.engine(plan.engine)
            self.figures = {"process_start_s": started - spawned_at, "load_s": time.time() - started}
            self.prompts = Prompts(lambda text: len(self.model.tokenize(text)), cached_elsewhere=False)
        else:
            self.server = self.model = target.connect()
            self.prompts = Prompts(self._tokens_at_server, cached_elsewhere=True)

    def _tokens_at_server(self, text: str) -> int:
        trial = self.server.serve([Request(text, 16, 1)], concurrency=1, send_s=1, limit_s=self.left_s())
        return next((timing.input_tokens for timing in trial.timings), 16)

    def left_s(self) -> float:
        return max(self.deadline - time.time(), 1.0)

    def sized(
        self, sizes: Sequence[Sequence[int]] | np.ndarray, arrivals_s: Sequence[float] | np.ndarray = ()
    ) -> list[Request]:
        times = arrivals_s if len(arrivals_s) else np.zeros(len(sizes))
        return [
            Request(
                self.prompts.synthetic(int(tokens)),
                int(tokens),
                0 if self.encodes else max(int(out), 1),
                float(at),
            )
            for (tokens, out), at in zip(sizes, times, strict=True)
        ]

    def drawn(self, count: int, arrivals_s: Sequence[float] | np.ndarray = ()) -> list[Request]:
        demand = self.plan.demand
        rows = self.random.integers(len(demand.sizes), size=self.plan.max_requests)[:count]
        if not demand.prompts:
            return self.sized(demand.sizes[rows], arrivals_s)
        times = arrivals_s if len(arrivals_s) else np.zeros(len(rows))
        return [
            Request(
                self.prompts.own(demand.prompts[row]),
                int(demand.sizes[row, 0]),
                int(demand.sizes[row, 1]),
                float(at),
            )
            for row, at in zip(rows, times, strict=True)
        ]

    def most(self, seconds: float) -> int:
        """More requests than could be sent in the time, without making thousands that will not be."""
        known = max(self.course.capacities_rps, default=math.inf)
        tokens = max(float(self.plan.demand.sizes[:, 0].mean()), 1)
        return int(
            min(
                self.plan.max_requests,
                max(500_000 / tokens, 16),
                4 * known * seconds + 4 * self.plan.engine.slots,
            )
        )

    def trial(
        self,
        scenario: str,
        requests: list[Request],
        concurrency: int | None,
        send_s: float,
        grace_s: float = math.inf,
        **settings: float,
    ) -> Result:
        before = telemetry.read(self.gpu)
        limit_s = min(send_s + grace_s, self.left_s())
        extra = {"natural": True} if scenario == "natural" else {}
        trial = self.server.serve(requests, concurrency=concurrency, send_s=send_s, limit_s=limit_s, **extra)
        own = {"threads": self.threads[1], "batch_size": self.plan.engine.slots} if self.local else {}
        named = {**own, **({"concurrency": concurrency} if concurrency else {}), **settings}
        planned = [request.input_tokens for request in requests[: len(trial.timings)]]
        return Result(scenario, named, trial, telemetry.since(before, self.gpu), planned)

    def closed(self, scenario: str, concurrency: int, seconds: float, **settings: float) -> Result:
        """Sending stops early enough for the last wave of requests to end within the time."""
        wave_s = concurrency / (max(self.course.capacities_rps, default=0) or math.inf)
        requests = self.drawn(max(self.most(seconds), min(concurrency, self.plan.max_requests)))
        return self.trial(scenario, requests, concurrency, max(seconds - wave_s, 0.01), **settings)

    def short(self, tokens: int, outputs: int) -> tuple[int, int]:
        context = self.plan.engine.context
        return min(tokens, context if self.encodes else context // 2), min(outputs, context // 2)

    def warm_up(self) -> None:
        """The same small request twice. What the first takes longer is the warm-up, left out from here on."""
        durations_s = []
        for _ in range(2):
            trial = self.trial("cold_start", self.sized([self.short(32, 2)]), 1, 1).trial
            durations_s.append(trial.duration_s if all(t.status == "ok" for t in trial.timings) else math.nan)
            self.figures.setdefault("cold_start_s", time.time() - self.spawned_at)
        self.figures |= {
            "first_request_s": durations_s[0],
            "warm_up_s": max(durations_s[0] - durations_s[1], 0),
        }

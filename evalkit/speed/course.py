"""What passes between the speed stage and the workers that time a variant."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Trial
from evalkit.speed import telemetry
from evalkit.speed.demand import Demand

MOST_ROUNDS = 3


@dataclass(frozen=True)
class Plan:
    demand: Demand
    engine: EngineSettings
    thread_counts: list[int]  # to sweep, ending with the default
    sweeps: bool
    metered: bool  # priced by the token: never saturated, and not one of several replicas
    max_requests: int
    max_utilization: float
    targets_ms: dict[tuple[str, int], float]
    seed: int

    @property
    def load(self) -> tuple[Any, ...]:
        """What the load tests depend on, and no other scenario does."""
        return self.demand.rates_rps, self.demand.round_robin, self.max_utilization


@dataclass
class Course:
    """What one round of a variant hands to the next."""

    left_s: float
    round: int = 0
    rounds: int = MOST_ROUNDS
    threads: tuple[int, int] | None = None  # prefill, decode
    capacities_rps: list[float] = field(default_factory=list)
    replicas: int = 1
    hopeless: str = ""  # why no load could meet the latency target
    missed_ms: dict[tuple[str, int], float] | None = None  # the targets that it was given up under
    tested_load: tuple[Any, ...] | None = None  # the `Plan.load` of its last round

    @property
    def capacity_rps(self) -> float:
        """Over the rounds that lasted until an answer."""
        return fmean([rate for rate in self.capacities_rps if rate] or [0])


class Result(NamedTuple):
    scenario: str
    settings: dict[str, float]  # threads, concurrency, batch_size, batch_wait_ms, offered_rps
    trial: Trial
    usage: telemetry.Usage
    planned_tokens: Sequence[int] = ()  # each prompt's length as planned; a server may count it otherwise


class Ending(NamedTuple):
    course: Course
    figures: dict[str, float]  # of this process: start-up times and peak memory
    facts: dict[str, Any]


@dataclass
class Measurement:
    """One variant's finished rounds. It is saved after each, so that a run resumes between them."""

    course: Course
    rounds: list[list[Result]] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return self.course.round >= self.course.rounds

    @property
    def results(self) -> list[Result]:
        return [result for results in self.rounds for result in results]

    def resumed(self, plan: Plan, budget_s: float) -> "Measurement":
        """As much of it as holds under `plan`. The load tests are in the last round."""
        if self.course.missed_ms not in (None, plan.targets_ms):  # it was cut short by another latency target
            return Measurement(Course(budget_s))
        if self.course.tested_load in (None, plan.load):
            return self
        course = self.endings[-2].course if len(self.endings) > 1 else Course(budget_s)
        return Measurement(course, self.rounds[:-1], self.endings[:-1])

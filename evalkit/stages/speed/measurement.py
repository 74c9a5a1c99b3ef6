"""What passes between the speed stage and the workers that time a variant."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple

from evalkit.core.files import digest
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Trial
from evalkit.stages.speed import telemetry
from evalkit.stages.speed.load_profile import LoadProfile

MOST_ROUNDS = 3


@dataclass(frozen=True)
class Plan:
    profile: LoadProfile
    engine: EngineSettings
    thread_counts: list[int]  # to sweep, ending with the default
    sweeps: bool
    metered: bool  # priced by the token: never saturated, and not one of several replicas
    max_requests: int
    max_utilization: float
    targets_ms: dict[tuple[str, int], float]
    seed: int
    natural: Literal["always", "if it reasons", "never"] = (
        "never"  # when answers are left to end by themselves
    )

    @property
    def load(self) -> str:
        """What the load tests depend on, and no other scenario does."""
        return digest(self.profile.rates_rps, self.profile.round_robin, self.max_utilization)

    @property
    def targets(self) -> str:
        return digest(sorted(self.targets_ms.items()))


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
    given_up_under: str | None = None  # the `Plan.targets` that it could not meet
    tested_load: str | None = None  # the `Plan.load` of its last round
    tokens_per_planned: float = 1.0  # a server's count of the user's prompts, over ours
    reasons: bool = False  # before it answers
    natural: bool = False  # its answers are left to end by themselves

    @property
    def capacity_rps(self) -> float:
        """Over the rounds that lasted until an answer."""
        return fmean([rate for rate in self.capacities_rps if rate] or [0])


class Result(NamedTuple):
    scenario: str
    settings: dict[str, int | float]  # threads, concurrency, batch_size, batch_wait_ms, offered_rps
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
        if self.course.given_up_under not in (None, plan.targets):
            return Measurement(Course(budget_s))
        if self.course.tested_load in (None, plan.load):
            return self
        course = self.endings[-2].course if len(self.endings) > 1 else Course(budget_s)
        return Measurement(course, self.rounds[:-1], self.endings[:-1])

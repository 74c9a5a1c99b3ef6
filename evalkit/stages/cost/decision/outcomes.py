"""One candidate at one traffic: its fleet, its bill and its verdict."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from evalkit.core.stats import Interval
from evalkit.stages.cost.capacity import autoscaling, sizing
from evalkit.stages.cost.capacity.engines import Engine, Percentiles
from evalkit.stages.cost.capacity.load_tests import NEAR, Failures, LoadTestResult, failures_in, tests_up_to
from evalkit.stages.cost.capacity.served import least_replicas
from evalkit.stages.cost.capacity.sizing import SIMULATED_REQUESTS, ColdStarts, Fleet, whole
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision import gates
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.decision.gates import Check, LengthGap, Verdict
from evalkit.stages.cost.wording.gates import NO_SENSIBLE_FLEET
from evalkit.study import Study


def paid_machines(study: Study, demand: float) -> int:
    """With spares, and room to lose one."""
    after_failure = study.availability.after_failure
    return max(
        whole(demand) + study.availability.spares, whole(demand * after_failure) + 1 if after_failure else 0
    )


def size_fleet(
    study: Study, candidate: Candidate, traffic: Traffic, replica_rps: float, engine: Engine | None
) -> Fleet | None:
    """For the load, and with an `engine` for latency too. None for a hosted API or an unknown capacity."""
    if candidate.hosted or np.isnan(replica_rps):
        return None
    per_machine, utilization = candidate.replicas_per_machine, study.max_utilization
    if traffic.bulk:  # nobody waits for one answer, so machines run flat out once they have started
        utilization = 1 - np.nan_to_num(candidate.cold_start_s.value) / traffic.bulk.deadline_s
        if utilization <= 0:
            return None

    load = traffic.peak_rps / (replica_rps * utilization)
    enough: int | None = whole(load)
    if engine and candidate.service and not traffic.bulk:
        size = SIMULATED_REQUESTS[candidate.service.evidence]
        least = max(whole(load), least_replicas(candidate.served, traffic, study.slo.targets_ms))
        if candidate.evidence == "estimated" and traffic.scale != study.workload.scale:
            enough = _at_todays_load(study, traffic, engine, replica_rps * utilization)
        else:
            enough = sizing.fewest_replicas(engine, traffic, study.slo.targets_ms, least, size)
    serving = enough or whole(load)
    demand = (load if serving == whole(load) else serving) / per_machine
    serving = max(serving, whole(demand) * per_machine)  # all of a machine's replicas take their share
    fleet = Fleet(
        paid_machines(study, demand), serving, demand, replica_rps * per_machine, enough is not None
    )
    if not (terms := candidate.pricing.scales):
        return fleet
    if (key := ("scaling", engine, fleet[:5], terms, *study.slo.targets_ms.items())) not in traffic.memo:
        traffic.memo[key] = autoscaling.follow(
            traffic, fleet, engine, study.slo.targets_ms, terms, per_machine
        )
    return fleet._replace(scaling=traffic.memo[key])


def _at_todays_load(study: Study, traffic: Traffic, engine: Engine, allowed_rps: float) -> int | None:
    """Replicas for an estimate at other traffic. Its own error dwarfs what another simulation would add."""
    memo, targets = traffic.lengths.memo, study.slo.targets_ms
    if (key := ("highest load", engine, allowed_rps, *targets.items())) not in memo:
        today = traffic.scaled(study.workload.scale / traffic.scale)
        memo[key] = sizing.highest_load_rps(
            engine, today, targets, allowed_rps, SIMULATED_REQUESTS["estimated"]
        )
    return memo[key] and whole(traffic.peak_rps / memo[key])


@dataclass(frozen=True, eq=False)
class Outcome:
    """Each figure is worked out when it is first asked for, since a sweep over traffic needs few of them."""

    study: Study = field(repr=False)
    candidate: Candidate
    workload: Traffic = field(repr=False)  # the same for every candidate
    verdicts: pd.DataFrame = field(repr=False)  # gates.csv, from `gates.with_findings`
    quality: Check | None

    def at(self, workload: Traffic | None = None, study: Study | None = None) -> "Outcome":
        return replace(self, study=study or self.study, workload=workload or self.workload)

    @property
    def traffic(self) -> Traffic:
        """The workload, with this variant's own answers."""
        return self.workload.of(self.candidate.variant)

    @property
    def replica_rps(self) -> float:
        """The load on each replica at the peak. A hosted API takes all of it."""
        return self.traffic.peak_rps / (self.fleet.serving if self.fleet else 1)

    @cached_property
    def tests(self) -> list[LoadTestResult]:
        """The real tests that bear on this load."""
        build = self.candidate.build
        if not (build and self.candidate.measured_here):
            return []
        return tests_up_to(build.tests, self.replica_rps, self.traffic.bulk is not None)

    @cached_property
    def failures(self) -> Failures:
        return failures_in(self.tests, self.study.slo.error_rate)

    @cached_property
    def gap(self) -> LengthGap | None:
        targets, memo = self.study.slo.targets_ms, self.traffic.lengths.memo
        if (key := ("gap", self.candidate, *targets)) not in memo:
            memo[key] = gates.length_gap(self.candidate, self.traffic.lengths, targets)
        return memo[key]

    @property
    def untimed(self) -> bool:
        """Whether it is only for want of timings at these lengths that it does not pass."""
        return bool(self.gap and self.gate and self.checks[self.gate].reason is self.gap.reason)

    @property
    def _like_tests(self) -> list[LoadTestResult]:
        """Those whose requests were no longer than the workload's, so that a slow one counts against it."""
        served = self.traffic.lengths.served(self.candidate.context)
        most = 2 * (served.input_tokens + served.output_tokens) + 16
        return [test for test in self.tests if not len(test.sizes) or test.sizes.sum(axis=1).mean() <= most]

    def _fleet_with(self, engine: Engine | None) -> Fleet | None:
        replica_rps = self.candidate.offer.capacity_rps or np.nan
        if engine and np.isnan(replica_rps):
            replica_rps = sizing.saturated_rps(engine, self.traffic) * self.candidate.usable
        return size_fleet(self.study, self.candidate, self.traffic, replica_rps, engine)

    @cached_property
    def fleet(self) -> Fleet | None:
        """Where only the fast end of the speed's interval meets the target, the fleet that it would need."""
        service = self.candidate.service
        likely = self._fleet_with(service.likely if service else None)
        if service and likely and not likely.meets_target:
            fast = self._fleet_with(service.fast)
            if fast and fast.meets_target and fast.machines > likely.machines:
                return fast._replace(machine_rps=likely.machine_rps, meets_target=False)
        return likely

    @cached_property
    def fleet_range(self) -> tuple[Fleet | None, Fleet | None]:
        """The smallest and the largest that the speed's interval allows. A slow end that misses the target
        has no fleet."""
        if not (self.fleet and (service := self.candidate.service)):
            return self.fleet, self.fleet
        fast, slow = self._fleet_with(service.fast), self._fleet_with(service.slow)
        if slow and not slow.meets_target and fast and fast.meets_target:
            slow = None
        return (
            fast if fast and fast.machines <= self.fleet.machines else self.fleet,
            slow if not slow or slow.machines >= self.fleet.machines else self.fleet,
        )

    def fleet_at(self, end: int) -> Fleet | None:
        """At an end of its speed, by its place in `Service.engines`."""
        return (self.fleet_range[2 - end] if end else None) or self.fleet

    @property
    def idle_ms(self) -> Percentiles:
        if not (service := self.candidate.service):
            return self.latency_ms
        return sizing.idle_latency(service.likely, self.traffic, SIMULATED_REQUESTS[service.evidence])

    @property
    def error_share(self) -> float:
        return gates.error_share(self.candidate, self.traffic, self.failures.share)

    @cached_property
    def usd(self) -> float:
        """A month. Work that an offer cannot do has no price."""
        if self.candidate.wrong_mode:
            return np.nan
        return self.candidate.pricing.monthly(self.fleet, self.traffic).value

    @cached_property
    def usd_range(self) -> Interval:
        least, most = (self.candidate.pricing.monthly(fleet, self.traffic) for fleet in self.fleet_range)
        return Interval(
            self.usd, float(np.minimum(least.low, self.usd)), float(np.maximum(most.high, self.usd))
        )

    @property
    def exact(self) -> bool:
        """Whether its cost is a count of machines times their price, with no range."""
        return self.candidate.pricing.exact and self.usd_range.low == self.usd_range.high

    @cached_property
    def cold(self) -> ColdStarts | None:
        """Where the offer scales to zero. With an unknown cold start, only the share means anything."""
        return self.candidate.pricing.cold_starts(self.fleet, self.traffic)

    @cached_property
    def latency_ms(self) -> Percentiles:
        """In the worst period, without the spares."""
        service, fleet = self.candidate.service, self.fleet
        if not (service and fleet) or self.traffic.bulk:
            timed = {} if self.gap and self.gap.longer else self.candidate.timed_ms
            return {key: figure.value for key, figure in timed.items()}
        size = SIMULATED_REQUESTS[service.evidence]
        periods = [sizing.worst_latency(service.likely, self.traffic, fleet.serving, size)]
        if fleet.scaling and fleet.scaling.latency_ms:
            periods.append(fleet.scaling.latency_ms)
        if self.cold:
            periods.append(sizing.with_cold_starts(service, self.traffic, fleet.serving, self.cold))
        return sizing.worst(periods)

    def _latency(self) -> Check | None:
        """The gravest of what speaks against it: alone, under load, and from cold."""
        candidate, fleet = self.candidate, self.fleet
        check = gates.latency(self.study, candidate, self.traffic, self.tests, self.gap)
        if not (check and fleet) or check.verdict == "fail":
            return check
        found = [check]
        if self.cold and self.cold.share:
            found += filter(
                None, [gates.from_cold(self.study, candidate, self.traffic, fleet, self.cold.share)]
            )
        if candidate.evidence != "estimated" and (check.verdict == "pass" or check.unmeasured):
            if not fleet.meets_target:
                found.append(Check("fail", NO_SENSIBLE_FLEET, miss=1.0))
            elif candidate.service and not self.traffic.bulk:
                loaded = gates.under_load(self.study, candidate, self._like_tests, self.replica_rps)
                found += filter(None, [loaded or gates.stalling(self.study, candidate)])
        return min(found, key=lambda each: (each.verdict != "fail", each.verdict == "pass", each.unmeasured))

    def _swamped(self, test: LoadTestResult) -> bool:
        """At a load that each replica would have to carry, or so badly that it would not carry that either."""
        if test.overloaded and test.offered_rps <= NEAR * self.replica_rps:
            return True
        service = self.candidate.service
        return bool(service and test.fell_short_of(self.replica_rps, service.likely))

    @cached_property
    def checks(self) -> dict[str, Check]:
        """The gates that apply, in order. `assume` stands in only for what was never measured."""
        study, candidate, traffic = self.study, self.candidate, self.traffic
        overloads = (t for t in self._like_tests if self._swamped(t))
        checks = {
            "self_hosted_only": gates.self_hosted(study, candidate),
            "mode": gates.mode(candidate),
            "quality": self.quality,
            "errors": gates.errors(study, candidate, traffic, self.failures),
            "memory": gates.memory(candidate),
            "latency": self._latency(),
            "availability": gates.availability(study, candidate, traffic),
            "capacity": gates.capacity(candidate, traffic, bool(self.fleet), self.gap, next(overloads, None)),
        }
        for gate, fault in gates.when_served(study, candidate).items():
            if (checks[gate] or gates.PASS).verdict == "pass":
                checks[gate] = fault
        return {
            gate: check._replace(verdict="pass", assumed=True)
            if check.unmeasured and gate in candidate.offer.assume
            else check
            for gate, check in checks.items()
            if check
        }

    @property
    def assumed(self) -> list[str]:
        return [gate for gate, check in self.checks.items() if check.assumed]

    @property
    def measured(self) -> bool:
        """Whether its variant was run on this very offer."""
        build = self.candidate.build
        return bool(build and self.candidate.measured_here and not build.error)

    @cached_property
    def gate(self) -> str | None:
        """The first that failed, else the first that is unsettled."""
        order = ((gate, check) for gate, check in self.checks.items() if check.verdict != "pass")
        return min(order, key=lambda entry: entry[1].verdict != "fail", default=(None,))[0]

    @property
    def verdict(self) -> Verdict:
        return self.checks[self.gate].verdict if self.gate else "pass"

    @property
    def hopeful(self) -> bool:
        """Whether it passes, or is likely to once it is measured."""
        likely_to_miss = self.candidate.evidence == "estimated" and self.fleet and not self.fleet.meets_target
        return self.verdict != "fail" and not likely_to_miss

    @property
    def replicas(self) -> float:
        return self.fleet.machines * self.candidate.replicas_per_machine if self.fleet else np.nan

    @property
    def capacity_rps(self) -> float:
        return self.fleet.machines * self.fleet.machine_rps if self.fleet else np.nan

    @property
    def job_s(self) -> float:
        """How long a bulk job takes."""
        fleet, traffic = self.fleet, self.traffic
        return fleet.job_s(traffic, self.candidate.cold_start_s.value) if fleet and traffic.bulk else np.nan

    @property
    def rank(self) -> tuple[float, ...]:
        """By cost, then headroom, then memory. Without a price, replicas stand in for cost."""
        priced, memory = np.isfinite(self.usd), self.candidate.memory
        return (
            not priced,
            float(f"{self.usd:.10g}") if priced else np.nan_to_num(self.replicas, nan=np.inf),
            -float(f"{np.nan_to_num(self.capacity_rps, nan=np.inf):.10g}"),
            memory.needed_bytes if memory else np.inf,
        )


def contenders(outcomes: list[Outcome]) -> list[Outcome]:
    """Those that could be recommended at some traffic or target."""
    return [
        outcome
        for outcome in outcomes
        if outcome.candidate.evidence not in (None, "estimated")
        and all(
            outcome.checks.get(gate, gates.PASS).verdict == "pass"
            for gate in ("self_hosted_only", "mode", "quality", "memory", "availability")
        )
    ]


def passing(outcomes: list[Outcome]) -> list[Outcome]:
    """The winner first."""
    return sorted(
        (outcome for outcome in outcomes if outcome.verdict == "pass"), key=lambda outcome: outcome.rank
    )

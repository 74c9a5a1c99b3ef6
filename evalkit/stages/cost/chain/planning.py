"""The cheapest candidates, fleets and shared machines with which a chain meets its end-to-end target."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from evalkit.core.stats import Interval
from evalkit.stages.cost.capacity.engines import Percentiles
from evalkit.stages.cost.capacity.memory import HEADROOM
from evalkit.stages.cost.capacity.sizing import misses, whole, worst
from evalkit.stages.cost.chain.simulation import LIKELY, SHARED_SPEED, Chain, Replay, user_streams
from evalkit.stages.cost.decision.outcomes import Outcome, paid_machines
from evalkit.study import Study
from evalkit.study.services import calls_of

_MOST_COMBINATIONS, _MOST_LAYOUTS = 300, 60
_FEWEST_REQUESTS, _MOST_REQUESTS = 2**13, 2**17
_MOST_GROWTH = 64  # times the machines that the load alone needs


def chain_targets(study: Study) -> Percentiles:
    """A token's time is the last service's own affair, and nobody waits for a bulk job's answers."""
    targets = {} if study.workload.bulk else study.slo.targets_ms
    return {key: target for key, target in targets.items() if key[0] != "tpot_ms"}


class Group(NamedTuple):
    """Services on one fleet, each with its replicas on every machine. The first pays for it."""

    members: tuple[str, ...]
    demand: float  # machines, before rounding up and without spares


def _can_share(members: Sequence[Outcome]) -> bool:
    """They are on one kind of machine that is always on, and its memory is known to hold them all."""
    shares = []
    for each in members:
        candidate, offer = each.candidate, each.candidate.offer
        stops = offer.scale_to_zero or offer.autoscale or offer.share or each.traffic.bulk
        if stops or not (candidate.memory and candidate.service and each.fleet) or candidate.estimate:
            return False
        shares.append(candidate.memory.needed_bytes / candidate.memory.available_bytes)
    kinds = {
        (each.candidate.offer.model_dump_json(exclude={"assume", "variant"}), each.study.device)
        for each in members
    }
    on_gpus = {bool(each.candidate.build and each.candidate.build.on_gpu) for each in members}
    return len(kinds) == len(on_gpus) == 1 and sum(shares) <= 1 - HEADROOM


@dataclass(frozen=True, eq=False)
class Combination:
    """A candidate for each service of the chain."""

    study: Study = field(repr=False)
    choice: Mapping[str, Outcome]
    _chains: dict[int, list[Chain]] = field(default_factory=dict, repr=False)

    def chains(self, end: int) -> list[Chain]:
        """One for each period in which the target must hold."""
        if end not in self._chains:
            sized = ((each.fleet, each.candidate.service) for each in self.choice.values())
            wanted = (fleet.serving * max(300, 8 * own.likely.slots) for fleet, own in sized if fleet and own)
            size = 2 ** math.ceil(
                math.log2(np.clip(max(wanted, default=1), _FEWEST_REQUESTS, _MOST_REQUESTS))
            )
            streams = user_streams(self.study, self.choice[self.study.chain[-1].service], size)
            self._chains[end] = [Chain(self.study, self.choice, users, end) for users in streams.values()]
        return self._chains[end]

    def alone_ms(self, end: int) -> Percentiles:
        return worst([chain.alone().whole for chain in self.chains(end)])

    @property
    def error_rate(self) -> float:
        shares = ((1 - each.error_share) ** calls_of(self.study, name) for name, each in self.choice.items())
        return round(1 - math.prod(shares), 12)

    def _group(self, members: tuple[str, ...], end: int) -> Group:
        """A guest takes the machine for longer than its batches would, and slows both while it does."""
        fleets = {name: fleet for name in members if (fleet := self.choice[name].fleet_at(end))}
        if len(members) == 1:
            return Group(members, fleets[members[0]].demand if fleets else 1)
        peaks = {name: self.choice[name].traffic.peak_rps for name in members}
        host = max(members, key=lambda name: peaks[name] / fleets[name].machine_rps)
        guests = tuple(name for name in members if name != host)
        busy = peaks[host] / fleets[host].machine_rps + sum(
            peaks[name]
            * self._alone_s(name, end)
            / self.choice[name].candidate.replicas_per_machine
            / SHARED_SPEED
            for name in guests
        )
        load = busy / min(self.choice[name].study.max_utilization for name in members)
        return Group((host, *guests), max(load, *(fleet.demand for fleet in fleets.values())))

    def _alone_s(self, name: str, end: int) -> float:
        outcome, memo = self.choice[name], self.choice[name].traffic.lengths.memo
        if (key := ("mean alone", outcome.candidate, end)) not in memo:
            memo[key] = self.chains(end)[0].mean_alone_s(name)
        return float(memo[key])

    def plan(self, parts: Sequence[tuple[str, ...]], end: int = LIKELY) -> "Plan":
        """With the machines that each service's load, and any target of its own, ask for."""
        return Plan(self, tuple(self._group(part, end) for part in parts), end)

    def partitions(self, names: Sequence[str], sharing: bool) -> Iterator[list[tuple[str, ...]]]:
        if not names:
            yield []
            return
        for rest in self.partitions(names[1:], sharing):
            yield [(names[0],), *rest]
            for place, part in enumerate(rest if sharing else ()):
                if _can_share([self.choice[name] for name in (names[0], *part)]):
                    yield [*rest[:place], (names[0], *part), *rest[place + 1 :]]


@dataclass(frozen=True, eq=False)
class Plan:
    combination: Combination
    groups: tuple[Group, ...]
    end: int

    def machines(self, group: Group) -> float:
        """That are paid for. A hosted API has none."""
        members = [self.combination.choice[name] for name in group.members]
        return (
            max(paid_machines(each.study, group.demand) for each in members) if members[0].fleet else np.nan
        )

    def bill(self, group: Group) -> Interval:
        host = self.combination.choice[group.members[0]]
        if fleet := host.fleet_at(self.end):
            fleet = fleet._replace(machines=int(self.machines(group)), demand=group.demand)
        return host.candidate.pricing.monthly(fleet, host.traffic)

    @cached_property
    def rank(self) -> tuple[float, ...]:
        """By cost, and then the fewest machines and the least sharing."""
        bills = np.array([self.bill(group).value for group in self.groups])
        machines = float(np.nansum([self.machines(group) for group in self.groups]))
        return np.isnan(bills).sum(), float(f"{np.nansum(bills):.10g}"), machines, -len(self.groups)

    @cached_property
    def replays(self) -> list[Replay]:
        fleets = [(group.members, whole(group.demand)) for group in self.groups]
        return [chain.on(fleets) for chain in self.combination.chains(self.end)]

    @property
    def latency_ms(self) -> Percentiles:
        return worst([replay.whole for replay in self.replays])

    def latency_of(self, name: str) -> Percentiles:
        return worst([replay.each[name] for replay in self.replays])

    @cached_property
    def _too_slow(self) -> list[Group]:
        """Those in which sharing makes a service miss a target of its own."""
        choice = self.combination.choice
        return [
            group
            for group in self.groups
            if len(group.members) > 1
            and any(
                (own := choice[name].study.slo.targets_ms) and misses(self.latency_of(name), own)
                for name in group.members
            )
        ]

    @property
    def meets(self) -> bool:
        targets = chain_targets(self.combination.study)
        return not (self._too_slow or (targets and misses(self.latency_ms, targets)))

    def _with(self, group: Group, machines: int) -> "Plan":
        return replace(
            self,
            groups=tuple(each._replace(demand=machines) if each is group else each for each in self.groups),
        )

    def _grown(self) -> "Plan | None":
        """By a tenth, where that takes the most waiting away for its price."""

        def larger(group: Group) -> Plan:
            return self._with(group, math.ceil(whole(group.demand) * 1.1))

        def worth(group: Group) -> float:
            waits_s = max(sum(replay.waits_s[name] for name in group.members) for replay in self.replays)
            return waits_s / (self.bill(group).value if self.rank[0] == 0 else self.machines(group))

        sized = [group for group in self._too_slow or self.groups if np.isfinite(self.machines(group))]
        return larger(max(sized, key=worth)) if sized else None

    def sized(self, to_beat: "Plan | None" = None) -> "Plan | None":
        """With enough machines for the targets, and none to spare. None if it cannot meet them, or beat that."""
        plan: Plan | None = self
        while plan and not plan.meets:
            dearer = to_beat and plan.rank[0] >= to_beat.rank[0] and plan.rank[1] > 1.5 * to_beat.rank[1] > 0
            plan = None if dearer or plan.rank[2] > _MOST_GROWTH * self.rank[2] else plan._grown()
        for place, least in enumerate(self.groups):
            while plan and (machines := whole(plan.groups[place].demand)) > whole(least.demand):
                fewer = plan._with(plan.groups[place], machines - max(machines // 50, 1))
                if whole(fewer.groups[place].demand) < whole(least.demand) or not fewer.meets:
                    break
                plan = fewer
        return plan if plan and not (to_beat and plan.rank >= to_beat.rank) else None


def _alone_ms(outcome: Outcome) -> float:
    return float(np.nan_to_num(outcome.idle_ms.get(("latency_ms", 95), np.nan)))


def combinations(study: Study, options: Mapping[str, Sequence[Outcome]]) -> list[Combination]:
    """Of each service's cheapest candidates, and its quickest."""
    most = max(int(_MOST_COMBINATIONS ** (1 / len(options))), 2)
    kept = []
    for own in options.values():
        cheapest, quickest = sorted(own, key=lambda each: each.rank), min(own, key=_alone_ms)
        kept.append(cheapest[:most] if quickest in cheapest[:most] else [*cheapest[: most - 1], quickest])
    return [Combination(study, dict(zip(options, each, strict=True))) for each in product(*kept)]


def cheapest_plan(found: Sequence[Combination], sharing: bool, end: int) -> Plan | None:
    """Among those that meet the targets when idle, at that `end` of their speeds, and the limit on errors."""
    able = [each for each in found if each.error_rate <= each.study.slo.error_rate]
    layouts = [each.plan(parts) for each in able for parts in each.partitions(list(each.choice), sharing)]
    best, tried, quick_enough = None, 0, dict[Combination, bool]()
    for layout in sorted(layouts, key=lambda each: each.rank):
        if best and (layout.rank >= best.rank or tried >= _MOST_LAYOUTS):
            break
        own, targets = layout.combination, chain_targets(layout.combination.study)
        if own not in quick_enough:
            quick_enough[own] = not (targets and misses(own.alone_ms(end), targets))
        if quick_enough[own]:
            best, tried = layout.sized(best) or best, tried + 1
    return best

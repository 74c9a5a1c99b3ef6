"""User requests through a chain of services, each of which gets them as the one before lets them go."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evalkit.stages.cost.capacity.engines import (
    Engine,
    Floats,
    Ints,
    Percentiles,
    RequestStream,
    latencies_between,
    percentiles,
    token_times_s,
)
from evalkit.stages.cost.capacity.load_tests import LOAD_TESTS
from evalkit.stages.cost.capacity.traffic import APART_S
from evalkit.stages.cost.decision.outcomes import Outcome
from evalkit.study import Study
from evalkit.study.services import calls_of

LIKELY, SLOW, FAST = range(3)  # as in `Service.engines`
SHARED_SPEED = 0.12  # of each, while two work on one machine: the least in docs/benchmarks.md
_PASSES = 4  # where a service's arrivals or speed depend on its own answers

Groups = Sequence[tuple[Sequence[str], int]]  # the services of each fleet, and its machines
Spans = tuple[Floats, Floats]  # starts and ends, in order and apart


class _Hop(NamedTuple):
    service: str
    requests: Ints  # the user request of each call
    calls: slice  # among all of that service's


class Replay(NamedTuple):
    whole: Percentiles
    each: dict[str, Percentiles]  # of a service's calls
    waits_s: dict[str, float]  # what a service adds to a slow request, beyond its time alone


def timed_s(outcome: Outcome) -> Floats:
    """A hosted endpoint's real times to the first token and to the last, a row for each request."""
    if not (build := outcome.candidate.build) or not outcome.candidate.measured_here:
        return np.empty((0, 2))
    rows = build.requests[
        build.requests["scenario"].isin(["single", *LOAD_TESTS]) & (build.requests["status"] == "ok")
    ]
    times = rows.reindex(columns=["ttft_ms", "latency_ms"]).to_numpy(float) / 1e3
    return np.column_stack([np.fmin(*times.T), times[:, 1]])


def _spans(starts_s: Floats, ends_s: Floats) -> Spans:
    order = np.argsort(starts_s)
    starts_s, ends_s = starts_s[order], np.maximum.accumulate(ends_s[order])
    opens = np.concatenate([[True], starts_s[1:] > ends_s[:-1]])[: len(starts_s)]
    return starts_s[opens], ends_s[np.roll(opens, -1)]


def _beside(engine: Engine, stream: RequestStream, others: Spans) -> tuple[Floats, Floats]:
    """On a clock that runs slowly while other services are at work on the machine."""
    if not len(others[0]):
        return token_times_s(engine, stream)
    real_s = np.concatenate([[0], np.column_stack(others).ravel(), [others[1][-1] + 100 * APART_S]])
    own_s = np.concatenate([[0], np.cumsum(np.diff(real_s) * np.resize([1, SHARED_SPEED], len(real_s) - 1))])
    first_s, done_s = token_times_s(
        engine, stream._replace(arrival_s=np.interp(stream.arrival_s, real_s, own_s))
    )
    return np.interp(first_s, own_s, real_s), np.interp(done_s, own_s, real_s)


class Chain:
    """One candidate for each service, in one period of the traffic, at one end of their speeds."""

    def __init__(self, study: Study, choice: Mapping[str, Outcome], users: RequestStream, end: int) -> None:
        """`users` has the lengths of the last service's requests."""
        self._study, self._choice, self._users, self._end = study, choice, users, end
        rng, everyone = np.random.default_rng(study.seed), np.arange(len(users.arrival_s))
        self._hops, counts = list[_Hop](), dict.fromkeys(choice, 0)
        for link in study.chain:
            calls = np.floor(link.calls + rng.random(len(everyone))).astype(int)
            in_turn = [everyone[calls > turn] for turn in range(math.ceil(link.calls))]
            for requests in [np.repeat(everyone, calls)] if link.parallel else in_turn:
                start, counts[link.service] = counts[link.service], counts[link.service] + len(requests)
                self._hops.append(_Hop(link.service, requests, slice(start, counts[link.service])))
        self._streams = {name: self._calls(name, rng) for name in choice}
        self._delays_s = {name: self._delays(name, rng) for name in choice}

    def _calls(self, name: str, rng: np.random.Generator) -> RequestStream:
        """Far apart. Their lengths have nothing to do with those of another service."""
        requests = np.concatenate([hop.requests for hop in self._hops if hop.service == name])
        traffic, context = self._choice[name].traffic, self._choice[name].candidate.context
        if "log" in traffic.demand.origins.values():
            stream = self._users.where(requests)
        else:
            rows = rng.permutation(len(requests)) * len(traffic.lengths.inputs) // max(len(requests), 1)
            stream = traffic.lengths.stream(np.zeros(len(rows)), rows)
        stream = stream._replace(
            arrival_s=APART_S * np.arange(len(requests), dtype=np.float64),
            counted=self._users.counted[requests],
        )
        return stream if context.generates else context.served(stream)

    def _engine(self, name: str) -> Engine | None:
        service = self._choice[name].candidate.service
        return service.engines[self._end] if service else None

    def _delays(self, name: str, rng: np.random.Generator) -> Floats:
        """What no replica explains: a hosted API's time, and the wait for a machine to wake."""
        outcome, count = self._choice[name], len(self._streams[name].arrival_s)
        if outcome.candidate.hosted and len(timed := timed_s(outcome)):
            return timed[rng.permutation(count) % len(timed)]
        waits_ms = outcome.cold.delays_ms if outcome.cold else np.zeros(1)
        return np.repeat(
            waits_ms[rng.permutation(count) * len(waits_ms) // max(count, 1), None] / 1e3, 2, axis=1
        )

    def _served(
        self, name: str, arrival_s: Floats, machines: int, others: Sequence[Spans] = ()
    ) -> tuple[Floats, Ints]:
        """Each call's time to its first token and to its last, and its machine. A rejected one has no time."""
        stream, engine = self._streams[name]._replace(arrival_s=arrival_s), self._engine(name)
        candidate, times_s = self._choice[name].candidate, np.zeros((len(arrival_s), 2))
        fits = candidate.context.serves(stream.input_tokens, stream.output_tokens) & np.isfinite(arrival_s)
        order = np.flatnonzero(fits)[np.argsort(arrival_s[fits], kind="stable")]
        count, replica = machines * candidate.replicas_per_machine, np.zeros(len(arrival_s), np.int64)
        by_chance = np.random.default_rng(self._study.seed).integers(count, size=len(order))
        replica[order] = (
            by_chance if self._choice[name].study.routing == "random" else np.arange(len(order)) % count
        )
        hands = np.split(
            order[np.argsort(replica[order], kind="stable")],
            np.bincount(replica[order], minlength=count).cumsum()[:-1],
        )
        for place, mine in enumerate(hands if engine else ()):
            assert engine
            own = stream.where(mine)
            ends_s = _beside(engine, own, others[place % machines]) if others else token_times_s(engine, own)
            times_s[mine] = np.column_stack(ends_s) - own.arrival_s[:, None]
        return np.where(fits[:, None], times_s + self._delays_s[name], np.nan), replica % machines

    @cached_property
    def _alone_s(self) -> dict[str, Floats]:
        return {name: self._served(name, stream.arrival_s, 1)[0] for name, stream in self._streams.items()}

    def _walk(self, times_s: Mapping[str, Floats]) -> tuple[dict[str, Floats], Floats, Floats]:
        """When each call is made, and when each user request has its first token and its last."""
        ready_s = first_s = self._users.arrival_s
        arrivals_s = {name: np.empty(len(own)) for name, own in times_s.items()}
        for hop in self._hops:
            sent_s = arrivals_s[hop.service][hop.calls] = ready_s[hop.requests]
            first_s, ready_s = first_s.copy(), ready_s.copy()
            with np.errstate(invalid="ignore"):
                for ends_s, spent_s in zip(
                    (first_s, ready_s), times_s[hop.service][hop.calls].T, strict=True
                ):
                    np.maximum.at(ends_s, hop.requests, sent_s + spent_s)
        return arrivals_s, first_s, ready_s

    def _replay(self, times_s: Mapping[str, Floats]) -> Replay:
        (_, first_s, done_s), users = self._walk(times_s), self._users
        whole = latencies_between(
            users._replace(output_tokens=np.zeros(len(done_s), np.int64)), first_s, done_s
        )
        each = {
            name: percentiles(
                latencies_between(stream._replace(arrival_s=np.zeros(len(stream.counted))), *times_s[name].T)
            )
            for name, stream in self._streams.items()
        }
        found, waits_s = percentiles(whole), dict.fromkeys(times_s, 0.0)
        slow = users.counted & (1000 * (done_s - users.arrival_s) >= found["latency_ms", 95] * 0.9)
        for hop in self._hops:
            waited_s = times_s[hop.service][hop.calls, 1] - self._alone_s[hop.service][hop.calls, 1]
            waits_s[hop.service] += float(np.nansum(waited_s[slow[hop.requests]]) / max(slow.sum(), 1))
        return Replay(found, each, waits_s)

    def alone(self) -> Replay:
        """The best that more machines can do."""
        return self._replay(self._alone_s)

    def mean_alone_s(self, name: str) -> float:
        return float(np.nanmean(self._alone_s[name][:, 1]))

    def on(self, groups: Groups) -> Replay:
        """Each pass takes from the last what cannot be known yet: a later call's time, and a neighbour's work."""
        times_s, fleets = dict(self._alone_s), {name: group for group in groups for name in group[0]}
        placed = {name: np.arange(len(own)) % fleets[name][1] for name, own in times_s.items()}
        tangled = len(self._hops) > len(fleets) or len(groups) < len(fleets)
        for name in list(dict.fromkeys(hop.service for hop in self._hops)) * (_PASSES if tangled else 1):
            arrivals_s, (members, machines) = self._walk(times_s)[0], fleets[name]
            others = []
            if neighbours := [each for each in members if each != name]:
                starts_s, spent_s, where = (
                    np.concatenate([part[each] for each in neighbours])
                    for part in (arrivals_s, times_s, placed)
                )
                ends_s = starts_s + spent_s[:, 1]
                here = ((where == machine) & np.isfinite(ends_s) for machine in range(machines))
                others = [_spans(starts_s[each], ends_s[each]) for each in here]
            times_s[name], placed[name] = self._served(name, arrivals_s[name], machines, others)
        return self._replay(times_s)


def user_streams(study: Study, last: Outcome, size: int) -> dict[str, RequestStream]:
    """By period: the whole system's requests. `last` is of the last service in the chain."""
    if (key := ("users", size)) not in last.traffic.memo:
        whole = last.traffic.scaled(1 / calls_of(study, study.chain[-1].service))
        last.traffic.memo[key] = whole.streams(1, size)
    return dict(last.traffic.memo[key])

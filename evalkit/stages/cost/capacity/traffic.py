"""The workload as rates and request sizes, and as the streams that one of several replicas would see."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.core.prefix_tree import Prefixes
from evalkit.core.units import MONTH_S
from evalkit.inputs.demand import Demand
from evalkit.inputs.totals import Periods
from evalkit.stages.cost.capacity.engines import ContextLimit, Floats, Ints, RequestStream
from evalkit.study.workload import Bulk

Mask = NDArray[np.bool_]

BUSY_S = 300.0  # the busiest period of a log lasts this long,
BUSY_REQUESTS = 200  # or as long as it takes to hold enough requests for a percentile
_TYPICAL_WINDOWS = 8
_MOST_DEALT = 16  # a larger fleet is replayed as this many replicas at the same load on each
_NEIGHBOURS = 10  # growth adds requests among this many logged ones on either side
APART_S = 1e5  # separates pieces of a stream that must not queue behind each other
_SAMPLE = 8000
_MOST_ARRIVALS = 300_000  # that are made up to find the gaps in a log


class Served(NamedTuple):
    """The part of the traffic that fits a model's context."""

    share: float
    truncated_share: float
    input_tokens: float  # means, as the model sees them
    output_tokens: float
    longest_tokens: int
    p95_tokens: int


@dataclass(frozen=True, eq=False)
class Lengths:
    """Request sizes in tokens: one row for each request of a log, else a population to draw from."""

    demand: Demand
    input_factor: float = 1.0
    output_factor: float = 1.0
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # whatever depends on no rate

    @property
    def inputs(self) -> Ints:
        return self.demand.sizes[:, 0]

    @property
    def outputs(self) -> Ints:
        return self.demand.sizes[:, 1]

    def take(self, rows: Ints | slice) -> tuple[Ints, Ints]:
        return self._resized(self.inputs[rows], self.outputs[rows])

    def _resized(self, inputs: Ints, outputs: Ints) -> tuple[Ints, Ints]:
        longer = np.maximum(np.rint(inputs * self.input_factor), 1)
        return longer.astype(np.int64), np.rint(outputs * self.output_factor).astype(np.int64)

    def draw(self, count: int) -> tuple[Ints, Ints]:
        """Rows spread evenly over the population, in a fixed shuffled order."""
        return self.take(self.spread_rows(count))

    def spread_rows(self, count: int) -> Ints:
        return np.random.default_rng(0).permutation(count) * len(self.inputs) // count

    @cached_property
    def prefixes(self) -> Prefixes:
        """Of each row. Where a log has conversations, those of other users' like requests follow."""
        own, popular = self.demand.prefixes, self.demand.popular_tokens
        return (own if popular is None else own.with_strangers(popular)).scaled(self.input_factor)

    def stream(
        self, arrival_s: Floats, rows: Ints, counted: Mask | None = None, copies: Mask | None = None
    ) -> RequestStream:
        """A row that comes again is a copy, unless `copies` tells. It is another user's, with a history of its own."""
        counted, places = np.ones(len(rows), bool) if counted is None else counted, rows
        if len(self.prefixes.nodes) > len(self.inputs):
            places = rows + len(self.inputs) * (_repeated(rows) if copies is None else copies)
        return RequestStream(arrival_s, *self.take(rows), counted, self.prefixes.take(places))

    def sample(self, context: ContextLimit) -> tuple[Ints, Ints]:
        """Enough of the requests that fit the context for a percentile, as the model sees them."""
        if ("sample", context) not in self.memo:
            inputs, outputs = self.draw(min(len(self.inputs), _SAMPLE))
            fits = context.serves(inputs, outputs)
            self.memo["sample", context] = (
                np.minimum(inputs[fits], context.tokens),
                outputs[fits] * context.generates,
            )
        return self.memo["sample", context]

    def _distinct(self) -> tuple[Ints, Ints, Floats]:
        mix = self.demand.mix
        return *self._resized(mix.inputs, mix.outputs), mix.requests

    def distinct_served(self, context: ContextLimit) -> tuple[Ints, Ints, Floats]:
        """Each pair of sizes that fits the context, and how many requests have it."""
        inputs, outputs, counts = self._distinct()
        fits = context.serves(inputs, outputs)
        return inputs[fits], outputs[fits], counts[fits]

    def served(self, context: ContextLimit) -> Served:
        if context not in self.memo:
            inputs, outputs, counts = self._distinct()
            fits = context.serves(inputs, outputs)
            truncated = 0.0 if context.generates else float(np.average(inputs > context.tokens, None, counts))
            inputs, outputs = np.minimum(inputs[fits], context.tokens), outputs[fits] * context.generates
            share, counts = float(np.average(fits, None, counts)), counts[fits]
            means, longest, p95 = [np.nan, np.nan], 0, 0
            if fits.any():
                means = [float(np.average(side, None, counts)) for side in (inputs, outputs)]
                order = np.argsort(tokens := inputs + outputs)
                up_to = np.cumsum(counts[order])
                rank = min(math.ceil((up_to[-1] - 1) * 0.95), up_to[-1] * (1 - 1e-9))
                longest, p95 = tokens[order[[-1, np.searchsorted(up_to, rank, side="right")]]]
            self.memo[context] = Served(share, truncated, means[0], means[1], int(longest), int(p95))
        return self.memo[context]


@dataclass(frozen=True, eq=False)
class Traffic:
    """A workload. Rates are those of the study, and `scale` multiplies them."""

    rate_rps: float  # while it runs
    busiest_rps: float
    active_share: float  # of the month
    lengths: Lengths = field(repr=False)
    scale: float = 1.0
    routing: str = "round_robin"
    seed: int = 0
    bulk: Bulk | None = None
    time_s: Floats | None = field(default=None, repr=False)  # of a log's requests
    busiest: dict[str, range] = field(default_factory=dict, repr=False)  # rows of the log
    own_lengths: dict[str, Lengths] = field(default_factory=dict, repr=False)  # of variants that differ
    periods: Periods | None = field(default=None, repr=False)  # of a log of totals
    heaviest_rps: float = 0.0  # its rate in `busiest["heaviest"]`
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def mean_rps(self) -> float:
        return self.rate_rps * self.active_share * self.scale

    @property
    def peak_rps(self) -> float:
        return self.busiest_rps * self.scale

    @property
    def requests_per_month(self) -> float:
        return self.mean_rps * MONTH_S

    def scaled(self, factor: float) -> "Traffic":
        return self if factor == 1 else replace(self, scale=self.scale * factor)

    def resized(self, input_factor: float = 1.0, output_factor: float = 1.0) -> "Traffic":
        change = partial(replace, input_factor=input_factor, output_factor=output_factor)
        own = {name: change(lengths) for name, lengths in self.own_lengths.items()}
        return replace(self, lengths=change(self.lengths), own_lengths=own)

    def with_job(self, bulk: Bulk) -> "Traffic":
        rate = bulk.items / bulk.deadline_s
        return replace(
            self, bulk=bulk, rate_rps=rate, busiest_rps=rate, active_share=bulk.deadline_s / bulk.every_s
        )

    def of(self, variant: str | None) -> "Traffic":
        """With that variant's own answers, where they give the lengths."""
        if variant not in self.own_lengths:
            return self
        if variant not in self.memo:
            self.memo[variant] = replace(self, lengths=self.own_lengths[variant], own_lengths={})
        return self.memo[variant]

    @property
    def demand(self) -> Demand:
        return self.lengths.demand

    def streams(self, replicas: int, size: int) -> dict[str, RequestStream]:
        """About `size` requests of each period in which the latency target must hold."""
        if (replicas, size) not in self.memo:
            self.memo[replicas, size] = self._streams(replicas, size)
        return self.memo[replicas, size]

    def idle_streams(self, size: int) -> list[RequestStream]:
        """The same periods with every request alone on its replica: the best that more replicas can do."""
        samples = [self.lengths.spread_rows(size)]
        for busy in self.busiest.values():
            samples.append(np.arange(busy.start, busy.stop, math.ceil(len(busy) / size)))
        return [
            self.lengths.stream(np.arange(len(rows), dtype=np.float64) * APART_S, rows) for rows in samples
        ]

    @cached_property
    def fleet_arrivals_s(self) -> Floats:
        """Arrivals at the whole fleet, for their gaps. A log is grown only as far as fills them."""
        rng = np.random.default_rng(self.seed)
        if self.periods:
            return self._drawn.arrival_s
        if self.time_s is None:
            # Evenly spaced quantiles, shuffled, so that the share of long gaps has no sampling error.
            gaps = -np.log((rng.permutation(20_000) + 0.5) / 20_000)
            return np.cumsum(gaps) / (self.rate_rps * self.scale)
        count = len(self.time_s)
        growth = min(self.scale, max(1, _MOST_ARRIVALS / count))
        grown = self.time_s if growth == 1 else _grown(self.time_s, range(count), growth, rng)[0]
        return grown if len(grown) else self.time_s[:1]

    @cached_property
    def _drawn(self) -> "_Drawn":
        assert self.periods
        return _drawn(self.periods, self.scale, np.random.default_rng(self.seed))

    @property
    def arrival_weights(self) -> Floats | None:
        """The requests that each of `fleet_arrivals_s` stands for, where that differs among them."""
        return self._drawn.weights if self.periods else None

    @cached_property
    def _gaps_s(self) -> Floats:
        return self._drawn.gaps_s if self.periods else np.diff(self.fleet_arrivals_s, prepend=-np.inf)

    @property
    def logged_s(self) -> float | None:
        """The time that its log covers."""
        if self.periods:
            return self.periods.duration_s
        return None if self.time_s is None else float(self.time_s[-1] - self.time_s[0])

    def window_rps(self, window_s: float, exactly: bool = False) -> Floats:
        """The rate in each window of its log, or unless `exactly` in each period if those are longer."""
        memo, key = self.lengths.memo, ("windows", window_s, exactly)
        if key not in memo and self.periods:
            window_s = window_s if exactly else max(window_s, self.periods.usual_s)
            edges_s = np.arange(math.ceil(self.periods.duration_s / window_s) + 1) * window_s
            memo[key] = np.diff(self.periods.before(edges_s)) / window_s
        elif key not in memo and self.time_s is not None:
            memo[key] = np.bincount((self.time_s // window_s).astype(int)) / window_s
        return memo[key] * self.scale

    def work_rps(self, window_s: float) -> Floats:
        """`window_rps`, in requests of the mean size."""
        memo, key = self.lengths.memo, ("work", window_s)
        if self.time_s is None:
            return self.window_rps(window_s, exactly=True)
        if key not in memo:
            work = np.diff(_work_before(self.lengths))
            memo[key] = np.bincount((self.time_s // window_s).astype(int), work / work.mean()) / window_s
        return memo[key] * self.scale

    def share_of_one(self, start_s: float, window_s: float, replicas: Floats) -> RequestStream:
        """What one replica sees of its log from `start_s` on, among so many in each window."""
        rng, first = np.random.default_rng(self.seed), round(start_s / window_s)
        fewest = float(replicas.min())
        growth = self.scale * min(fewest, _MOST_DEALT) / fewest
        if self.time_s is None:
            rates = (
                self.window_rps(window_s, exactly=True)[first : first + len(replicas)] * growth / self.scale
            )
            windows = np.repeat(np.arange(len(rates)), rng.poisson(rates * window_s))
            arrival_s = np.sort(start_s + (windows + rng.random(len(windows))) * window_s)
            rows = self.lengths.spread_rows(len(arrival_s))
        else:
            ends = np.searchsorted(self.time_s, [start_s, start_s + len(replicas) * window_s])
            arrival_s, rows = _grown(self.time_s, range(*ends), growth, rng)
        chances = self.scale / growth / replicas[((arrival_s - start_s) // window_s).astype(int)]
        in_turn = np.diff(np.ceil(np.cumsum(chances) - 1e-9), prepend=0) > 0
        mine = rng.random(len(rows)) < chances if self.routing == "random" else in_turn
        return self.lengths.stream(arrival_s[mine], rows[mine], copies=_repeated(rows)[mine])

    def after_silence(self, longer_than_s: float) -> Ints:
        """The places among `fleet_arrivals_s` of the requests that end so long a gap, and of the first."""
        return np.flatnonzero(self._gaps_s > longer_than_s)

    def _streams(self, replicas: int, size: int) -> dict[str, RequestStream]:
        rng = np.random.default_rng(self.seed)
        if self.time_s is None:
            # Of Poisson arrivals, taking turns leaves every nth, and chance leaves a slower Poisson stream.
            turns = replicas if self.routing == "round_robin" else 1
            arrival_s = np.cumsum(rng.gamma(turns, replicas / turns, size))
            arrival_s *= size * replicas / arrival_s[-1] / self.scale
            rows = self.lengths.spread_rows(size)
            rates = {"peak": self.busiest_rps, "typical": self.rate_rps}
            streams = {period: self.lengths.stream(arrival_s / rate, rows) for period, rate in rates.items()}
            if heavy := self.busiest.get("heaviest"):
                rows = heavy.start + rng.permutation(size) * len(heavy) // size
                streams["heaviest"] = self.lengths.stream(arrival_s / self.heaviest_rps, rows)
            return streams

        count, dealt = len(self.time_s), min(replicas, _MOST_DEALT)
        growth = self.scale * dealt / replicas
        width = max(1, round(size * dealt / growth))  # rows of the log that give one replica `size` requests
        periods = {name: [_densest(self.time_s, rows, width)] for name, rows in self.busiest.items()}
        periods["typical"] = [range(count)]
        if count > width:
            width = max(1, width // _TYPICAL_WINDOWS)
            starts = (np.arange(_TYPICAL_WINDOWS) + 0.5) * (count - width) / _TYPICAL_WINDOWS
            periods["typical"] = [range(int(start), int(start) + width) for start in starts]
        return {
            name: self._dealt(self.time_s, windows, growth, dealt, size, rng)
            for name, windows in periods.items()
        }

    def _dealt(
        self,
        time_s: Floats,
        windows: list[range],
        growth: float,
        replicas: int,
        size: int,
        rng: np.random.Generator,
    ) -> RequestStream:
        """Deal each window out to the replicas, and join the hands of as many as make `size` requests."""
        pieces: list[tuple[Floats, Ints, Mask, Mask]] = []
        end_s = 0.0
        for window in windows:
            hands = max(1, round(size / len(windows) / (len(window) * growth / replicas)))
            by_chance = growth != 1 or self.routing == "random"
            for _ in range(min(math.ceil(hands / replicas), 16) if by_chance else 1):
                lead_in = range(max(0, window.start - len(window) // 4), window.stop)
                arrival_s, rows = _grown(time_s, lead_in, growth, rng)
                turn, copies = np.arange(len(rows)) % replicas, _repeated(rows)
                replica = rng.integers(replicas, size=len(rows)) if self.routing == "random" else turn
                for hand in range(min(hands, replicas, len(rows))):
                    if len(mine := np.flatnonzero(replica == hand)):
                        shifted_s = arrival_s[mine] - arrival_s[0] + end_s
                        counted = arrival_s[mine] >= time_s[window.start]
                        pieces.append((shifted_s, rows[mine], counted, copies[mine]))
                        end_s = shifted_s[-1] + APART_S
        if not pieces:  # thinned to nothing
            pieces = [(np.zeros(1), np.array([windows[0].start]), np.ones(1, bool), np.zeros(1, bool))]
        return self.lengths.stream(*map(np.concatenate, zip(*pieces, strict=True)))


def _repeated(rows: Ints) -> Mask:
    again = np.ones(len(rows), bool)
    again[np.unique(rows, return_index=True)[1]] = False
    return again


def _grown(time_s: Floats, window: range, growth: float, rng: np.random.Generator) -> tuple[Floats, Ints]:
    """Arrival times and rows of a window of the log, with `growth` times the requests in the same time.

    Playing the log faster would shorten its bursts until a queue hides them. Here they keep their length.
    """
    if growth <= 1:
        rows = window.start + np.flatnonzero(rng.random(len(window)) < growth)
        return time_s[rows], rows
    added = rng.integers(window.start, window.stop, round(len(window) * (growth - 1)))
    near = added + rng.uniform(-_NEIGHBOURS, _NEIGHBOURS, len(added))
    near = window.start + (near - window.start) % max(len(window) - 1, 1)
    own = np.arange(window.start, window.stop)
    arrival_s = np.concatenate([time_s[own], np.interp(near, own, time_s[own])])
    order = np.argsort(arrival_s)
    return arrival_s[order], np.concatenate([own, added])[order]


def _densest(time_s: Floats, rows: range, count: int) -> range:
    """The `count` consecutive ones among `rows` that arrive in the shortest time."""
    if count >= len(rows):
        return rows
    times = time_s[rows.start : rows.stop]
    start = rows.start + int(np.argmin(times[count - 1 :] - times[: len(times) - count + 1]))
    return range(start, start + count)


def _busiest(time_s: Floats, lengths: Lengths) -> dict[str, range]:
    """The period with the most requests, and the one with the most tokens if that is another."""
    ends = np.searchsorted(time_s, time_s + BUSY_S)
    start = int(np.argmax(ends - np.arange(len(time_s))))
    if ends[start] - start < BUSY_REQUESTS:
        return {"peak": _densest(time_s, range(len(time_s)), BUSY_REQUESTS)}
    periods = {"peak": range(start, ends[start])}
    before = _work_before(lengths)
    heavy = int(np.argmax(before[ends] - before[:-1]))
    if abs(time_s[heavy] - time_s[start]) > BUSY_S / 4:
        periods["heaviest"] = range(heavy, ends[heavy])
    return periods


def _work_before(lengths: Lengths) -> Floats:
    work = sum(tokens / max(tokens.mean(), 1) for tokens in (lengths.inputs, lengths.outputs))
    return np.concatenate([[0], np.cumsum(work)])


def _heaviest(periods: Periods, lengths: Lengths) -> tuple[dict[str, range], float]:
    """In a log of totals: the rows and the rate of a period with more tokens than the peak has at usual lengths."""
    time_s, peak_rps = lengths.demand.logged["time_s"].to_numpy(), lengths.demand.arrivals.peak_rps
    window_s, before = max(BUSY_S, periods.usual_s), _work_before(lengths)
    edges_s = np.arange(math.ceil(periods.duration_s / window_s) + 1) * window_s
    rows, rates = np.searchsorted(time_s, edges_s), np.diff(periods.before(edges_s)) / window_s
    enough = np.diff(rows) >= BUSY_REQUESTS * len(time_s) / max(periods.requests.sum(), len(time_s))
    work = enough * rates * np.diff(before[rows]) / np.maximum(np.diff(rows), 1)
    at = int(work.argmax())
    if work[at] <= 1.05 * peak_rps * before[-1] / len(time_s):
        return {}, 0.0
    return {"heaviest": range(rows[at], rows[at + 1])}, float(rates[at])


class _Drawn(NamedTuple):
    arrival_s: Floats
    weights: Floats
    gaps_s: Floats  # before each, among all the requests and not only those drawn


def _drawn(periods: Periods, scale: float, rng: np.random.Generator) -> _Drawn:
    """Requests at random within their periods. A busy period has only some of its own, and a quiet one all."""
    wanted = periods.requests * scale
    ordered = np.sort(wanted)
    most = np.max((_MOST_ARRIVALS - (ordered.cumsum() - ordered)) / np.arange(len(ordered), 0, -1))
    counts = np.floor(np.minimum(wanted, max(most, 2)) + rng.random(len(wanted))).astype(int)
    counts[wanted.argmax()] = max(counts[wanted.argmax()], 1)
    at = np.repeat(np.arange(len(counts)), counts)
    arrival_s = np.sort(periods.start_s[at] + rng.random(len(at)) * periods.length_s[at])
    weights = np.maximum(wanted / max(most, 2), 1)[at]
    # Of a gap, the parts that lie in thinned periods are shorter than they seem.
    after_s, before_s = arrival_s - periods.start_s[at], (periods.start_s + periods.length_s)[at] - arrival_s
    gaps_s, same = np.diff(arrival_s), np.diff(at) == 0
    thinned = 1 - 1 / weights
    seeming_s = np.where(same, gaps_s * thinned[1:], (before_s * thinned)[:-1] + (after_s * thinned)[1:])
    return _Drawn(arrival_s, weights, np.concatenate([[np.inf], gaps_s - seeming_s]))


def build_traffic(demand: Demand, own: Mapping[str, Demand] | None = None) -> Traffic:
    """`own` has the demand as each variant meets it."""
    study, arrivals, lengths = demand.study, demand.arrivals, Lengths(demand)
    busiest, heaviest_rps = _heaviest(arrivals.periods, lengths) if arrivals.periods else ({}, 0.0)
    return Traffic(
        arrivals.rate_rps,
        arrivals.peak_rps,
        arrivals.active_share,
        lengths,
        study.workload.scale,
        study.routing,
        study.seed,
        study.workload.bulk,
        arrivals.time_s,
        busiest if arrivals.time_s is None else _busiest(arrivals.time_s, lengths),
        {name: Lengths(each) for name, each in (own or {}).items() if each is not demand},
        arrivals.periods,
        heaviest_rps,
    )

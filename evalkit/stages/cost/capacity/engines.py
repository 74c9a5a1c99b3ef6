"""Models of one replica's speed, and the latencies that they give for a stream of requests."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from evalkit.core import scheduler
from evalkit.core.findings import Finding
from evalkit.core.prefix_tree import Prefixes
from evalkit.stages.cost.capacity.unevenness import Unevenness

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Counts = TypeVar("Counts", int, Floats)
Percentiles = dict[tuple[str, int], float]  # keyed as Slo.targets_ms is; NaN where a measure does not apply

MEASURES = ("ttft_ms", "tpot_ms", "latency_ms")
PERCENTILES = (50, 95, 99)
PREFILL_TERMS = (
    "step",
    "first_8_tokens",
    "first_32_tokens",
    "token",
    "prompt",
    "answer",
    "small_step_depth",
    "depth",
)


class RequestStream(NamedTuple):
    """The requests that one replica sees, in order of arrival."""

    arrival_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    counted: NDArray[np.bool_]  # the others only build up the queue
    # For an engine with the prompt cache, one or the other: what they share, or what it served when they were timed.
    prefixes: Prefixes | None = None
    cached_tokens: Ints | None = None

    def where(self, keep: NDArray[np.bool_] | Ints) -> "RequestStream":
        return RequestStream(
            self.arrival_s[keep],
            self.input_tokens[keep],
            self.output_tokens[keep],
            self.counted[keep],
            None if self.prefixes is None else self.prefixes.take(keep),
            None if self.cached_tokens is None else self.cached_tokens[keep],
        )


class ContextLimit(NamedTuple):
    """What a model does with a long request: a generator rejects it, and an encoder truncates it."""

    tokens: int = 2**40
    generates: bool = True
    input_tokens: int = 2**40  # a hosted API's limits, past which any kind of model rejects a request
    output_tokens: int = 2**40

    def serves(self, input_tokens: Ints, output_tokens: Ints) -> NDArray[np.bool_]:
        fits = (input_tokens + output_tokens <= self.tokens) | (not self.generates)
        return fits & (input_tokens <= self.input_tokens) & (output_tokens <= self.output_tokens)

    def served(self, stream: RequestStream) -> RequestStream:
        if self.generates:
            return stream.where(self.serves(stream.input_tokens, stream.output_tokens))
        return stream._replace(
            input_tokens=np.minimum(stream.input_tokens, self.tokens),
            output_tokens=np.zeros_like(stream.output_tokens),
        )


def prefill_terms(
    decode_seqs: Counts, prefill_seqs: Counts, prefill_tokens: Counts, depth: Counts
) -> tuple[Counts | int, ...]:
    """PREFILL_TERMS, of one step or of many. Running answers ride along in the same matrix products.

    A small step can pay several times as much for its depth, and the prompt cache leaves mostly such steps.
    """
    tokens = prefill_tokens + decode_seqs
    deep = np.maximum(depth - scheduler.SMALL_STEP * prefill_tokens, 0) * (tokens < scheduler.SMALL_STEP)
    return 1, np.minimum(tokens, 8), np.minimum(tokens, 32), tokens, prefill_seqs, decode_seqs, deep, depth


def prefill_rows(make_up: Floats) -> Floats:
    """A row of PREFILL_TERMS for each row of scheduler.MAKE_UP."""
    decode_seqs, _, *prefill = make_up.T
    return np.column_stack(np.broadcast_arrays(*prefill_terms(decode_seqs, *prefill)))


@dataclass(frozen=True, eq=False)
class StepEngine:
    """evalkit's own scheduler, with a cost in seconds for each step.

    Equal engines share their simulations, as those of a price list's many machines of one size do.
    """

    decode_s: Floats  # a step with no prompt in it, by the number of answers: 0 to `slots`
    decode_depth_s: float  # for each token of context that the answers attend to
    prefill_s: Floats  # a step with a prompt in it, for each of PREFILL_TERMS
    context: ContextLimit = ContextLimit()  # noqa: RUF009
    policy: int = scheduler.CONTINUOUS
    step_tokens: int = 2048
    batch_wait_s: float = 0.0
    # Where no count of tokens tells how long a request takes: the quantiles of their work, in percent of the
    # mean. The requests then take these in a random order.
    work_percent: Ints | None = None
    prompt_cache: bool = False
    unevenness: Unevenness | None = None

    @cached_property
    def _content(self) -> tuple[object, ...]:
        values = (getattr(self, each.name) for each in fields(self))
        return tuple(value.tobytes() if isinstance(value, np.ndarray) else value for value in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepEngine) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    @property
    def slots(self) -> int:
        return len(self.decode_s) - 1

    @property
    def writes_answers(self) -> bool:
        return bool(self.decode_s.any() or self.decode_depth_s)

    def slowed(self, factor: float) -> "StepEngine":
        return replace(
            self,
            decode_s=self.decode_s * factor,
            decode_depth_s=self.decode_depth_s * factor,
            prefill_s=self.prefill_s * factor,
        )

    def step_s(self, make_up: Floats) -> Floats:
        """The cost of each step, given as a row of scheduler.MAKE_UP."""
        decode_seqs, decode_depth, prefill_seqs, *_ = make_up.T
        with_prompt = prefill_rows(make_up) @ self.prefill_s
        without = np.interp(decode_seqs, np.arange(self.slots + 1), self.decode_s)
        return np.where(prefill_seqs > 0, with_prompt, without) + self.decode_depth_s * decode_depth

    def replay(self, stream: RequestStream) -> tuple[Floats, Floats]:
        return self._replay(stream)[:2]

    def cached_tokens(self, stream: RequestStream) -> Ints:
        """What its prompt cache serves of each request."""
        return self._replay(stream)[2]

    def _cache(self, stream: RequestStream) -> tuple[Ints, Ints, Ints]:
        """The last arguments of `replay_steps`."""
        cached = np.zeros(len(stream.arrival_s), np.int64)
        if self.prompt_cache and stream.cached_tokens is not None:
            cached += stream.cached_tokens
        elif self.prompt_cache and stream.prefixes:
            return cached, *stream.prefixes
        return cached, *Prefixes.none(0)

    def _replay(self, stream: RequestStream) -> tuple[Floats, Floats, Ints]:
        from evalkit.stages.cost.capacity.simulation import replay_steps

        settings = (int(self.policy), int(self.step_tokens), float(self.batch_wait_s))
        prefill_s = self.prefill_s
        if self.work_percent is not None:
            levels = np.random.default_rng(0).permutation(len(stream.arrival_s)) + 0.5
            work = self.work_percent[(levels / len(levels) * len(self.work_percent)).astype(int)]
            stream, prefill_s = stream._replace(input_tokens=work), prefill_s.copy()
            token, prompt = map(PREFILL_TERMS.index, ("token", "prompt"))
            prefill_s[token], prefill_s[prompt] = prefill_s[prompt] / self.work_percent.mean(), 0
        costs = (self.decode_s, float(self.decode_depth_s), prefill_s)
        return replay_steps(
            *stream[:3], scheduler.new_slots(self.slots), *settings, *costs, *self._cache(stream)
        )


@dataclass(frozen=True, eq=False)
class SweepEngine:
    """A server seen from outside: how long a request takes alone, and how requests share it."""

    pace: Floats  # seconds of lone work that it does in a second, by concurrency: 0 to `slots`, then a queue
    first_token_s: Floats  # fixed, for each input token, and for each later token where answers come whole
    token_s: float  # for each token after the first
    context: ContextLimit = ContextLimit()  # noqa: RUF009
    least_input_tokens: float = 0  # a shorter prompt than any that was timed is not trusted to be quicker
    unevenness: Unevenness | None = None

    @property
    def slots(self) -> int:
        return len(self.pace) - 1

    @property
    def writes_answers(self) -> bool:
        return bool(self.token_s or self.first_token_s[2])

    def slowed(self, factor: float) -> "SweepEngine":
        return replace(self, first_token_s=self.first_token_s * factor, token_s=self.token_s * factor)

    def alone_s(self, input_tokens: Ints, output_tokens: Ints) -> tuple[Floats, Floats]:
        """To the first token, and from there to the last."""
        later = np.maximum(output_tokens - 1, 0)
        fixed, for_input, for_output = self.first_token_s
        inputs = np.maximum(input_tokens, self.least_input_tokens)
        return fixed + for_input * inputs + for_output * later, self.token_s * later.astype(float)

    def replay(self, stream: RequestStream) -> tuple[Floats, Floats]:
        from evalkit.stages.cost.capacity.simulation import replay_shared

        return replay_shared(stream.arrival_s, *self.alone_s(*stream[1:3]), self.pace)


Engine = StepEngine | SweepEngine


class TimedSettings(BaseModel):
    """What a variant was timed with: its row of records/engines. A server leaves most of it unknown."""

    task: str | None = None  # None if it was not timed
    device: str | None = None
    policy: str = "continuous"
    slots: int = 0
    context: int = 0  # of each slot
    max_context: int = 0
    memory_context: int = 0  # the context that its peak memory was measured at
    step_tokens: int = 0
    batch_wait_s: float = 0.0
    prompt_cache: bool = False
    threads: int = 0  # for decode
    prefill_threads: int = 0
    natural: bool = False  # its timed answers were left to end by themselves
    reasons: bool = False  # before it answers


class Swept(NamedTuple):
    """The input and output tokens that a server was timed at."""

    longest: tuple[float, float]
    mean: tuple[float, float] | None  # in its concurrency sweep, if it had one


class Service(NamedTuple):
    """One replica's likely speed, and the two ends of its interval."""

    likely: Engine
    slow: Engine
    fast: Engine
    evidence: Literal["simulated", "estimated"]
    longest_tokens: float = np.inf  # the longest request that was timed
    notes: tuple[Finding, ...] = ()
    swept: Swept | None = None
    timed_requests: float = np.inf  # where only they can tell how slow the slowest are

    @property
    def engines(self) -> tuple[Engine, Engine, Engine]:
        return self.likely, self.slow, self.fast

    def with_prompt_cache(self) -> "Service":
        likely, slow, fast = (
            replace(engine, prompt_cache=True) if isinstance(engine, StepEngine) else engine
            for engine in self.engines
        )
        return self._replace(likely=likely, slow=slow, fast=fast)

    def slowed(self, factor: float) -> "Service":
        if factor == 1:
            return self
        likely, slow, fast = (engine.slowed(factor) for engine in self.engines)
        return self._replace(likely=likely, slow=slow, fast=fast)


def token_times_s(engine: Engine, stream: RequestStream) -> tuple[Floats, Floats]:
    """When each request gets its first token and its last. All must fit its context."""
    if not (uneven := engine.unevenness):
        return engine.replay(stream)
    first_s, done_s = engine.replay(stream._replace(arrival_s=uneven.to_steady(stream.arrival_s)))
    return uneven.to_real(first_s), uneven.to_real(done_s)


def latencies_ms(engine: Engine, stream: RequestStream) -> dict[str, Floats]:
    """Each of MEASURES for each counted request that the engine serves."""
    stream = engine.context.served(stream)
    return latencies_between(stream, *token_times_s(engine, stream))


def latencies_between(stream: RequestStream, first_s: Floats, done_s: Floats) -> dict[str, Floats]:
    later_tokens = np.where(stream.output_tokens > 1, stream.output_tokens - 1, np.nan)
    seconds = (first_s - stream.arrival_s, (done_s - first_s) / later_tokens, done_s - stream.arrival_s)
    return {name: 1000 * values[stream.counted] for name, values in zip(MEASURES, seconds, strict=True)}


def percentiles(latencies: dict[str, Floats]) -> Percentiles:
    """Each is the latency of an actual request, so a slow few are never averaged with the rest."""
    found = {}
    for measure, values in latencies.items():
        known = np.sort(values[~np.isnan(values)])
        for percent in PERCENTILES:
            rank = -(-len(known) * percent // 100) - 1
            found[measure, percent] = float(known[rank]) if len(known) else np.nan
    return found

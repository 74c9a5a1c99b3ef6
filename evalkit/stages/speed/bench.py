"""A loaded variant under a clock: it makes requests of the workload's sizes, and runs trials with them."""

import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.core.prefix_tree import OWN
from evalkit.runtimes.engine import Engine
from evalkit.runtimes.language import LanguageModel
from evalkit.runtimes.protocols import SILENT_TOKENS, Prompt, Request, Trial
from evalkit.runtimes.runtime import Build, LoadedModel
from evalkit.stages.speed import telemetry
from evalkit.stages.speed.load_profile import NONCE_WORDS, OwnRequests, Prompts, SharingPrompts
from evalkit.stages.speed.measurement import Plan, Result, RoundState

if TYPE_CHECKING:
    from evalkit.runtimes.endpoint.client import Endpoint
    from evalkit.runtimes.targets import Target

NO_ANSWER = (
    "It spent the whole token limit on reasoning, and gave no answer. Name a generate set as workload.prompts, "
    "so that its natural answers are timed, or count the reasoning in workload.output_tokens."
)
EMPTY_ANSWER = (
    "Its answer was empty. If that is for want of a real prompt, name a generate set as workload.prompts."
)
_REASONING_LIMIT = 4096  # tokens, where the set allows no more
_PICKS_APART = 167  # each round starts at another of the user's prompts
_SIZED_BY_US = ("cold_start", "probe", "concurrency_sweep")  # they measure the server, whatever it says


class Bench:
    def __init__(self, target: "Target", plan: Plan, state: RoundState, spawned_at: float) -> None:
        self.plan, self.state, self.spawned_at = plan, state, spawned_at
        self.deadline = spawned_at + state.left_s
        self.random = np.random.default_rng([plan.seed, state.round])  # the same sizes for every variant
        self._picks = itertools.count(state.round * _PICKS_APART)
        self.clock = target.runtime.clock
        self.local, self.encodes = not target.runtime.remote, not target.kind.decodes
        self.threads = state.threads or (plan.thread_counts[-1],) * 2
        self.gpus = 0
        self.model: LoadedModel | None = None
        self.server: Engine | Endpoint
        self.prompts: Prompts | OwnRequests
        self.usual_prefix = plan.profile.prefixes.usual() if plan.profile.prefixes else (0, 0)  # node, tokens
        self.figures: dict[str, float] = {}
        if isinstance(target, Build):
            self._load(target)
        else:
            self.server = target.load()
            self.prompts = Prompts(self._tokens_at_server, cached_elsewhere=True)

    def _load(self, build: Build) -> None:
        model_class, started = build.runtime.model_class(build.kind), self.clock.now_s()
        self.model = model = model_class(build, self.threads[1])
        model.set_threads(*self.threads)
        self.server = model.engine(self.plan.engine)
        self.gpus = build.gpus_per_replica * (build.device == "cuda")
        self.figures = {"process_start_s": started - self.spawned_at, "load_s": self.clock.now_s() - started}
        if build.kind.own_requests:
            assert self.plan.profile.prompts, "such a model's study always names them"
            self.prompts = OwnRequests(self.plan.profile.prompts, build.kind.counts_tokens, self._picks)
        elif prefixes := self.plan.profile.prefixes:
            self.prompts = SharingPrompts(lambda text: len(model.tokenize(text)), prefixes.tree)
        else:
            self.prompts = Prompts(lambda text: len(model.tokenize(text)), cached_elsewhere=False)

    def facts(self) -> dict[str, Any]:
        """What the model really ran with, or what a server's client has noticed."""
        if not isinstance(self.server, Engine):
            return {"notes": self.server.notes}
        assert self.model
        chat = self.model.chat.facts() if isinstance(self.model, LanguageModel) else {}
        return self.model.facts() | {
            "chat": chat,
            "policy": self.server.policy,
            "constrained": getattr(self.server.stepper, "constrained", False),
            "step_tokens": self.server.settings.step_tokens,
        }

    def _tokens_at_server(self, text: str) -> int:
        trial = self.server.serve([Request(text, 16, 1)], concurrency=1, send_s=1, limit_s=self.left_s())
        return next((timing.input_tokens for timing in trial.timings), 16)

    def left_s(self) -> float:
        return max(self.deadline - self.clock.now_s(), 1.0)

    def sized(
        self, sizes: Sequence[Sequence[int]] | np.ndarray, arrivals_s: Sequence[float] | np.ndarray = ()
    ) -> list[Request]:
        times = arrivals_s if len(arrivals_s) else np.zeros(len(sizes))
        return [
            self._sized(int(tokens), 0 if self.encodes else max(int(out), 1), float(at))
            for (tokens, out), at in zip(sizes, times, strict=True)
        ]

    def _sized(self, tokens: int, outputs: int, arrival_s: float) -> Request:
        """With the prompt cache, one that is long enough starts as the workload's usually do."""
        node, shared = self.usual_prefix
        if isinstance(self.prompts, SharingPrompts) and shared <= tokens:
            return Request(self.prompts.sharing(tokens, node, shared), tokens, outputs, arrival_s, shared)
        return Request(self.prompts.synthetic(tokens), tokens, outputs, arrival_s)

    def _warm_cache(self) -> None:
        """A server has the usual prefix in its slots all day. A trial is too short to pay for putting it there."""
        shared = self.usual_prefix[1]
        if isinstance(self.server, Engine) and 0 < shared < self.plan.engine.context:
            self.server.warm(self.server.tokenize(self._sized(shared, 1, 0).payload)[:shared])

    def of_rows(self, rows: np.ndarray, arrivals_s: Sequence[float] | np.ndarray = ()) -> list[Request]:
        """The requests of these rows of the load profile."""
        times = arrivals_s if len(arrivals_s) else np.zeros(len(rows))
        return [self._request(int(row), float(at)) for row, at in zip(rows, times, strict=True)]

    def _request(self, row: int, arrival_s: float) -> Request:
        tokens, outputs = map(int, self.plan.profile.sizes[row])
        limit = self._answer_limit(tokens) if self.state.natural else max(outputs, 1)
        if isinstance(self.prompts, SharingPrompts) and (prefixes := self.plan.profile.prefixes):
            node = prefixes.nodes[row]  # a set's few prompts would come again, and be served whole
            return Request(
                self.prompts.sharing(tokens, node), tokens, limit, arrival_s, int(prefixes.tree[node, OWN])
            )
        return Request(self._prompt(row, tokens), tokens, 0 if self.encodes else limit, arrival_s)

    def _answer_limit(self, input_tokens: int) -> int:
        assert self.plan.profile.prompts
        limit = max(self.plan.profile.prompts.answer_limit, _REASONING_LIMIT * self.state.reasons)
        return max(min(limit, self.plan.engine.context - input_tokens - 2 * NONCE_WORDS), 1)

    def _prompt(self, row: int, tokens: int) -> Prompt:
        """A server may end its answer to random words at once, so it gets the user's own, padded to length."""
        own = self.plan.profile.prompts
        if own and own.rows is not None:
            return self.prompts.own(own.texts[own.rows[row]])
        if own and not self.local and not self.encodes and (own.named or self.state.natural):
            pick = next(self._picks) % len(own.texts)
            lacking = tokens - round(own.tokens[pick] * self.state.tokens_per_planned)
            if self.state.natural or lacking >= 0:
                return self.prompts.own(own.texts[pick], lacking)
        return self.prompts.synthetic(tokens)

    def drawn(self, count: int, arrivals_s: Sequence[float] | np.ndarray = ()) -> list[Request]:
        """With `arrivals_s` long requests may bunch up, as they do in real traffic."""
        profile, most = self.plan.profile, self.plan.max_requests
        if len(arrivals_s) and not self.plan.metered:
            rows = self.random.integers(len(profile.population), size=most)
        else:
            rows = profile.spread_rows(most, self.random)
        return self.of_rows(rows[:count], arrivals_s)

    def most(self, seconds: float) -> int:
        """More requests than could be sent in the time, without making thousands that will not be."""
        known = max(self.state.capacities_rps, default=math.inf)
        tokens = max(float(self.plan.profile.population[:, 0].mean()), 1)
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
        if scenario != "cold_start" and any(request.shared_units for request in requests):
            self._warm_cache()
        before = telemetry.read(self.gpus)
        limit_s = min(send_s + grace_s, self.left_s())
        extra: dict[str, Any] = {}
        if not self.local and scenario not in _SIZED_BY_US:
            extra = {"natural": self.state.natural, "schema": self.plan.engine.schema}
        trial = self.server.serve(requests, concurrency=concurrency, send_s=send_s, limit_s=limit_s, **extra)
        if scenario not in _SIZED_BY_US:
            _hold_to_an_answer(trial, self.state.natural, self.plan.metered)
        own = {"threads": self.threads[1], "batch_size": self.plan.engine.slots} if self.local else {}
        named = {**own, **({"concurrency": concurrency} if concurrency else {}), **settings}
        planned = [request.input_units for request in requests[: len(trial.timings)]]
        use = telemetry.since(before, self.gpus) if self.clock.real else telemetry.UNDISTURBED
        return Result(scenario, named, trial, use, planned)

    def closed(
        self,
        scenario: str,
        concurrency: int,
        seconds: float,
        make: Callable[[int], list[Request]] | None = None,
        **settings: float,
    ) -> Result:
        """Sending stops early enough for the last wave of requests to end within the time."""
        wave_s = concurrency / (max(self.state.capacities_rps, default=0) or math.inf)
        requests = (make or self.drawn)(max(self.most(seconds), min(concurrency, self.plan.max_requests)))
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
            self.figures.setdefault("cold_start_s", self.clock.now_s() - self.spawned_at)
        self.figures |= {
            "first_request_s": durations_s[0],
            "warm_up_s": max(durations_s[0] - durations_s[1], 0),
        }
        self._warm_cache()

    def choose_answers(self) -> None:
        """Forced answers have the workload's lengths. But where a server bills whatever it says, or reasons
        before it says anything, only its natural answers show what a request takes."""
        state, own = self.state, self.plan.profile.prompts
        if self.local or self.encodes or not own or not (own.named or self.plan.natural != "never"):
            return
        for text, tokens in zip(own.texts[:3], own.tokens, strict=False):  # it may refuse the first
            request = Request(self.prompts.own(text), tokens + NONCE_WORDS, SILENT_TOKENS)
            timings = self.trial("probe", [request], 1, 1).trial.timings
            if timings and timings[0].status == "ok":
                state.tokens_per_planned = max(timings[0].input_tokens - NONCE_WORDS, 1) / tokens
                state.reasons = timings[0].reasoned
                break
        state.natural = self.plan.natural == "always" or (state.reasons and self.plan.natural != "never")


def _hold_to_an_answer(trial: Trial, natural: bool, metered: bool) -> None:
    """A small model may say nothing to random words now and then, which is no fault of one's own server."""
    strict = natural or metered or all(timing.empty for timing in trial.timings if timing.status == "ok")
    for timing in trial.timings:
        if not timing.answered:
            timing.status, timing.error = "failed", NO_ANSWER
        elif timing.empty and strict:
            timing.status, timing.error = "failed", EMPTY_ANSWER
    lengths = [timing.output_tokens for timing in trial.timings if timing.status == "ok"]
    for timing in trial.timings if natural else ():
        if timing.status != "ok" and timing.answered:  # its limit says nothing of its length
            timing.output_tokens = round(fmean(lengths or [0]))

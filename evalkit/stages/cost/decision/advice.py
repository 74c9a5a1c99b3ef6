"""What would make a candidate pass. Every setting is tried first, in the very words in which it is given."""

import contextlib
import math
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from evalkit.core.errors import InputError
from evalkit.core.findings import NOTHING, Finding, joined
from evalkit.core.units import parse_bytes, parse_duration_s, parse_fraction
from evalkit.run.decision import GATES
from evalkit.stages.cost.capacity.sizing import saturated_rps
from evalkit.stages.cost.decision import gates
from evalkit.stages.cost.decision.outcomes import Outcome, size_fleet
from evalkit.stages.cost.pricing.listings import offer_key
from evalkit.stages.cost.wording import advice as say
from evalkit.study import Study, build_study, parse_overrides

Settings = dict[str, str]  # by dotted key, as --set takes them


def _steps(unit: str, low: float, high: float) -> list[str]:
    """Every figure of two digits from `low` up to `high`."""
    figures = (round(digits * 10.0**power, 6) for power in range(-4, 4) for digits in range(10, 100))
    return [f"{figure:g}{unit}" for figure in figures if low <= figure < high]


_DURATIONS = [*_steps("ms", 0.1, 1000), *_steps("s", 1, 120), *_steps("min", 2, 120), *_steps("h", 2, 730)]
_FAR = 10  # times a target: so much is no way round a doubt that more timing would settle
_SHARES = _steps("%", 0.01, 100)
_SIZES = [*_steps("MB", 1, 1000), *_steps("GB", 1, 10_000)]


class WayToPass(NamedTuple):
    cure: Finding = NOTHING
    settings: str = ""  # `--set` words with which it passes; empty where no setting is enough


class _Remedy(NamedTuple):
    words: Finding
    settings: Settings
    priced: bool = True  # false where it stands for another machine or tariff, whose price is not known


_NO_REMEDY = _Remedy(NOTHING, {})


def _place(outcome: Outcome) -> str | None:
    return offer_key(outcome.study, outcome.candidate.offer.name)


def _with_settings(outcome: Outcome, changes: dict[str, Any]) -> Study:
    """Many candidates try the same. None of the changes is to an offer, so those are not validated again."""
    study, memo = outcome.study, outcome.workload.lengths.memo
    if (key := ("study", id(study), repr(changes))) not in memo:
        short = study.model_copy(update={"offers": study.offers[:1]})
        changed = build_study(short.dump(), changes).model_copy(update={"offers": study.offers})
        memo[key] = changed, study  # kept, so that its id is not given to another
    return memo[key][0]


def _changed(outcome: Outcome, settings: Settings) -> Outcome:
    """The outcome as `evalkit decide` would find it with these settings."""
    changes, place = parse_overrides([f"{key}={value}" for key, value in settings.items()]), _place(outcome)
    own = {key.rpartition(".")[2]: changes.pop(key) for key in settings if key.rpartition(".")[0] == place}
    study, candidate = _with_settings(outcome, changes), outcome.candidate
    if own:
        offer = type(candidate.offer).model_validate(candidate.offer.dump() | own)
        room = offer.gpu_memory_bytes if "gpu_memory" in own else offer.ram_bytes if "ram" in own else None
        memory = (
            candidate.memory._replace(available_bytes=room) if candidate.memory and room else candidate.memory
        )
        candidate = replace(candidate, offer=offer, memory=memory)
    verdicts, quality = outcome.verdicts, outcome.quality
    if loosened := tuple(f"{key}=" for key in settings if key.startswith("gates.")):
        met = verdicts["relax"].fillna("").astype(str).str.startswith(loosened)
        verdicts = verdicts.assign(verdict=verdicts["verdict"].mask(met, "pass"))
        quality = gates.quality(study, candidate, verdicts)
    job = study.workload.bulk
    workload = outcome.workload.with_job(job) if job and job != outcome.workload.bulk else outcome.workload
    return Outcome(study, candidate, workload, verdicts, quality)


def _objects(outcome: Outcome, gate: str) -> bool:
    """Whether something that is known speaks against it."""
    check = outcome.checks.get(gate, gates.PASS)
    return check.verdict != "pass" and not check.unmeasured


def _least(values: list[str], works: Callable[[str], bool]) -> str | None:
    place = bisect_left(values, True, key=works)
    return values[place] if place < len(values) else None


def _raised(outcome: Outcome, gate: str, key: str, values: list[str]) -> Settings:
    value = _least(values, lambda value: not _objects(_changed(outcome, {key: value}), gate))
    return {key: value} if value else {}


def _above(
    values: list[str], read: Callable[[str], float], least: float, most: float = math.inf
) -> list[str]:
    return [value for value in values if least < read(value) <= most]


def _raise(settings: Settings) -> _Remedy:
    return _Remedy(say.raise_limits(settings), settings)


def _most_replicas(outcome: Outcome) -> float:
    """A target that only an idle replica meets would pass with a fleet that nobody would buy."""
    candidate = outcome.candidate
    if not (outcome.fleet and candidate.service) or candidate.evidence == "estimated":
        return math.inf
    replica_rps = (
        candidate.offer.capacity_rps
        or saturated_rps(candidate.service.likely, outcome.traffic) * candidate.usable
    )
    fleet = size_fleet(outcome.study, candidate, outcome.traffic, replica_rps, None)
    return 2 * fleet.serving if fleet else math.inf


def _latency(outcome: Outcome) -> _Remedy:
    """Each target in turn is given the least value that works, while those still to come are out of the way."""
    most = _most_replicas(outcome)

    def works(settings: Settings) -> bool:
        tried = _changed(outcome, settings)
        if _objects(tried, "latency"):
            return False
        if (
            tried.candidate.evidence == "estimated"
        ):  # which has no objection while its fast end meets the target
            return not tried.fleet or tried.fleet.meets_target
        return not (tried.fleet and tried.fleet.serving > most)

    targets = {
        f"slo.{measure.removesuffix('_ms')}_p{percent}": ms / 1000
        for (measure, percent), ms in outcome.study.slo.targets_ms.items()
    }
    settings = dict.fromkeys(targets, _DURATIONS[-1])
    if not works(settings):
        return _NO_REMEDY
    for key, target_s in targets.items():
        others = {name: value for name, value in settings.items() if name != key}
        if works(others):
            settings = others
            continue
        values = _above(_DURATIONS, parse_duration_s, target_s)
        settings[key] = _least(values, lambda value: works(others | {key: value})) or settings[key]  # noqa: B023
    far_out = any(parse_duration_s(value) > _FAR * targets[key] for key, value in settings.items())
    return _NO_REMEDY if far_out and outcome.checks["latency"].verdict != "fail" else _raise(settings)


def _quality(outcome: Outcome) -> _Remedy:
    """The quality stage has tried each of these on its own row."""
    if not outcome.candidate.build:
        return _NO_REMEDY
    rows = gates.quality_rows(outcome.candidate, outcome.verdicts)
    pairs = (
        setting.split("=") for setting in rows.loc[rows["verdict"] != "pass", "relax"].dropna() if setting
    )
    loosest_last = sorted(
        pairs, key=lambda pair: parse_fraction(pair[1]) * (-1 if "at_least" in pair[0] else 1)
    )
    settings = dict(loosest_last)
    with contextlib.suppress(InputError):  # the verdicts may be of other gates than the study's
        if settings and not _objects(_changed(outcome, settings), "quality"):
            return _Remedy(say.loosen_gates(settings), settings)
    return _NO_REMEDY


def _errors(outcome: Outcome) -> _Remedy:
    shares = _above(_SHARES, parse_fraction, outcome.study.slo.error_rate)
    return _raise(_raised(outcome, "errors", "slo.error_rate", shares))


def _memory(outcome: Outcome) -> _Remedy:
    candidate, place = outcome.candidate, _place(outcome)
    if not (candidate.memory and candidate.build) or candidate.gpus_per_replica > 1:
        return _NO_REMEDY
    on_gpu = candidate.build.on_gpu if candidate.measured_here else candidate.offer.has_gpu
    sizes = _above(_SIZES, parse_bytes, candidate.memory.needed_bytes)[:1]
    settings = (
        _raised(outcome, "memory", f"{place}.{'gpu_memory' if on_gpu else 'ram'}", sizes) if place else {}
    )
    return _Remedy(say.more_memory("".join(sizes), on_gpu), settings, False)


def _availability(outcome: Outcome) -> _Remedy:
    if outcome.candidate.pricing.interruptible and not outcome.traffic.bulk:
        settings = {f"{place}.spot": "false"} if (place := _place(outcome)) else {}
        return _Remedy(say.no_spot(outcome.candidate.offer.name), settings, False)
    longer = _above(_DURATIONS, parse_duration_s, outcome.study.availability.recovery_s or 0)
    return _raise(_raised(outcome, "availability", "availability.recovery", longer))


def _capacity(outcome: Outcome) -> _Remedy:
    if not (job := outcome.traffic.bulk) or outcome.checks["capacity"].verdict != "fail":
        return _NO_REMEDY
    later = _above(_DURATIONS, parse_duration_s, 2 * outcome.candidate.cold_start_s.value, job.every_s)
    return _raise(_raised(outcome, "capacity", "workload.bulk.deadline", later[:1]))


_REMEDIES: dict[str, Callable[[Outcome], _Remedy]] = {
    "self_hosted_only": lambda _: _Remedy(say.ALLOW_HOSTED, {"self_hosted_only": "false"}),
    "quality": _quality,
    "errors": _errors,
    "memory": _memory,
    "latency": _latency,
    "availability": _availability,
    "capacity": _capacity,
}


def _remedies(outcome: Outcome) -> Iterator[tuple[Finding, _Remedy, Outcome]]:
    """For each gate that objects: the user's own way out, a setting, and the outcome with all so far."""
    for gate, remedy_for in _REMEDIES.items():
        for _ in range(2):  # a spot machine may also be slow to recover
            if not _objects(outcome, gate):
                break
            cure, remedy = outcome.checks[gate].cure, remedy_for(outcome)
            outcome = _changed(outcome, remedy.settings) if remedy.settings else outcome
            yield cure, remedy, outcome
            if not remedy.settings:
                break


def _on_trust(outcome: Outcome) -> Settings:
    unmeasured = [
        gate
        for gate, check in outcome.checks.items()
        if check.verdict != "pass" and check.unmeasured and gate in GATES
    ]
    if not (unmeasured and (place := _place(outcome))):
        return {}
    settings = {f"{place}.assume": f"[{', '.join([*outcome.candidate.offer.assume, *unmeasured])}]"}
    return settings if _changed(outcome, settings).verdict == "pass" else {}


def advise(outcome: Outcome) -> WayToPass:
    if outcome.verdict == "pass" or outcome.candidate.wrong_mode:
        return WayToPass()
    sentences, settings, priced, steps = list[Finding](), Settings(), True, list(_remedies(outcome))
    tried = steps[-1][2] if steps else outcome
    still_due = {check.cure for check in tried.checks.values() if check.verdict != "pass"}
    for cure, remedy, _ in steps:
        sentences.append(cure)
        if remedy.settings and not (cure and cure in still_due):  # or it would be no way round that cure
            sentences.append(say.advised(remedy.words, instead=bool(cure)))
            settings, priced = settings | remedy.settings, priced and remedy.priced
    if tried.verdict == "pass":
        sentences.append(say.then_passes(tried.replicas, tried.usd if priced else np.nan))
    else:
        sentences += [
            check.cure for check in tried.checks.values() if check.verdict != "pass" and check.unmeasured
        ]
        trust = _on_trust(tried)
        sentences += [say.assume(assumed, outcome.candidate.offer.name) for assumed in trust.values()]
        settings = settings | trust if trust else {}
    words = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    return WayToPass(joined(dict.fromkeys(sentences)), shlex.join(words))

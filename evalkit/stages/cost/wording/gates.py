"""Why a gate is not passed, and what the user would have to do about it."""

from evalkit.core.findings import Finding, wording
from evalkit.core.units import show_bytes, show_duration, show_number, show_share
from evalkit.stages.cost.wording.capacity import show_rate

Target = tuple[str, int]  # a measure and its percentile, as in Slo.targets_ms

MEASURE_NAMES = {"ttft_ms": "time to first token", "tpot_ms": "time per token", "latency_ms": "latency"}
_LENGTHS = {"input": "Inputs", "output": "Answers", "both": "Requests"}

AS_ENDPOINT = Finding("as_endpoint", "Measure it as an endpoint variant.")
RUN_THERE = Finding("run_there", "Run the study there.")
TIME_IT = Finding("time_it", "Run the speed stage.")
TIME_LONGER = Finding("time_longer", "Time it for longer, with a larger speed.budget.")
MEND = Finding("mend", "Mend that and run it again.")
SELF_HOSTED_ONLY = Finding("self_hosted_only", "It is a hosted API, and the study is self_hosted_only.")


@wording
def not_measured(subject: str) -> str:
    return f"{subject} has not been measured."


NO_TOKENS_TO_PRICE = Finding(
    "no_tokens_to_price", "It charges by the token, and nothing says how many these requests would count as."
)


@wording
def wrong_mode(mode: str, needed: list[str]) -> str:
    return f"Its mode is {mode}, and this work needs {' or '.join(needed)}."


@wording
def did_not_run(error: str) -> str:
    return f"It did not run: {error.rstrip('.')}."


# Quality

SCORE_IT = Finding("score_it", "Run the quality stage.")
MODEL_UNSCORED = not_measured("The quality of its model")


def unscored(variant: str) -> Finding:
    return not_measured(f"The quality of {variant}")


@wording
def bare_verdict(metric: str, set_name: str, verdict: str) -> str:
    return f"{metric} on {set_name}: {verdict}."


@wording
def scored_elsewhere(variant: str, machine: str, offer: str) -> str:
    return f"{variant} passed on {machine}, but was not scored on {offer}."


# Errors

FIND_ERRORS = Finding(
    "find_errors",
    "Find out why requests fail, from the errors in records/requests.parquet, and run it again.",
)
SHORTEN_OR_REPLACE = Finding(
    "shorten_or_replace", "Shorten the requests, or use a model or a server with a longer context."
)


@wording
def too_many_errors(
    too_long: float, context: int, failed: int, sent: int, limit: float, settled: bool, api_limits: str = ""
) -> str:
    room = api_limits or f"its context of {context:,} tokens"
    causes = [
        too_long and f"{show_share(too_long)} of requests are longer than {room}",
        failed and f"{failed:,} of {sent:,} timed requests failed",
    ]
    found = " and ".join(str(cause) for cause in causes if cause)
    return f"{found}, and slo.error_rate allows {show_share(limit)}{'' if settled else ': too few to tell'}."


@wording
def api_limits(tokens: dict[str, int]) -> str:
    return "its limit of " + " or ".join(f"{most:,} {side} tokens" for side, most in tokens.items())


@wording
def longer_context(tokens: int) -> str:
    return f"Run it with speed.context={tokens}."


# Memory


def _needs(needed_bytes: float, slots: int, context: int) -> str:
    room = f"{slots} x {context:,} tokens" if context > 1 else f"a batch of {slots}"
    return f"It needs {show_bytes(needed_bytes)} for {room}"


@wording
def too_large(needed_bytes: float, slots: int, context: int, room_bytes: float, estimated: bool) -> str:
    basis = " by estimate" if estimated else ""
    return f"{_needs(needed_bytes, slots, context)}{basis}, and has {show_bytes(room_bytes)}."


@wording
def spans_gpus(needed_bytes: float, slots: int, context: int, room_bytes: float) -> str:
    needs = _needs(needed_bytes, slots, context)
    return f"{needs}, so it would span GPUs of {show_bytes(room_bytes)} each. Give 'gpus_per_replica'."


@wording
def fewer_slots(slots: float, or_less_context: bool) -> str:
    other = " A lower speed.context needs less too, and rejects the longest requests."
    return f"It would fit in a run with speed.slots={slots}.{other if or_less_context else ''}"


# Latency

LATENCY_UNMEASURED = not_measured("Its latency")
AS_MEASURED = Finding("as_measured", "As measured")
NO_SENSIBLE_FLEET = Finding(
    "no_sensible_fleet", "An idle replica only just meets the target, and no fleet of a sensible size does."
)
TIME_WHEN_IDLE = Finding(
    "time_when_idle",
    "Time it again on an idle machine, in a new run folder, or with a lower max_utilization.",
)
FIND_STALLS = Finding("find_stalls", "Find out why some requests stall, or time it for longer to count them.")
STAY_UP = Finding("stay_up", "Keep it up for longer.")


def _named(target: Target) -> str:
    return f"p{target[1]} {MEASURE_NAMES[target[0]]}"


def show_ms(time_ms: float) -> str:
    return show_duration(time_ms / 1000)


def _against(target: Target, time_ms: float, target_ms: float) -> str:
    return f"{_named(target)} is {show_ms(time_ms)}, against a target of {show_ms(target_ms)}"


@wording
def when_idle(estimated: bool) -> str:
    return f"Even on an idle replica{', by estimate' if estimated else ''}"


@wording
def when_cold(share: float) -> str:
    return f"With {share:.1%} of requests waiting for a cold start"


@wording
def too_slow(when: Finding, over: list[tuple[Target, float, float]]) -> str:
    return f"{when}, {'; '.join(_against(*each) for each in over)}."


@wording
def missed_in_test(
    offered_rps: float, over: int, sent: int, target: Target, target_ms: float, unforeseen: bool
) -> str:
    load = f"At {show_rate(offered_rps)}" if offered_rps else "One at a time"
    missed = f"{over:,} of {sent:,} real requests missed the {show_ms(target_ms)} target for {_named(target)}"
    return f"{load}, {missed}{', which the simulation did not foresee' if unforeseen else ''}."


@wording
def stalled(stalls: int, answered: int, target: Target, target_ms: float) -> str:
    missed = f"missed the {show_ms(target_ms)} target for {_named(target)}"
    return f"{stalls:,} of {answered:,} real requests stalled and {missed}, which the simulation did not foresee."


@wording
def too_few_timed(target: Target) -> str:
    return f"Too few requests were timed for {_named(target)}."


@wording
def timed_too_close(target: Target, time_ms: float, target_ms: float) -> str:
    return f"Its {_against(target, time_ms, target_ms)}: too close to tell."


@wording
def idle_too_close(target: Target, time_ms: float, target_ms: float, fast_ms: float, slow_ms: float) -> str:
    if slow_ms > 100 * fast_ms:
        return f"On an idle replica, {_against(target, time_ms, target_ms)}, but its timings vary too much to tell."
    ends = f"{show_ms(fast_ms)} to {show_ms(slow_ms)}"
    return f"On an idle replica, {_against(target, time_ms, target_ms)}, but it may be {ends}."


@wording
def cold_too_close(share: float) -> str:
    return f"{when_cold(share)}, it is too close to the latency target to tell."


@wording
def cold_start_unknown(share: float) -> str:
    return f"{share:.1%} of requests wait for a cold start of unknown length."


@wording
def give_cold_start(offer: str) -> str:
    return f"Give {offer} a 'cold_start'."


# The lengths that were timed. A `side` is input, output or both.

NONE_FINISHED = Finding("none_finished", "None of the requests that show its speed was timed to its end.")
BENCH_AGAIN = Finding("bench_again", "Run llama-bench at these lengths.")
VLLM_BENCH_AGAIN = Finding("vllm_bench_again", "Run vllm bench serve at these lengths, with --save-detailed.")


@wording
def longer_than_timed(side: str, tokens: int, timed_tokens: float) -> str:
    return (
        f"{_LENGTHS[side]} run to {tokens:,} tokens, and the longest that was timed had {timed_tokens:,.0f}."
    )


@wording
def swept_at_other_lengths(side: str, tokens: float, swept_tokens: float) -> str:
    return f"{_LENGTHS[side]} have {tokens:,.0f} tokens on average, and it was put under load with {swept_tokens:,.0f}."


@wording
def timed_at_other_lengths(side: str, tokens: float, timed_tokens: float) -> str:
    return f"{_LENGTHS[side]} run to {tokens:,.0f} tokens, and it was timed at {timed_tokens:,.0f}."


@wording
def time_at_these_lengths(remote: bool) -> str:
    cure = "Run the speed stage at these lengths, with a speed.budget that has time for them."
    return f"{cure} If the server ends its answers early, name a set as workload.prompts." if remote else cure


# Availability

SPOT = Finding("spot", "A spot machine can be taken away at any time, so it serves only bulk jobs.")
API_UNMEASURED = not_measured("A hosted API's availability")
READ_TERMS = Finding("read_terms", "Read its service terms.")
NEVER_RECOVERED = Finding(
    "never_recovered", "It gave no answer between its crash and the end of the failover drill."
)
DRILL_AGAIN = Finding("drill_again", "Read its log under logs/, and run the drill again.")
COLD_START_UNMEASURED = not_measured("Its cold start")
GIVE_ITS_COLD_START = Finding("give_its_cold_start", "Give its 'cold_start'.")


@wording
def slow_recovery(recovery_s: float, target_s: float, settled: bool) -> str:
    found = f"It takes {show_duration(recovery_s)} to recover, against a target of {show_duration(target_s)}"
    return f"{found}{'' if settled else ': too close to tell'}."


# Capacity

SPEED_UNMEASURED = not_measured("Its speed")
ESTIMATED = Finding("estimated", "Its speed is only estimated.")
MEASURE_THERE = Finding("measure_there", "Measure it there.")
MEASURE_OR_DECLARE = Finding("measure_or_declare", "Measure it, or give the offer a 'capacity'.")
TOO_FEW_FIT = Finding("too_few_fit", "Too few requests fit its context to size it.")
SHORTEN = Finding("shorten", "Shorten the requests.")
NO_ANSWERS_TIMED = Finding(
    "no_answers_timed", "No answer of more than one token was timed. Measure it again with this workload."
)
SIZE_UNKNOWN = Finding("size_unknown", "The model's size is unknown, so no speed is projected.")
FITS_NO_DEVICE = Finding("fits_no_device", "It does not fit, so no speed is projected.")
NOT_PROJECTED = Finding(
    "not_projected",
    "Only llama.cpp and vLLM are projected onto GPUs. For vLLM, give the offer that 'engine'.",
)
NO_THREAD_SWEEP = Finding(
    "no_thread_sweep", "An estimate for another CPU needs the thread sweep of a run on a CPU (speed.sweeps)."
)


@wording
def gpu_unknown(gpu: str | None) -> str:
    return f"The speed of {gpu or 'its GPU'} is unknown. Give 'memory_bandwidth' and 'tflops'."


@wording
def benched_another_model(benched_parameters: float, parameters: float) -> str:
    theirs, ours = (show_number(count / 1e6) for count in (benched_parameters, parameters))
    return f"llama-bench timed a model of {theirs}M parameters, and this one has {ours}M."


@wording
def failed_in_bench(failed: int, sent: int) -> str:
    return f"In vllm bench serve, {failed:,} of {sent:,} requests failed, so its rates say nothing of yours."


@wording
def starts_too_late(start_s: float) -> str:
    return f"It takes {show_duration(start_s)} to start, which leaves no time before the deadline."


@wording
def overloaded(offered_rps: float, unfinished: int, sent: int) -> str:
    return f"At {show_rate(offered_rps)}, it left {unfinished:,} of {sent:,} real requests unanswered."


@wording
def time_with_more_room(has_fleet: bool) -> str:
    return f"Time it again, with a larger speed.budget{', or with a lower max_utilization' * has_fleet}."

"""What a reader should know of a model of speed, of the machine that was measured, and of a price."""

import datetime
import math

from evalkit.core.findings import Finding, wording
from evalkit.core.units import show_bytes, show_duration, show_number, show_share


def show_rate(rps: float) -> str:
    unit, seconds = next(
        (pair for pair in (("second", 1), ("minute", 60)) if rps * pair[1] >= 0.1), ("day", 86400)
    )
    return f"{show_number(rps * seconds)} requests a {unit}"


ONE_ROUND = Finding("one_round", "Speed was timed in one round, so its range leaves out slow drift.")
NO_CONCURRENCY_SWEEP = Finding(
    "no_concurrency_sweep",
    "With no concurrency sweep, it is sized for one request at a time. Set speed.sweeps.",
)


@wording
def slots_untimed(timed: int, slots: int) -> str:
    return f"At most {timed} of {slots} slots were timed together; more are taken to add nothing."


@wording
def concurrency_untimed(timed: int) -> str:
    return f"No more than {timed} requests were tried at once; more are taken to add nothing."


@wording
def timed_by_llama_bench(hardware: str) -> str:
    return f"Timed by llama-bench on {hardware}, one request at a time; batching may need fewer replicas."


@wording
def projected_to_cpu(vcpus: float) -> str:
    return f"Scaled along the thread sweep to {vcpus:g} vCPUs, each of which may be half a core."


@wording
def hardware_mismatch(
    listing: str,
    cores: tuple[int, float] | None,
    ram_bytes: tuple[int, int] | None,
    gpu: tuple[str | None, str | None] | None,
) -> str:
    """Each pair is what was measured and what is listed, where they differ."""
    pairs = []
    if cores:
        pairs.append([f"{cores[0]} cores", f"{cores[1]:g} vCPUs"])
    if ram_bytes:
        pairs.append([f"{show_bytes(ram_bytes[0])} of memory", show_bytes(ram_bytes[1])])
    if gpu:
        pairs.append([f"the GPU {name}" if name else "no GPU" for name in gpu])
    measured, listed = (" and ".join(side) for side in zip(*pairs, strict=True))
    return f"It was measured on a machine with {measured}, but is priced as {listing}, which has {listed}."


@wording
def run_on_the_offer(offer: str, threads: int | None = None) -> str:
    return f"Run the study on {offer} itself{f', or with speed.threads={threads}' if threads else ''}."


TOKEN_PRICE_MISSING = Finding(
    "token_price_missing", "Its cost is unknown: give both 'input_price' and 'output_price'."
)
AT_BATCH_PRICES = Finding(
    "at_batch_prices", "It is priced through its batch API, which may take 24 h to answer."
)
TOO_SOON_FOR_A_BATCH = Finding(
    "too_soon_for_a_batch", "Its lower batch prices need a deadline of 24 h or more."
)
POWER_LEFT_OUT = Finding("power_left_out", "Power is left out. Give 'watts' and 'energy_price'.")
LOST_WORK_UNPRICED = Finding(
    "lost_work_unpriced", "Work that is lost when a spot machine is taken away is not priced."
)


@wording
def with_request_fee(usd: float) -> str:
    return f"Its cost includes a fee of ${1000 * usd:g} for each 1,000 requests."


@wording
def waits_for_cold_start(share: float, cold_start_s: float) -> str:
    length = (
        show_duration(cold_start_s) if math.isfinite(cold_start_s) else "unknown length, which is not priced"
    )
    return f"{show_share(share)} of requests wait for a cold start of {length}."


AUTOSCALING_NEEDS_A_LOG = Finding(
    "autoscaling_needs_a_log",
    "Autoscaling is not priced, since that needs a log of requests, or of totals for 5 minutes or less.",
)


@wording
def follows_the_log(least: int, most: int, mean: float, aim_rps: float, start_s: float) -> str:
    return (
        f"It follows the log on {least:,} to {most:,} machines, {show_number(mean, 2)} on average. Have it aim at "
        f"{show_rate(aim_rps)} for each. Its latency is simulated with the {show_duration(start_s)} that one takes "
        "to start."
    )


@wording
def cannot_scale(start_s: float, too_late: bool) -> str:
    late = f"machines that take {show_duration(start_s)} to start come too late for the latency target"
    return f"Autoscaling saves nothing, since {late if too_late else 'its fewest machines carry the peak'}."


@wording
def at_higher_tier(share: float, above: int) -> str:
    return f"{show_share(share)} of requests have over {above:,} input tokens, and pay its prices for long prompts."


@wording
def stale_price(offer: str, date: datetime.date, days: int) -> str:
    return f"The price of {offer} is from {date}, {days} days ago. Check it."


@wording
def undated_price(offer: str) -> str:
    return f"The price of {offer} has no date. Check it."


NO_CACHED_PRICE = Finding(
    "no_cached_price",
    "The shared prefix is billed in full. If it has a cached rate, give it 'cached_input_price'.",
)
CACHE_DOES_NOT_PAY = Finding(
    "cache_does_not_pay",
    "The shared prefix is billed in full, since its prompt cache would not pay at this traffic.",
)


@wording
def at_cached_price(share: float) -> str:
    return f"About {share:.0%} of its input is billed at the cached rate, which some providers give only on request."


@wording
def prefix_too_short(least_tokens: int) -> str:
    return f"The shared prefix is billed in full, since it caches none of under {least_tokens:,} tokens."

"""One replica, replayed request by request. Importing this module imports numba.

numba keeps the compiled code until this file changes, so touch it after a change to the scheduler.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from evalkit.core import scheduler
from evalkit.core.scheduler import CHUNK, DEPTH, FREE, OUTPUT_LEFT

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_admit = njit(scheduler.admit, cache=True)
_batch_start_s = njit(scheduler.batch_start_s, cache=True)
_plan_step = njit(scheduler.plan_step, cache=True)
_advance = njit(scheduler.advance, cache=True)


@njit(cache=True)
def replay_steps(
    arrival_s: Floats,
    input_tokens: Ints,
    output_tokens: Ints,
    slots: Ints,
    policy: int,
    step_tokens: int,
    batch_wait_s: float,
    decode_s: Floats,
    decode_depth_s: float,
    prefill_s: Floats,
) -> tuple[Floats, Floats]:
    """When each request gets its first token and its last. The costs are those of `StepEngine`."""
    count = len(arrival_s)
    first_s, done_s = np.empty(count), np.empty(count)
    now_s = 0.0
    waiting = seated = 0  # the first request without a seat; how many have one
    while waiting < count or seated:
        idle = seated == 0
        oldest = waiting
        if idle:
            now_s = max(now_s, arrival_s[oldest])
        while True:
            while waiting < count and arrival_s[waiting] <= now_s:
                if _admit(slots, policy, waiting, input_tokens[waiting], output_tokens[waiting]) == FREE:
                    break
                waiting += 1
                seated += 1
            if not idle:
                break
            start_s = _batch_start_s(now_s, arrival_s[oldest], seated, len(slots), batch_wait_s)
            if start_s <= now_s:
                break
            now_s = min(start_s, arrival_s[waiting]) if waiting < count else start_s

        decode_seqs, decode_depth, prefill_seqs, prefill_tokens, prefill_depth = _plan_step(
            slots, policy, step_tokens
        )
        if prefill_seqs:
            tokens = prefill_tokens + decode_seqs
            terms = (1, min(tokens, 8), min(tokens, 32), tokens, prefill_seqs, decode_seqs, prefill_depth)
            now_s += decode_depth_s * decode_depth
            for term in range(len(terms)):
                now_s += prefill_s[term] * terms[term]
        else:
            # Until an answer ends or a request arrives, each step is the last one, a token deeper.
            step_s = decode_s[decode_seqs] + decode_depth_s * decode_depth
            next_s = arrival_s[waiting] if waiting < count and arrival_s[waiting] > now_s else np.inf
            shortest = 1 << 62
            for slot in range(len(slots)):
                if slots[slot, CHUNK]:
                    shortest = min(shortest, slots[slot, OUTPUT_LEFT])
            now_s += step_s
            skipped = 0
            while skipped < shortest - 1 and now_s < next_s:
                skipped += 1
                now_s += step_s + decode_depth_s * decode_seqs * skipped
            for slot in range(len(slots)):
                if slots[slot, CHUNK]:
                    slots[slot, DEPTH] += skipped
                    slots[slot, OUTPUT_LEFT] -= skipped

        for slot in range(len(slots)):
            if slots[slot, CHUNK]:
                request, first, last = _advance(slots, slot)
                if first:
                    first_s[request] = now_s
                if last:
                    done_s[request] = now_s
                    seated -= 1
    return first_s, done_s


@njit(cache=True)
def replay_shared(
    arrival_s: Floats, prompt_work: Floats, answer_work: Floats, work_per_s: Floats
) -> tuple[Floats, Floats]:
    """The same for a server seen only from outside: `n` seated requests share `work_per_s[n]` evenly."""
    count, slots = len(arrival_s), len(work_per_s) - 1
    first_s, done_s = np.full(count, np.nan), np.empty(count)
    requests, left = np.zeros(slots, np.int64), np.zeros(slots)
    now_s = 0.0
    waiting = seated = 0
    while waiting < count or seated:
        if not seated:
            now_s = max(now_s, arrival_s[waiting])
        while waiting < count and seated < slots and arrival_s[waiting] <= now_s:
            requests[seated], left[seated] = waiting, prompt_work[waiting]
            waiting += 1
            seated += 1
        pace = work_per_s[seated] / seated
        seat = np.argmin(left[:seated])
        work = left[seat]
        if waiting < count and seated < slots and arrival_s[waiting] < now_s + work / pace:
            left[:seated] -= (arrival_s[waiting] - now_s) * pace
            now_s = arrival_s[waiting]
            continue
        left[:seated] -= work
        now_s += work / pace
        request = requests[seat]
        if np.isnan(first_s[request]):
            first_s[request], left[seat] = now_s, answer_work[request]
        else:
            done_s[request] = now_s
            seated -= 1
            requests[seat], left[seat] = requests[seated], left[seated]
    return first_s, done_s

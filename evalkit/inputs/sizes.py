"""The room that a workload's requests need. `check`, timing and pricing must agree on it."""

import math

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_LEAST_REQUESTS = 100  # in a shorter log, one request is too large a share to turn away
_ONE_IN = 1000
_BULK_OF_THE_TOKENS = 2 / 3


def context_for(tokens: int) -> int:
    """A slot's context for requests of up to `tokens`, with a little to spare for special tokens."""
    return 256 * math.ceil((tokens + 8) / 256)


def slot_context(lengths: list[int], limit: int) -> int:
    """The context for all the `lengths` that a model with this `limit` can take."""
    return min(limit, context_for(max((tokens for tokens in lengths if tokens <= limit), default=limit)))


def without_outliers(tokens: Ints, error_rate: float) -> Ints:
    """Every slot has room for the longest request, so a stray giant would set the memory and the price.

    At most one request in a thousand is left out (one, in a shorter log), only if it is over twice the
    context that all the others need, and only as many as the `error_rate` allows.
    """
    if len(tokens) < _LEAST_REQUESTS:
        return tokens
    place = -1 - min(max(1, len(tokens) // _ONE_IN), math.floor(error_rate * len(tokens)))
    return tokens[tokens <= 2 * context_for(int(np.partition(tokens, place)[place]))]


def long_request(tokens: Ints, percent: float) -> int:
    """The length that has to be timed: it covers `percent` of the requests, and most of their tokens."""
    ordered = np.sort(tokens)
    by_count = math.ceil(len(ordered) * percent / 100) - 1
    by_work = np.searchsorted(ordered.cumsum(), _BULK_OF_THE_TOKENS * ordered.sum())
    return int(ordered[max(by_count, by_work)])

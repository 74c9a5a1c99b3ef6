"""The sizes of a log's requests, and the context that they need. Speed and cost must agree on it."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evalkit.study.workload import Workload

Ints = NDArray[np.int64]

_LEAST_REQUESTS = 100  # in a shorter log, one request is too large a share to turn away
_ONE_IN = 1000


def logged_sizes(log: pd.DataFrame, workload: Workload) -> Ints:
    """Rows of input and output tokens. A missing count is the log's mean, or else the workload's figure."""
    sizes = log[["input_tokens", "output_tokens"]]
    fallback = pd.Series([workload.input_tokens, workload.output_tokens], sizes.columns)
    return sizes.fillna(sizes.mean().fillna(fallback)).round().to_numpy(np.int64)


def context_for(tokens: int) -> int:
    """A slot's context for requests of up to `tokens`, with a little to spare for special tokens."""
    return 256 * math.ceil((tokens + 8) / 256)


def without_outliers(tokens: Ints) -> Ints:
    """Every slot has room for the longest request, so a stray giant would set the memory and the price.

    At most one request in a thousand is left out (one, in a shorter log), and only if it is over twice the
    context that all the others need.
    """
    if len(tokens) < _LEAST_REQUESTS:
        return tokens
    place = -1 - max(1, len(tokens) // _ONE_IN)
    return tokens[tokens <= 2 * context_for(int(np.partition(tokens, place)[place]))]

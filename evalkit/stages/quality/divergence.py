"""Log-likelihood and KL divergence over the whole vocabulary."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.core import host
from evalkit.runtimes.protocols import Floats

_TILE_ROWS = 2  # few enough to stay in the CPU's cache over all the passes


class Measures(NamedTuple):
    """For each position."""

    nll: NDArray[np.float64]
    kl: NDArray[np.float64]
    same_top: NDArray[np.bool_]


def measure(logits: Floats, targets: NDArray[np.int64], reference: Floats | None = None) -> Measures:
    """Overwrites both arrays of logits."""
    count = len(logits)
    result = Measures(np.empty(count), np.full(count, np.nan), np.zeros(count, bool))

    def tiles(starts: range) -> None:
        scratch = np.empty((_TILE_ROWS, logits.shape[1]), np.float32)
        for start in starts:
            rows = slice(start, start + _TILE_ROWS)
            own, weights = logits[rows], scratch[: len(logits[rows])]
            top, log_total = _shift(own, weights)
            result.nll[rows] = log_total - own[np.arange(len(own)), targets[rows]]
            if reference is not None:
                theirs = reference[rows]
                their_top, their_log_total = _shift(theirs, weights)
                gap = _weighted_gap(weights, theirs, own) / np.exp(their_log_total)
                result.kl[rows] = np.maximum(gap + log_total - their_log_total, 0)
                result.same_top[rows] = top == their_top

    threads = host.default_threads()
    lanes = [range(lane * _TILE_ROWS, count, threads * _TILE_ROWS) for lane in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(tiles, lanes))
    return result


def _weighted_gap(weights: Floats, theirs: Floats, own: Floats) -> Floats:
    """A token that the reference rules out adds nothing, also where its logit is minus infinity."""
    with np.errstate(invalid="ignore"):
        gaps = np.subtract(theirs, own, out=theirs)
        total = np.vecdot(weights, gaps)
        return np.vecdot(weights, np.where(weights == 0, 0, gaps)) if np.isnan(total).any() else total


def _shift(logits: Floats, weights: Floats) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Move each row's peak to zero and fill `weights`; return the peak's place and the log of their sum."""
    top = logits.argmax(axis=1)
    logits -= logits[np.arange(len(logits)), top][:, None]
    return top, np.log(np.exp(logits, out=weights).sum(axis=1).astype(float))

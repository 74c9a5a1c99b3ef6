"""A text set's windows, cut once for each tokenizer."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.core.errors import InputError
from evalkit.core.files import cached_file, digest
from evalkit.inputs.items import ReferenceSet
from evalkit.inputs.sets import scoring_order
from evalkit.runtimes import worker
from evalkit.runtimes.runtime import TokenizerFile

CHARACTERS_PER_TOKEN = 4  # for an endpoint, whose tokenizer is not at hand


class Windows(NamedTuple):
    numbers: list[int]  # in scoring order, after `limit`
    tokens: NDArray[np.int32]  # of all the text's windows
    bytes: NDArray[np.int64]


def token_windows(data: ReferenceSet, seed: int, tokenizer: TokenizerFile) -> Windows:
    def cut(target: Path) -> None:
        arguments = {"text": data.text, "window": data.spec.window}
        worker.call(
            "evalkit.stages.quality.tasks:cut_windows", tokenizer_file=tokenizer, target=target, **arguments
        )

    with np.load(
        cached_file("tokens", f"{digest(tokenizer.key, data.text, data.spec.window)}.npz", cut)
    ) as saved:
        tokens, sizes = saved["tokens"], saved["bytes"]
    return Windows(_order(len(tokens), data, seed), tokens, sizes)


def span_count(data: ReferenceSet) -> int:
    return len(data.text) // (data.spec.window * CHARACTERS_PER_TOKEN // 2) // 2


def character_spans(data: ReferenceSet, seed: int) -> dict[int, tuple[str, str]]:
    """Windows of about the same length, as (context, scored text), each cut at a space."""
    half = data.spec.window * CHARACTERS_PER_TOKEN // 2
    starts = range(0, len(data.text) + 1, half)
    cuts = [start + max(data.text[start : start + half // 2].find(" "), 0) for start in starts]
    return {
        number: (
            data.text[cuts[2 * number] : cuts[2 * number + 1]],
            data.text[cuts[2 * number + 1] : cuts[2 * number + 2]],
        )
        for number in _order(span_count(data), data, seed)
    }


def _order(count: int, data: ReferenceSet, seed: int) -> list[int]:
    if not count:
        raise InputError(
            f"{data.spec.path}: the text is shorter than one window of {data.spec.window} tokens. "
            f"Give set '{data.spec.name}' more text or a smaller 'window'."
        )
    return scoring_order(count, data.spec, seed)

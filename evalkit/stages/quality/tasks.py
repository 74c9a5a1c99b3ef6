"""Workers' tasks: cutting a text into windows, and turning inputs into raw results."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from evalkit.core import host
from evalkit.core.errors import StageError
from evalkit.runtimes.protocols import Question
from evalkit.runtimes.runtime import Build, TokenizerFile
from evalkit.stages.quality.divergence import measure
from evalkit.stages.quality.states import ReferenceStates

if TYPE_CHECKING:
    from evalkit.runtimes.targets import Target

Row = dict[str, Any]


class Batch(NamedTuple):
    method: str  # of _Methods
    options: dict[str, Any]
    inputs: list[Any]


class Unavailable(NamedTuple):
    reason: str


def cut_windows(tokenizer_file: TokenizerFile, text: str, window: int, target: Path) -> None:
    """As llama-perplexity cuts them. Saves the tokens, and the bytes that each window's scored half covers."""
    tokenizer = tokenizer_file.load()
    tokens = np.array(([] if tokenizer.bos is None else [tokenizer.bos]) + tokenizer.encode(text), np.int32)
    windows = tokens[: len(tokens) // window * window].reshape(-1, window)
    if tokenizer.bos is not None:
        windows[:, 0] = tokenizer.bos
    first = window // 2 + 1
    lead = max(first - 8, 1)  # decoded with what precedes, since a token's leading space depends on that
    sizes = [
        len(tokenizer.decode(row[lead:]).encode()) - len(tokenizer.decode(row[lead:first]).encode())
        for row in windows.tolist()
    ]
    with target.open("wb") as file:
        np.savez(file, tokens=windows, bytes=np.array(sizes, np.int64))


def score(target: "Target", batches: list[Batch]) -> Iterator[list[Row] | Unavailable | list[str]]:
    """Yields each batch's rows, and last the runtime's notes."""
    model: Any = target.load(host.default_threads())
    methods = _Methods(model)
    refused: dict[str, Unavailable] = {}
    doubted = set() if isinstance(target, Build) else {"spans", "choices"}  # until the server has done one
    for batch in batches:
        try:
            yield refused.get(batch.method) or getattr(methods, batch.method)(batch.inputs, **batch.options)
            doubted.discard(batch.method)
        except StageError as error:
            if batch.method not in doubted:
                raise
            yield refused.setdefault(batch.method, Unavailable(str(error)))
    yield getattr(model, "notes", [])


class _Methods:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._states: ReferenceStates | None = None

    def windows(
        self, inputs: list[tuple[list[int], str]], states: Path | None, is_reference: bool
    ) -> list[Row]:
        """Each input is a window and its name. `states` is the reference's folder, where it is compared."""
        if states and self._states is None:
            self._states = ReferenceStates(states)
        kept = self._states if states else None
        return [self._window(tokens, name, kept, is_reference) for tokens, name in inputs]

    def _window(
        self, tokens: list[int], name: str, states: ReferenceStates | None, is_reference: bool
    ) -> Row:
        first = len(tokens) // 2
        targets, parts, done = np.array(tokens[first + 1 :]), [], 0
        compared = None if is_reference else states
        with (
            states.writing(name, len(targets), Path(self.model.build.path))
            if states and is_reference
            else nullcontext()
        ) as keep:
            # The last token is evaluated too, unused: whole batches take llama.cpp's faster kernels.
            for block in self.model.logits(tokens, first, hidden=keep is not None):
                rows = slice(done, done := min(done + len(block.values), len(targets)))
                if keep:
                    keep(block)
                theirs = compared.logits(name, rows) if compared else None
                parts.append(measure(block.values[: rows.stop - rows.start], targets[rows], theirs))
        nll, kl, same_top = map(np.concatenate, zip(*parts, strict=True))
        row: Row = {"tokens": len(targets), "nll": float(nll.sum())}
        return row | ({"kl": kl.astype(np.float32), "same_top": int(same_top.sum())} if compared else {})

    def spans(self, inputs: list[tuple[str, str]]) -> list[Row]:
        scores = [self.model.score_text(context, text) for context, text in inputs]
        return [{"tokens": len(values), "nll": -float(values.sum(dtype=float))} for values in scores]

    def choices(self, inputs: list[tuple[Any, list[str]]]) -> list[Row]:
        scores = self.model.score_choices([Question(*entry) for entry in inputs])
        return [{"logprobs": one.values, "truncated": bool(one.truncated.any())} for one in scores]

    def answers(self, inputs: list[Any], max_tokens: int, stop: list[str]) -> list[Row]:
        return [answer._asdict() for answer in self.model.generate(inputs, max_tokens, stop)]

    def vectors(self, inputs: list[str], role: str) -> list[Row]:
        """An embedding model's vectors, or a classifier's scores."""
        encoded = self.model.embed(inputs, role)
        return [{"vector": row, "truncated": bool(cut)} for row, cut in zip(*encoded, strict=True)]

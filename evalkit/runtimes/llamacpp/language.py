"""A language model on llama.cpp."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from evalkit.core import scheduler
from evalkit.runtimes.build import Build
from evalkit.runtimes.engine import Chunk, EngineSettings
from evalkit.runtimes.language import LanguageModel
from evalkit.runtimes.llamacpp.graph import Node, watcher
from evalkit.runtimes.llamacpp.native import MICRO_BATCH, Context, Model, Row
from evalkit.runtimes.llamacpp.tokenizer import LlamaTokenizer
from evalkit.runtimes.packing import BLOCK, PACK_SEQUENCES, Pack
from evalkit.runtimes.protocols import Floats, Logits


class LlamaLanguageModel(LanguageModel):
    def __init__(self, build: Build, threads: int) -> None:
        self.build = build
        self._model = Model(build, threads)
        self.tokenizer = LlamaTokenizer(self._model.handle)
        self._context: Context | None = None
        self._opened_with: dict[str, Any] = {}
        self._hidden: list[Floats] = []
        self._hidden_watcher = watcher(lambda node: node.name == b"result_norm", self._keep_hidden)

    def _keep_hidden(self, node: Node) -> None:
        if node.ne[1]:
            self._hidden.append(node.values()[0, 0])

    def _open(self, tokens: int, **settings: Any) -> Context:
        """An empty context. Only one is open at a time, so that memory is bounded by the largest."""
        if self._context is None or settings != self._opened_with or tokens > self._context.tokens:
            self._context = None
            self._context = Context(self._model, tokens=tokens, **settings)
            self._opened_with = settings
        self._context.forget()
        return self._context

    @staticmethod
    def _blocks(context: Context, rows: list[Row]) -> Iterator[Floats]:
        """Evaluate the rows in batches, each with no more than BLOCK outputs."""
        start = outputs = 0
        for end, row in enumerate(rows, 1):
            outputs += row[3]
            if outputs == BLOCK or end - start == MICRO_BATCH or end == len(rows):
                context.decode(rows[start:end])
                if outputs:
                    yield context.logits(outputs)
                start, outputs = end, 0

    def logits(self, tokens: Sequence[int], first: int, hidden: bool = False) -> Iterator[Logits]:
        watch = {"cb_eval": self._hidden_watcher} if hidden else {}
        context = self._open(max(len(tokens), MICRO_BATCH), sequences=1, batch=MICRO_BATCH, **watch)
        rows: list[Row] = [
            (token, position, (0,), position >= first) for position, token in enumerate(tokens)
        ]
        self._hidden.clear()
        for block in self._blocks(context, rows):
            states = np.concatenate(self._hidden) if self._hidden else None
            self._hidden.clear()
            yield Logits(block, states if states is not None and len(states) == len(block) else None)

    def pack_logits(self, pack: Pack) -> Iterator[tuple[int, Floats]]:
        tokens = max(len(pack.tokens), 2 * MICRO_BATCH)
        context = self._open(tokens, sequences=PACK_SEQUENCES, batch=MICRO_BATCH, swa_full=True)
        wanted = [node in pack.targets for node in range(len(pack.tokens))]
        rows: list[Row] = list(zip(pack.tokens, pack.positions, pack.members, wanted, strict=True))
        logits = (row for block in self._blocks(context, rows) for row in block)
        return zip(sorted(pack.targets), logits, strict=True)

    def stepper(self, settings: EngineSettings) -> "LlamaStepper":
        slots, tokens = settings.slots, settings.slots * settings.context
        return LlamaStepper(
            self._open(tokens, sequences=slots, batch=settings.step_tokens, n_outputs_max=slots)
        )

    def set_threads(self, prefill: int, decode: int) -> None:
        self._model.threads = (prefill, decode)
        if self._context:
            self._context.set_threads()

    def facts(self) -> dict[str, Any]:
        return self._model.facts()


class LlamaStepper:
    policy = scheduler.CONTINUOUS

    def __init__(self, context: Context) -> None:
        self._context = context

    def step(self, chunks: Sequence[Chunk]) -> list[int]:
        rows: list[Row] = []
        wanted = 0
        for slot, tokens, depth, wants_token in chunks:
            last = depth + len(tokens) - 1 if wants_token else -1
            for position, token in enumerate(tokens, depth):
                rows.append((token, position, (slot,), position == last))
            wanted += wants_token
        self._context.decode(rows)
        return list(self._context.logits(wanted).argmax(axis=1).tolist()) if wanted else []

    def release(self, slot: int) -> None:
        self._context.forget(slot)

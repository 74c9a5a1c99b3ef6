"""A language model on transformers.

Every result is copied to the CPU before it is returned, which waits for the device, so timers around
these calls see the whole work.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evalkit.core import scheduler
from evalkit.runtimes.build import Build
from evalkit.runtimes.engine import Chunk, EngineSettings
from evalkit.runtimes.language import LanguageModel
from evalkit.runtimes.packing import BLOCK, Candidate, Pack, packs
from evalkit.runtimes.protocols import Floats, Logits
from evalkit.runtimes.torch.loading import facts, left_padded, load_model
from evalkit.runtimes.torch.tokenizer import TorchTokenizer


def _array(tensor: Any) -> Floats:
    return np.asarray(tensor.float().cpu().numpy())


class TorchLanguageModel(LanguageModel):
    def __init__(self, build: Build, threads: int) -> None:
        self.build = build
        self._model = load_model(build, threads)
        self.tokenizer = TorchTokenizer(Path(build.path), build.trust_remote_code)

    def _ids(self, values: Sequence[int]) -> Any:
        return torch.tensor([list(values)], device=self._model.device)

    def logits(self, tokens: Sequence[int], first: int, hidden: bool = False) -> Iterator[Logits]:
        states: list[Any] = []
        head = self._model.get_output_embeddings()
        cache, done = None, 0
        with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0])):
            for start in range(first, len(tokens), BLOCK):
                end = min(start + BLOCK, len(tokens))
                output = self._model(
                    self._ids(tokens[done:end]),
                    past_key_values=cache,
                    use_cache=True,
                    logits_to_keep=end - start,
                )
                cache, done = output.past_key_values, end
                state = _array(states.pop()[start - end :]) if states else None
                yield Logits(_array(output.logits[0, start - end :]), state if hidden else None)

    def pack_logits(self, pack: Pack) -> Iterator[tuple[int, Floats]]:
        window = getattr(self._model.config.get_text_config(), "sliding_window", None) or np.inf
        if self._takes_trees and max(pack.positions) < window and len(pack.targets) <= BLOCK:
            return self._as_tree(pack)
        return self._one_by_one(pack)

    def _as_tree(self, pack: Pack) -> Iterator[tuple[int, Floats]]:
        sees = torch.zeros((len(pack.tokens),) * 2, dtype=torch.bool)
        for path in map(torch.tensor, pack.paths):
            sees[path[:, None], path] = True
        dtype, nodes = self._model.dtype, sorted(pack.targets)
        mask = torch.where(sees.tril(), 0.0, torch.finfo(dtype).min).to(self._model.device, dtype)
        output = self._model(
            self._ids(pack.tokens),
            attention_mask=mask[None, None],
            position_ids=self._ids(pack.positions),
            logits_to_keep=self._ids(nodes)[0],
            use_cache=False,
        )
        return zip(nodes, _array(output.logits[0]), strict=True)

    def _one_by_one(self, pack: Pack) -> Iterator[tuple[int, Floats]]:
        pending = set(pack.targets)
        for path in pack.paths:
            first = next((place for place, node in enumerate(path) if node in pending), len(path))
            blocks = self.logits([pack.tokens[node] for node in path], first)
            for node, row in zip(
                path[first:], (row for block in blocks for row in block.values), strict=True
            ):
                if node in pending:
                    pending.remove(node)
                    yield node, row

    @cached_property
    def _takes_trees(self) -> bool:
        """Recurrent layers and ALiBi ignore a mask or positions, so try a small tree before trusting one."""
        words = self.tokenizer.encode(
            "The old harbour was quiet, and nobody came to meet the last boat that night."
        )
        (pack,) = packs([Candidate(words, 3), Candidate(words[:3] + words[:2:-1], 3)])
        try:
            tree = dict(self._as_tree(pack))
        except (TypeError, ValueError, RuntimeError, IndexError):
            return False
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        return all(
            np.std(tree[node] - row) <= tolerance * np.std(row) for node, row in self._one_by_one(pack)
        )

    def stepper(self, settings: EngineSettings) -> "TorchStepper":
        return TorchStepper(self._model)

    def set_threads(self, prefill: int, decode: int) -> None:
        torch.set_num_threads(decode)

    def facts(self) -> dict[str, Any]:
        return facts(self._model)


class TorchStepper:
    """A padded batch that starts together. Finished rows leave it, so they cost nothing more."""

    policy = scheduler.PADDED

    def __init__(self, model: Any) -> None:
        self._model = model
        self._rows: list[int] = []  # the slot of each row
        self._cache: Any = None
        self._mask: Any = None

    def step(self, chunks: Sequence[Chunk]) -> list[int]:
        slots = [chunk.slot for chunk in chunks]
        ids, mask = left_padded([chunk.tokens for chunk in chunks], self._model.device)
        if chunks[0].depth == 0:
            self._cache, self._mask = None, mask
        else:
            if slots != self._rows:
                kept = torch.tensor([self._rows.index(slot) for slot in slots], device=ids.device)
                self._cache.reorder_cache(kept)
                self._mask = self._mask[kept]
            self._mask = torch.cat([self._mask, mask], dim=1)
        output = self._model(
            ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._rows, self._cache = slots, output.past_key_values
        return list(output.logits[:, -1].argmax(dim=-1).tolist())

    def release(self, slot: int) -> None:
        """The row is dropped at the next step, and the cache with the next batch."""

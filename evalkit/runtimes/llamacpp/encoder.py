"""An embedding model or classifier on llama.cpp."""

from collections.abc import Sequence
from typing import Any

import llama_cpp as lib
import numpy as np

from evalkit.core import scheduler
from evalkit.core.errors import StageError
from evalkit.runtimes.build import Build
from evalkit.runtimes.encoder import Encoder
from evalkit.runtimes.llamacpp.native import Context, Model
from evalkit.runtimes.llamacpp.tokenizer import LlamaTokenizer
from evalkit.runtimes.protocols import Floats

_POOLING = {
    "mean": lib.LLAMA_POOLING_TYPE_MEAN,
    "cls": lib.LLAMA_POOLING_TYPE_CLS,
    "lasttoken": lib.LLAMA_POOLING_TYPE_LAST,
}


class LlamaEncoder(Encoder):
    policy = scheduler.PACKED

    def __init__(self, build: Build, threads: int, **context_settings: Any) -> None:
        super().__init__(build)
        classifies = build.task == "classify"
        if not classifies and self.settings.pooling not in _POOLING:
            raise StageError(
                f"llama.cpp has no {self.settings.pooling} pooling. Use a transformers precision."
            )
        self._model = Model(build, threads)
        handle = self._model.handle
        self.tokenizer = LlamaTokenizer(handle)
        self._width = lib.llama_model_n_cls_out(handle) if classifies else lib.llama_model_n_embd_out(handle)
        self._context = Context(
            self._model,
            tokens=self.batch_tokens,
            sequences=lib.llama_max_parallel_sequences(),
            batch=self.batch_tokens,
            n_ubatch=self.batch_tokens,  # attention that looks both ways cannot be split
            embeddings=True,
            pooling_type=lib.LLAMA_POOLING_TYPE_RANK if classifies else _POOLING[self.settings.pooling],
            **context_settings,
        )

    def forward(self, inputs: Sequence[Sequence[int]]) -> Floats:
        self._context.forget()
        self._context.decode(
            [
                (token, position, (sequence,), True)
                for sequence, tokens in enumerate(inputs)
                for position, token in enumerate(tokens)
            ]
        )
        outputs = (lib.llama_get_embeddings_seq(self._context.handle, index) for index in range(len(inputs)))
        return np.stack([np.ctypeslib.as_array(output, (self._width,)) for output in outputs])

    def set_threads(self, prefill: int, decode: int) -> None:
        self._model.threads = (prefill, prefill)
        self._context.set_threads()

    def facts(self) -> dict[str, Any]:
        return self._model.facts()

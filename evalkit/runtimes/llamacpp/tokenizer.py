"""A GGUF file's own tokenizer and chat template."""

import ctypes
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import llama_cpp as lib
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from evalkit.core.messages import Message


class LlamaTokenizer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._vocab = lib.llama_model_get_vocab(model)
        self.bos = lib.llama_vocab_bos(self._vocab) if lib.llama_vocab_get_add_bos(self._vocab) else None
        self.eos = lib.llama_vocab_eos(self._vocab)
        self._buffer = ctypes.create_string_buffer(256)
        # SentencePiece puts a space before every text, which is no part of it.
        self._added = b" " if b"".join(map(self._piece, self.encode("a"))).startswith(b" ") else b""

    def encode(self, text: str, *, wrap: bool = False, markup: bool = False) -> list[int]:
        content = text.encode(errors="replace")
        size = len(content) + 8
        while True:  # a negative count is the size that is needed
            tokens = (lib.llama_token * size)()
            count = lib.llama_tokenize(self._vocab, content, len(content), tokens, size, wrap, markup)
            if count >= 0:
                return list(tokens[:count])
            size = -count

    def decode(self, tokens: Sequence[int]) -> str:
        """Piece by piece, as llama-server does. For many vocabularies llama_detokenize makes `a != b` `a!= b`."""
        return b"".join(map(self._piece, tokens)).removeprefix(self._added).decode(errors="replace")

    def _piece(self, token: int) -> bytes:
        while (
            size := lib.llama_token_to_piece(self._vocab, token, self._buffer, len(self._buffer), 0, False)
        ) < 0:
            self._buffer = ctypes.create_string_buffer(-size)
        return self._buffer.raw[:size]

    def ends_answer(self, token: int) -> bool:
        return bool(lib.llama_vocab_is_eog(self._vocab, token))

    def chat(self, messages: Sequence[Message]) -> str | None:
        return self._formatter(messages=list(messages)).prompt if self._formatter else None

    @cached_property
    def _formatter(self) -> Any:
        if not (template := lib.llama_model_chat_template(self._model, None)):
            return None
        bos, eos = (
            lib.llama_vocab_get_text(self._vocab, token).decode() if token >= 0 else ""
            for token in (lib.llama_vocab_bos(self._vocab), self.eos)
        )
        return Jinja2ChatFormatter(template.decode(), eos_token=eos, bos_token=bos)

"""Text to tokens, by the same rules on every runtime."""

from collections.abc import Sequence
from typing import Protocol

from evalkit.core.messages import Message, plain_text
from evalkit.runtimes.protocols import Prompt


class Tokenizer(Protocol):
    bos: int | None  # None where the model does not start its inputs with one
    eos: int

    def encode(self, text: str, *, wrap: bool = False, markup: bool = False) -> list[int]:
        """`wrap` adds the model's opening and closing tokens. With `markup`, `<s>` and its like are tokens."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text as it was written, with no spaces tidied away, and without control tokens."""

    def ends_answer(self, token: int) -> bool: ...

    def chat(self, messages: Sequence[Message]) -> str | None:
        """The conversation up to the assistant's turn; None where the model has no chat template."""


def prompt_tokens(tokenizer: Tokenizer, prompt: Prompt, continuation: str = "") -> list[int]:
    """With exactly one BOS where the model has one, whether or not the chat template writes it."""
    text = None if isinstance(prompt, str) else tokenizer.chat(prompt)
    if text is None:
        tokens = tokenizer.encode(plain_text(prompt) + continuation)
    else:  # an answer starts its turn without the space that follows a plain prompt
        tokens = tokenizer.encode(text + continuation.removeprefix(" "), markup=True)
    if tokenizer.bos is not None and tokens[:1] != [tokenizer.bos]:
        return [tokenizer.bos, *tokens]
    return tokens or [tokenizer.eos]


def keep_end(tokenizer: Tokenizer, tokens: list[int], drop: int) -> list[int]:
    """Drop the oldest tokens, but not the BOS."""
    kept = int(tokenizer.bos is not None)
    return tokens[:kept] + tokens[kept + max(drop, 0) :]

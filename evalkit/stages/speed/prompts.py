"""Prompts of a chosen length that no cache has seen."""

import random
from collections.abc import Callable, Sequence

from evalkit.runtimes.protocols import Prompt

# Each is one token after a space, in every English tokenizer that we know.
WORDS = (  # noqa: SIM905
    "the of and to in is you that it he was for on are as with his they at be this have from or one had by "
    "word but not what all were we when your can said there use an each which she do how their if will up "
    "other about out many then them these so some her would make like him into time has look two more write "
    "go see number no way could people my than first water been call who oil its now find long down day did "
    "get come made may part over new sound take only little work know place year live me back give most very"
).split()
NONCE_WORDS = 4


class Prompts:
    """The words are not seeded: a server must not remember them from an earlier run either."""

    def __init__(self, count_tokens: Callable[[str], int], cached_elsewhere: bool) -> None:
        self._cached_elsewhere = cached_elsewhere
        self._random = random.Random()
        self._words = list(WORDS)
        self._overhead = 0  # tokens that every prompt gets, such as BOS or a chat template
        if cached_elsewhere:
            self._overhead = max(count_tokens(self.synthetic(16)) - 16, 0)
        else:
            self._overhead = count_tokens("the") - 1
            base = count_tokens("the")
            self._words = [word for word in WORDS if count_tokens(f"the {word}") == base + 1] or self._words

    def synthetic(self, tokens: int) -> str:
        """It opens with a word that is one token without a space before it, too."""
        count = max(tokens - self._overhead, 1)
        if self._cached_elsewhere:
            return " ".join(self._random.choices(self._words, k=max(count, NONCE_WORDS)))
        return " ".join(["the", *self._random.choices(self._words, k=count - 1)])

    def own(self, prompt: Prompt, padding: int = 0) -> Prompt:
        """A user's prompt, `padding` tokens longer. The engine forgets each request, but a server needs a new
        start to do so."""
        if not self._cached_elsewhere:
            return prompt
        nonce = " ".join(self._random.choices(self._words, k=max(padding, NONCE_WORDS))) + "\n"
        if isinstance(prompt, str):
            return nonce + prompt
        first, *rest = prompt
        messages: Sequence[dict[str, str]] = [{**first, "content": nonce + first["content"]}, *rest]
        return messages

"""The dimensions of a model, which decide its size, memory and speed."""

from dataclasses import dataclass, replace
from typing import Any

from evalkit.models.kinds import ModelKind, model_kind

UNLIMITED = 2**40  # the context of a model that takes a request of any size


@dataclass(frozen=True)
class Shape:
    task: str  # the name of its kind
    parameters: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    feed_forward: int
    vocabulary: int
    context: int  # the longest input that the model takes
    encoder_layers: int = 0  # of an encoder-decoder; the sizes above are then its decoder's
    # What a sequence keeps, in values over all layers. By default every layer keeps every token.
    kv_values: int | None = None  # for each token
    window_kv_values: int = 0  # of those, what llama.cpp keeps only for the last `window` tokens
    window: int = 0
    state_values: int = 0  # of recurrent layers, whatever the sequence's length
    expert_parameters: int = 0  # of `parameters`, in a mixture of experts
    active_share: float = 1.0  # of those, what one token passes through

    @classmethod
    def opaque(cls, kind: ModelKind, **known: int) -> "Shape":
        """Of a model that is no stack of attention layers. A request is one unit of its `context`."""
        sizes = dict.fromkeys(
            ("parameters", "hidden", "heads", "kv_heads", "head_dim", "feed_forward", "vocabulary"), 0
        )
        fields: dict[str, Any] = sizes | {"layers": 1, "context": 1} | known
        return cls(kind.name, **fields)

    @property
    def kind(self) -> ModelKind:
        return model_kind(self.task)

    def matches(self, other: "Shape") -> bool:
        """Whether the two could be one model in different files."""
        return (self.task, self.layers, self.hidden, self.heads, self.vocabulary) == (
            other.task, other.layers, other.hidden, other.heads, other.vocabulary,
        )  # fmt: skip

    def parameters_read(self, tokens: float) -> float:
        """By one step of so many tokens, if each picks its experts at random."""
        return self.parameters - self.expert_parameters * (1 - self.active_share) ** tokens

    def kv_cache_bytes(self, tokens: int, bits: float, window_tokens: int | None = None) -> int:
        """Give `window_tokens` where the sliding-window layers have room for no more than that."""
        each = 2 * self.layers * self.kv_heads * self.head_dim if self.kv_values is None else self.kv_values
        values = each * tokens - self.window_kv_values * max(0, tokens - (window_tokens or tokens))
        return round(values * bits / 8) if self.kind.decodes else 0

    def served(self, prompt_cache: bool) -> "Shape":
        """With the prompt cache, the sliding-window layers keep every token too."""
        return replace(self, window_kv_values=0) if prompt_cache else self

    def state_bytes(self, sequences: int) -> int:
        """Recurrent states are kept in fp32."""
        return 4 * self.state_values * sequences if self.kind.decodes else 0

    def activation_bytes(self, tokens: int, value_bytes: int = 4) -> int:
        """While one step evaluates so many tokens."""
        return tokens * value_bytes * (3 * self.feed_forward + 6 * self.hidden)

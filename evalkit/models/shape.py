"""The dimensions of a model, which decide its size, memory and speed."""

from dataclasses import dataclass

from evalkit.models.kinds import ModelKind, model_kind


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

    @property
    def kind(self) -> ModelKind:
        return model_kind(self.task)

    def matches(self, other: "Shape") -> bool:
        """Whether the two could be one model in different files."""
        return (self.task, self.layers, self.hidden, self.heads, self.vocabulary) == (
            other.task, other.layers, other.hidden, other.heads, other.vocabulary,
        )  # fmt: skip

    def kv_cache_bytes(self, tokens: int, bits: float) -> int:
        values = 2 * self.layers * self.kv_heads * self.head_dim * tokens
        return round(values * bits / 8) if self.kind.decodes else 0

    def activation_bytes(self, tokens: int, value_bytes: int = 4) -> int:
        """While one step evaluates so many tokens."""
        return tokens * value_bytes * (3 * self.feed_forward + 6 * self.hidden)

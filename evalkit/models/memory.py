"""How much memory a variant takes when it serves, known before it is loaded."""

from typing import NamedTuple

from evalkit.models.shape import Shape

_KV_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}
# An idle worker, with its runtime imported, as measured on Linux with CPU builds.
_PROCESS_BYTES = {"llama.cpp": 58e6, "transformers": 400e6}
_BYTES_PER_VOCABULARY_ENTRY = {"llama.cpp": 300, "transformers": 1000}
_MICRO_BATCH = 512


class MemoryEstimate(NamedTuple):
    weights_bytes: int
    kv_cache_bytes: int
    workspace_bytes: int
    # While a checkpoint is converted to another type, its file is resident too. That counts in a measured
    # peak, but it is not needed: a system that is short of memory takes it back.
    mapped_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_cache_bytes + self.workspace_bytes

    @property
    def peak_bytes(self) -> int:
        return self.total_bytes + self.mapped_bytes


def estimate_memory(
    shape: Shape,
    *,
    runtime: str,
    precision: str,
    context: int,
    slots: int,
    kv_cache: str = "f16",
    weights_bytes: int | None = None,
) -> MemoryEstimate:
    """The peak with `slots` requests of `context` tokens each. Give `weights_bytes` once it is known."""
    weights = weights_bytes or shape.weights_bytes(precision)
    tokens, value_bytes, kv_bits = context * slots, 4, _KV_BITS[kv_cache]
    if runtime == "llama.cpp":
        # An encoder takes each input whole.
        tokens = min(tokens, _MICRO_BATCH if shape.task == "generate" else max(_MICRO_BATCH, context))
    else:  # it evaluates a whole batch of prompts at once, and caches in the type that it computes in
        value_bytes = 2 if precision in ("bf16", "fp16") else 4
        kv_bits = 8 * value_bytes
    cached_values = 2 * shape.layers * shape.kv_heads * shape.head_dim * context * slots
    kv_bytes = round(cached_values * kv_bits / 8) if shape.task == "generate" else 0
    activations = tokens * value_bytes * (3 * shape.feed_forward + 6 * shape.hidden)
    fixed = _PROCESS_BYTES[runtime] + shape.vocabulary * (_BYTES_PER_VOCABULARY_ENTRY[runtime] + 4 * slots)
    mapped = 0
    if runtime == "llama.cpp" and shape.task != "generate":
        activations += 4 * shape.heads * tokens**2  # attention over the whole pack
    elif runtime == "transformers" and precision != ("bf16" if shape.task == "generate" else "fp32"):
        # Language models are mostly published in bf16, and encoders in fp32. Serving comes after loading.
        mapped = max(0, shape.parameters * (2 if shape.task == "generate" else 4) - kv_bytes - activations)
    return MemoryEstimate(weights, kv_bytes, round(fixed + activations), mapped)

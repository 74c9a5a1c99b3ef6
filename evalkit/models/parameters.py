"""How many weights a config.json describes, and how many of them are experts that a token may pass by.

Norms, biases and routers are left out, and a recurrent layer counts as one of attention.
"""

from dataclasses import replace
from typing import Any

from evalkit.models.shape import Shape

_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "activation", "mlp_hidden_act")
_GATED_GELU = ("gemma", "recurrent_gemma", "modernbert")


def first_given(config: dict[str, Any], *keys: str, default: int = 0) -> int:
    """Of a setting that differs by layer, the largest."""
    value = next((config[key] for key in keys if config.get(key)), default)
    return int(max(value) if isinstance(value, list) else value)


def _matrices(config: dict[str, Any]) -> int:
    """In a feed-forward block: three where it has a gate."""
    family = str(config.get("model_type"))
    activation = next((str(config[key]) for key in _ACTIVATIONS if config.get(key)), "")
    gated = activation.startswith(("silu", "swi")) or config.get("is_gated_act")
    return 3 if gated or family.startswith(_GATED_GELU) or not (activation or family == "bloom") else 2


def _attention(shape: Shape, config: dict[str, Any]) -> int:
    if not (rank := first_given(config, "kv_lora_rank")):
        return 2 * shape.hidden * shape.head_dim * (shape.heads + shape.kv_heads)
    plain, rotary, value = (first_given(config, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    queries, query_rank = shape.heads * (plain + rotary), first_given(config, "q_lora_rank")
    query = query_rank * (shape.hidden + queries) if query_rank else shape.hidden * queries
    return query + shape.hidden * (rank + rotary + shape.heads * value) + rank * shape.heads * (plain + value)


def _layers_with_experts(shape: Shape, config: dict[str, Any]) -> int:
    for key, word in (("mlp_layer_types", "sparse"), ("layer_types", "moe")):
        if word in (config.get(key) or ()):
            return int(config[key].count(word))
    if config.get("moe_layers"):
        return len(config["moe_layers"])
    dense = first_given(config, "first_k_dense_replace", "num_dense_layers") + len(
        config.get("mlp_only_layers") or ()
    )
    period = first_given(config, "decoder_sparse_step", "expert_layer_period", default=1)
    return max(shape.layers - dense, 0) // period


def with_parameters(shape: Shape, config: dict[str, Any], counted: int | None) -> Shape:
    """`counted` is their number in the weights' own files, where that is known."""
    width = _matrices(config) * shape.hidden
    experts = first_given(config, "num_local_experts", "num_experts", "n_routed_experts")
    sparse = _layers_with_experts(shape, config) if experts > 1 else 0
    expert = first_given(config, "moe_intermediate_size", default=shape.feed_forward)
    shared = first_given(
        config, "n_shared_experts", default=str(config.get("model_type")).startswith("llama4")
    )
    shared = first_given(config, "shared_expert_intermediate_size", default=shared * expert)
    dense = first_given(config, "intermediate_size_mlp", default=shape.feed_forward)
    layers, routed = shape.layers + shape.encoder_layers, sparse * experts * expert * width
    untied = shape.kind.decodes and config.get("tie_word_embeddings") is False
    total = counted or (
        (layers + shape.layers * bool(shape.encoder_layers)) * _attention(shape, config)
        + width * ((layers - sparse) * dense + sparse * shared)
        + routed
        + shape.vocabulary * shape.hidden * (1 + untied)
    )
    if not routed:
        return replace(shape, parameters=total)
    active = first_given(config, "num_experts_per_tok", "experts_per_token", "top_k_experts", default=experts)
    return replace(
        shape, parameters=total, expert_parameters=min(routed, total), active_share=min(active / experts, 1)
    )

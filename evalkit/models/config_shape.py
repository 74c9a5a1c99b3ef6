"""The kind and dimensions of a model, from its config.json."""

from dataclasses import replace
from functools import partial
from typing import Any

from evalkit.core.errors import InputError
from evalkit.models.kinds import CLASSIFIER, EMBEDDER, GENERATOR, ModelKind
from evalkit.models.parameters import first_given, with_parameters
from evalkit.models.shape import Shape

_FEED_FORWARD = ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", "d_ff", "decoder_ffn_dim")
_RECURRENT = {"linear_attention", "conv", "mamba"}
_NO_POSITIONS = 2**20  # the context that llama.cpp's converter gives such a model
# For others that have a window, such as Mistral and Phi-3, it keeps every token all the same.
_WINDOWED_BY_LLAMA_CPP = ("gemma2", "gemma3", "gemma4", "gpt_oss", "cohere2", "olmo3", "exaone4", "exaone_moe",
                          "llama4", "afmoe")  # fmt: skip


def _config_kind(model: str, config: dict[str, Any], sentence_transformer: bool) -> ModelKind:
    architecture = (config.get("architectures") or [""])[0]
    if config.get("is_encoder_decoder"):
        writes = architecture.endswith(("ForConditionalGeneration", "MTModel", "LMHeadModel"))
        if writes and config.get("generates", bool(config.get("auto_map"))):
            return GENERATOR
    else:
        if architecture.endswith("ForSequenceClassification"):
            return CLASSIFIER
        if sentence_transformer:
            return EMBEDDER
        writes = architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        if writes and (config.get("generates", True) or config.get("auto_map")):
            return GENERATOR
        if architecture.endswith(("Model", "ForMaskedLM")) and "vocab_size" in config:
            return EMBEDDER
    raise InputError(
        f"model: {model} is a {architecture or config.get('model_type')}. evalkit measures language "
        "models, text embedding models and text classifiers."
    )


def config_shape(
    model: str, config: dict[str, Any], sentence_transformer: bool, parameters: int | None
) -> Shape:
    kind = _config_kind(model, config, sentence_transformer)

    def first(*keys: str, default: int | None = None) -> int:
        if (value := first_given(config, *keys, default=default or 0)) <= 0:
            raise InputError(f"model: the config.json of {model} does not give {keys[0]}.")
        return value

    hidden = first("hidden_size", "n_embd", "dim", "d_model")
    listed = len(config.get("layer_types") or ()) or None
    layers, encoder_layers = (
        first("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=listed),
        0,
    )
    if config.get("is_encoder_decoder"):
        layers, encoder_layers = first("num_decoder_layers", "decoder_layers", default=layers), layers
    heads = first("num_attention_heads", "n_head", "n_heads", default=1)
    kv_heads = first("num_key_value_heads", "num_kv_heads", default=heads)
    head_dim = first("head_dim", default=max(hidden // heads, 1))
    feed_forward = first(*_FEED_FORWARD, default=4 * hidden)
    vocabulary = first("vocab_size")
    context = first("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", default=2048)
    if encoder_layers:  # the input and the answer each have positions of their own; T5's have no end
        context = 2 * first("max_position_embeddings", default=2048)
    elif config.get("layer_types") and set(config["layer_types"]) <= _RECURRENT:
        context = first("max_position_embeddings", default=_NO_POSITIONS)
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        context -= 2  # their positions start after the padding index
    sizes = layers, hidden, heads, kv_heads, head_dim, feed_forward, vocabulary, context, encoder_layers
    shape = with_parameters(Shape(kind.name, 0, *sizes), config, parameters)
    return _with_cache(shape, config) if kind.decodes else shape


def _with_cache(shape: Shape, config: dict[str, Any]) -> Shape:
    """A type of layer that is unknown here is taken to keep every token."""
    family = str(config.get("model_type"))
    if family == "rwkv":
        return replace(shape, kv_values=0, state_values=5 * shape.hidden * shape.layers)
    types = config.get("layer_types") or ["full_attention"] * shape.layers
    sharing = config.get("kv_sharing_modes") or [None] * len(types)
    overrides = {int(layer): own for layer, own in (config.get("per_layer_config") or {}).items()}
    kv = windowed = states = 0
    for layer, kind in enumerate(types):
        if kind in _RECURRENT or kind.startswith("hybrid"):
            states += _state_values(config, shape.hidden)
        if kind in (*_RECURRENT, "mlp", "moe") or sharing[layer] == "reuse":
            continue
        own = overrides.get(layer, {})
        values = 2 * own.get("num_key_value_heads", shape.kv_heads) * own.get("head_dim", shape.head_dim)
        if config.get("kv_lora_rank"):  # latent attention
            values = config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)
        kv += values
        windowed += values if kind in ("sliding_attention", "chunked_attention") else 0
    shape = replace(shape, kv_values=kv, state_values=states)
    window = config.get("sliding_window") or config.get("attention_chunk_size")
    if window and windowed and family.startswith(_WINDOWED_BY_LLAMA_CPP):
        return replace(shape, window=window, window_kv_values=windowed)
    return shape


def _state_values(config: dict[str, Any], hidden: int) -> int:
    """Of one recurrent layer: the last inputs of its convolution, and its state."""
    first = partial(first_given, config)
    if taps := first("conv_L_cache"):  # LFM2
        return (taps - 1) * hidden
    if heads := first("linear_num_value_heads"):  # Gated DeltaNet, as in Qwen3.5
        inner, state = heads * first("linear_value_head_dim"), first("linear_key_head_dim")
        groups, taps = first("linear_num_key_heads"), first("linear_conv_kernel_dim")
    else:  # Mamba
        by_heads = first("mamba_num_heads") * first("mamba_head_dim")
        inner = first("mamba_d_ssm", default=by_heads or first("mamba_expand", "expand") * hidden)
        state = first("mamba_d_state", "ssm_state_size", "state_size")
        groups, taps = (
            first("mamba_n_groups", "mamba_ngroups", "n_groups"),
            first("mamba_d_conv", "conv_kernel"),
        )
    return max(taps - 1, 0) * (inner + 2 * groups * state) + inner * state

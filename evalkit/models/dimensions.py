"""A model's job and shape, from a checkpoint's config or a GGUF's header."""

from typing import Any

from evalkit.core.errors import InputError
from evalkit.models.gguf_file import Header
from evalkit.models.shape import Shape
from evalkit.study import Task

_RANK_POOLING = 4


def _task(model: str, config: dict[str, Any], sentence_transformer: bool) -> Task:
    architecture = (config.get("architectures") or [""])[0]
    if not config.get("is_encoder_decoder"):
        if architecture.endswith("ForSequenceClassification"):
            return "classify"
        if sentence_transformer:
            return "embed"
        if architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            return "generate"
        if architecture.endswith(("Model", "ForMaskedLM")) and "vocab_size" in config:
            return "embed"
    raise InputError(
        f"model: {model} is a {architecture or config.get('model_type')}. evalkit measures decoder-only language "
        "models, text embedding models and text classifiers."
    )


def config_shape(
    model: str, config: dict[str, Any], sentence_transformer: bool, parameters: int | None
) -> Shape:
    task = _task(model, config, sentence_transformer)

    def first(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if value is None:
            raise InputError(f"model: the config.json of {model} does not give {keys[0]}.")
        return int(max(value) if isinstance(value, list) else value)

    hidden = first("hidden_size", "n_embd", "dim", "d_model")
    layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads = first("num_attention_heads", "n_head", "n_heads", default=1)
    kv_heads = first("num_key_value_heads", "num_kv_heads", default=heads)
    head_dim = first("head_dim", default=hidden // heads)
    feed_forward = first("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", default=4 * hidden)
    vocabulary = first("vocab_size")
    context = first("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", default=2048)
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        context -= 2  # their positions start after the padding index
    block = hidden * (
        2 * head_dim * (heads + kv_heads) + 3 * feed_forward * first("num_local_experts", default=1)
    )
    parameters = parameters or layers * block + vocabulary * hidden
    return Shape(
        task, parameters, layers, hidden, heads, kv_heads, head_dim, feed_forward, vocabulary, context
    )


def gguf_shape(header: Header, name: str) -> Shape:
    def number(key: str, default: int = 0) -> int:
        value = header.setting(key) or default
        return int(max(value) if isinstance(value, list) else value)

    if "token_embd.weight" not in header.tensors or not number("block_count"):
        raise InputError(
            f"model: {name} holds no text model. Give the model's own file, not an adapter or projector."
        )
    task: Task = "generate"
    if "cls.output.weight" in header.tensors or header.setting("pooling_type") == _RANK_POOLING:
        task = "classify"
    elif header.setting("attention.causal") is False or header.setting("pooling_type"):
        task = "embed"
    hidden, heads = number("embedding_length"), number("attention.head_count", 1)
    return Shape(
        task=task,
        parameters=header.parameters,
        layers=number("block_count"),
        hidden=hidden,
        heads=heads,
        kv_heads=number("attention.head_count_kv", heads),
        head_dim=number("attention.key_length", hidden // heads),
        feed_forward=number("feed_forward_length", 4 * hidden),
        vocabulary=header.tensors["token_embd.weight"].shape[0],
        context=number("context_length", 2048),
    )

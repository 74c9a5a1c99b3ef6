"""The kind and dimensions of a model, from its GGUF header."""

import math
from dataclasses import replace
from typing import Any

from evalkit.core.errors import InputError
from evalkit.models.gguf_file import GgufHeader
from evalkit.models.kinds import CLASSIFIER, EMBEDDER, GENERATOR
from evalkit.models.shape import Shape

_RANK_POOLING = 4
_DRAFTS = ("eagle3", "dflash", "dspark", "gemma4-assistant")
# llama.cpp's own defaults: of so many layers, one attends to every token and the others to a window.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4,
                   "exaone-moe": 4, "llama4": 4, "afmoe": 4, "plamo3": 8}  # fmt: skip
_WINDOWS = {"gemma2": 4096, "llama4": 8192}  # where the file need not say


def is_draft(header: GgufHeader) -> bool:
    """It guesses tokens for another model to verify. A file of prediction heads lacks the first layer."""
    headless = header.setting("nextn_predict_layers") and not any(
        t.startswith("blk.0.") for t in header.tensors
    )
    return bool(headless) or header.architecture in _DRAFTS


def gguf_shape(header: GgufHeader, name: str) -> Shape:
    def number(key: str, default: int = 0) -> int:
        value = header.setting(key) or default
        return int(max(value) if isinstance(value, list) else value)

    if is_draft(header):
        raise InputError(f"model: {name} is a draft for speculative decoding. Give the model's own file.")
    if "dec.output_norm.weight" in header.tensors:
        raise InputError(
            f"model: {name} is an encoder-decoder, which llama-server cannot serve. Give its original "
            "checkpoint, to be measured on transformers."
        )
    if "token_embd.weight" not in header.tensors or not number("block_count"):
        raise InputError(
            f"model: {name} holds no text model. Give the model's own file, not an adapter or projector."
        )
    kind = GENERATOR
    if "cls.output.weight" in header.tensors or header.setting("pooling_type") == _RANK_POOLING:
        kind = CLASSIFIER
    elif header.setting("attention.causal") is False or header.setting("pooling_type"):
        kind = EMBEDDER
    hidden, heads = number("embedding_length"), number("attention.head_count", 1)
    shape = Shape(
        task=kind.name,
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
    if (experts := number("expert_count")) > 1:
        routed = sum(math.prod(each.shape) for name, each in header.tensors.items() if "_exps." in name)
        active = number("expert_used_count", experts)
        shape = replace(shape, expert_parameters=routed, active_share=active / experts)
    return _with_cache(shape, header) if kind.decodes else shape


def _with_cache(shape: Shape, header: GgufHeader) -> Shape:
    """As llama.cpp lays it out."""
    family, setting = header.architecture, header.setting
    layers = range(shape.layers - setting("nextn_predict_layers", 0))

    def of_layer(key: str, layer: int, default: Any) -> Any:
        value = setting(key, default)
        return value[min(layer, len(value) - 1)] if isinstance(value, list) else value

    state, kv, windowed, states = _state_values(header, shape), 0, 0, 0
    window = setting("attention.sliding_window", _WINDOWS.get(family, 0))
    for layer in layers[: len(layers) - int(setting("attention.shared_kv_layers", 0))]:
        heads = of_layer("attention.head_count_kv", layer, of_layer("attention.head_count", layer, 0))
        recurrent = not heads and not (
            family.startswith("nemotron_h") and of_layer("feed_forward_length", layer, 0)
        )
        if interval := setting("full_attention_interval"):
            recurrent = (layer + 1) % interval != 0
        recurrent = of_layer("attention.recurrent_layers", layer, recurrent)
        states += state if recurrent or family == "falcon-h1" else 0  # which has both in every layer
        slides = of_layer("attention.sliding_window_pattern", layer, _WINDOW_PERIODS.get(family, False))
        if not isinstance(setting("attention.sliding_window_pattern"), list):  # a period
            slides = slides and (layer + 1) % slides != 0
        key, value = (
            (slides and setting(f"attention.{part}_length_swa"))
            or setting(f"attention.{part}_length", shape.head_dim)
            for part in ("key", "value")
        )
        values = 0 if recurrent else heads * (key if setting("attention.key_length_mla") else key + value)
        kv += values
        windowed += values if slides and window else 0
    return replace(
        shape, kv_values=kv, window_kv_values=windowed, window=window if windowed else 0, state_values=states
    )


def _state_values(header: GgufHeader, shape: Shape) -> int:
    """Of one recurrent layer."""
    if head := header.setting("wkv.head_size"):  # RWKV
        return int((header.setting("token_shift_count", 2) + head) * shape.hidden)
    if taps := header.setting("shortconv.l_cache"):  # LFM2
        return int((taps - 1) * shape.hidden)
    taps, inner, state, groups = (
        int(header.setting(f"ssm.{key}", 0))
        for key in ("conv_kernel", "inner_size", "state_size", "group_count")
    )
    if head := header.setting("kda.head_dim"):  # Kimi's linear attention
        return int((3 * ((taps or 4) - 1) + head) * head * shape.heads)
    return max(taps - 1, 0) * (inner + 2 * groups * state) + inner * state

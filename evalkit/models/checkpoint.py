"""What a transformers checkpoint says about itself, read without torch or its weights."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError

_POOLING = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken", "max_tokens": "max"}


@dataclass(frozen=True)
class EncoderSettings:
    """How the original turns a text into a vector or a label. Every variant does the same."""

    max_tokens: int
    pooling: str = "mean"
    prompts: dict[str, str] = field(default_factory=dict)  # by role: query, document, text
    lower_case: bool = False
    dense: list[str] = field(default_factory=list)  # folders of the layers that follow the pooling
    labels: list[str] = field(default_factory=list)
    features: list[dict[str, Any]] = field(default_factory=list, repr=False)  # of a model of rows


def read_json(file: Path) -> Any:
    """An empty mapping where the file is absent."""
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON ({error}). Download or save the model again.") from None


def text_config(folder: Path) -> dict[str, Any]:
    if not isinstance(config := read_json(folder / "config.json"), dict):
        raise InputError(f"{folder / 'config.json'} is not a model's config. Download or save it again.")
    return {**config, **(config.get("text_config") or {})}


def is_encoder_decoder(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("is_encoder_decoder"))


def safetensors_header(file: Path) -> dict[str, dict[str, Any]]:
    """Each tensor's dtype and shape, and under `offset` where in the file it starts."""
    size = file.stat().st_size
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(length, size, 10**8)))
        header.pop("__metadata__", None)
        if size < 8 + length + max(tensor["data_offsets"][1] for tensor in header.values()):
            raise ValueError
    except (ValueError, KeyError, AttributeError):
        raise InputError(f"{file} is truncated or damaged. Download or save the model again.") from None
    return {name: {**t, "offset": 8 + length + t["data_offsets"][0]} for name, t in header.items()}


def count_parameters(files: list[Path]) -> int:
    return sum(math.prod(t["shape"]) for file in files for t in safetensors_header(file).values())


def encoder_settings(folder: Path, context: int) -> EncoderSettings:
    """From the sentence-transformers files where there are any; else mean pooling, as that library does."""
    sentence = read_json(folder / "sentence_bert_config.json")
    tokenizer_limit = read_json(folder / "tokenizer_config.json").get("model_max_length") or context
    modules = [
        (entry["type"].rpartition(".")[2], entry["path"]) for entry in read_json(folder / "modules.json")
    ]
    pooling: dict[str, Any] = next(
        (read_json(folder / path / "config.json") for kind, path in modules if kind == "Pooling"), {}
    )
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "_mode_" in key and on]
    mode = "+".join(_POOLING.get(mode, mode) for mode in modes) or str(pooling.get("pooling_mode", "mean"))
    unknown = {kind for kind, _ in modules} - {"Transformer", "Pooling", "Dense", "Normalize"}
    if unknown or mode not in _POOLING.values() or not pooling.get("include_prompt", True):
        what = ", ".join(unknown) or f"pooling ({mode}, include_prompt={pooling.get('include_prompt', True)})"
        raise InputError(
            f"model: evalkit cannot reproduce the {what} of {folder}. Measure it as an endpoint."
        )
    general = read_json(folder / "config_sentence_transformers.json")
    named = general.get("prompts") or {}
    default = named.get(general.get("default_prompt_name"), "")
    config = text_config(folder)
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return EncoderSettings(
        max_tokens=int(min(sentence.get("max_seq_length") or tokenizer_limit, context)),
        pooling=mode,
        prompts={
            "query": named.get("query") or default,
            "document": named.get("document") or named.get("passage") or named.get("corpus") or default,
            "text": default,
        },
        lower_case=bool(sentence.get("do_lower_case")),
        dense=[path for kind, path in modules if kind == "Dense"],
        labels=[str(names[index]) for index in sorted(names, key=int)],
    )

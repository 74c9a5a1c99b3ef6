"""The llama-server command that serves a variant as it was measured."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evalkit.core.errors import InputError
from evalkit.core.scheduler import SIMILAR
from evalkit.models.kinds import model_kind

if TYPE_CHECKING:
    from evalkit.run.manifest import BuildEntry

MICRO_BATCH = 512  # llama-server's default
_POOLING = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
# With --cache-ram, each new request would move the idle slots' tokens out of the unified KV cache, into memory
# that was never measured. Without it they stay where they are, as in the engine.
_CACHE_ON = {
    "--cache-prompt": None,
    "--slot-prompt-similarity": SIMILAR,
    "--cache-reuse": 0,
    "--swa-full": None,
}


def command(variant: str, build: BuildEntry, engine: Mapping[str, Any]) -> list[str]:
    """Every setting that bears on speed, memory or quality is pinned, so that no default can move it."""
    kind, batch = model_kind(build.task), int(engine["step_tokens"])
    if kind.classifies:
        raise InputError(f"'{variant}' is a classifier, and llama-server has no route that classifies.")
    options: dict[str, object] = {
        "--model": build.path,
        "--threads": int(engine["threads" if kind.decodes else "prefill_threads"]),
        "--threads-batch": int(engine["prefill_threads"]),
        "--parallel": int(engine["slots"]),
        "--ctx-size": int(engine["slots"] * engine["context"]) if kind.decodes else batch,
        "--kv-unified": None,
        "--kv-unified-per-slot": int(engine["context"]),
        "--batch-size": batch,
        "--ubatch-size": min(batch, MICRO_BATCH) if kind.decodes else batch,
        "--cache-type-k": build.kv_cache,
        "--cache-type-v": build.kv_cache,
        **(_CACHE_ON if _caches(engine) else {"--no-cache-prompt": None}),
        "--cache-ram": 0,
        "--ctx-checkpoints": 0,
        "--load-mode": "none",
        "--fit": "off",
    }
    if engine["device"] == "cpu":
        options |= {"--device": "none", "--n-gpu-layers": 0}
    else:
        options |= {"--split-mode": "none", "--n-gpu-layers": build.gpu_layers or "all"}
    if (gpus := build.gpus_per_replica) > 1:
        options |= {"--split-mode": "layer", "--device": ",".join(f"CUDA{place}" for place in range(gpus))}
    if build.encoder:
        options |= {"--embeddings": None, "--pooling": _POOLING[build.encoder["pooling"]]}
    else:
        options |= {"--temp": 0, "--repeat-penalty": 1}  # a GGUF file may bring sampling defaults of its own
        options |= _thinking(engine)
    return ["llama-server", *(str(word) for option in options.items() for word in option if word is not None)]


def _caches(engine: Mapping[str, Any]) -> bool:
    """The cell is empty in a run from before the prompt cache was a setting."""
    return bool(engine.get("prompt_cache") == 1)


def _thinks(engine: Mapping[str, Any]) -> bool | None:
    """Unknown in a run from before thinking was a setting."""
    return bool(engine["thinking"]) if engine.get("thinking") in (True, False) else None


def _thinking(engine: Mapping[str, Any]) -> dict[str, object]:
    """Left to itself, llama-server turns it on. `--reasoning` sets only the template's `enable_thinking`."""
    if (thinks := _thinks(engine)) is None:
        return {}
    options: dict[str, object] = {"--reasoning": "on" if thinks else "off"}
    if engine["thinking_switch"] == "thinking":
        options["--chat-template-kwargs"] = json.dumps({"thinking": thinks})
    if engine["thinking_closed"]:
        options["--reasoning-budget"] = 0
    return options


def notes(
    build: BuildEntry,
    engine: Mapping[str, Any],
    versions: Mapping[str, str],
    longest_tokens: float,
    shares_machine: bool,
) -> list[str]:
    encoder, version, context = build.encoder or {}, versions.get("llama-cpp-python"), int(engine["context"])
    prefixes = [f"“{text}” before a {role}" for role, text in encoder.get("prompts", {}).items() if text]
    outgrown, dense = longest_tokens > context, encoder.get("dense")
    gpu = (
        "" if build.device == "cpu" else " and --device" if build.gpus_per_replica > 1 else " and --main-gpu"
    )
    applying = {
        f"Quality belongs to a build too: this was the llama.cpp of llama-cpp-python {version}.": version,
        f"A request has room for {context:,} tokens, and a longer input is refused.": True,
        "The answer counts too, and is cut off where the room ends.": not encoder,
        "This run did not record whether the model thinks, and llama-server turns that on. See --reasoning.": (
            not encoder and _thinks(engine) is None
        ),
        "The measurement cut longer inputs to that size, so the client must too.": encoder,
        f"The workload now has requests of {longest_tokens:,.0f} tokens, so raise both context sizes.": outgrown,
        f"The client must add the model's own prefixes: {'; '.join(prefixes)}.": prefixes,
        "The client must send the set's schema as its response_format.": isinstance(
            engine.get("schema"), str
        ),
        "The prompt cache serves only what starts a prompt, so put whatever varies last.": _caches(engine),
        "The client must put its texts in lower case.": encoder.get("lower_case"),
        "The client must apply the model's dense layers, which llama-server leaves out.": dense,
        f"Give each replica of a machine its own --port{gpu}.": shares_machine,
        "llama-server cannot wait for a fuller batch, as the measured engine did.": engine["batch_wait_s"],
    }
    return [text for text, applies in applying.items() if applies]

"""Holding a GGUF against its original, so that a conversion fault is never blamed on quantization."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evalkit.models.checkpoint import text_config
from evalkit.models.gguf_file import Header, read_header
from evalkit.runtimes import worker
from evalkit.runtimes.build import Build
from evalkit.runtimes.protocols import Floats
from evalkit.stages.prepare.probe import CHAT, PLAIN, Probe

# Sound f16 conversions of the test models are over 100 times closer than these.
MOST_KL_DIVERGENCE = 0.01
LEAST_COSINE = 0.995
MOST_SCORE_GAP = 0.05  # of the largest class score
_PROBE = "evalkit.stages.prepare.probe:probe"


class Finding(NamedTuple):
    check: str
    result: str  # same; differs (on rare input); fault; not checked
    detail: str


def check_conversion(original: Build, converted: Build, unchecked_because: str | None) -> list[Finding]:
    """With a reason, the models are not run, and only tokens and settings are compared."""
    run = unchecked_because is None
    theirs: Probe = worker.call(_PROBE, build=original, run_model=run)
    ours: Probe = worker.call(_PROBE, build=converted, run_model=run, inputs=theirs.inputs)
    findings = [_tokens(theirs, ours), *_rope(Path(original.path), read_header(Path(converted.path)))]
    if theirs.outputs is None or ours.outputs is None:
        return [
            *findings,
            Finding("logits", "not checked", f"The logits were not checked: {unchecked_because}."),
        ]
    return [*findings, _outputs(original.task, theirs.outputs, ours.outputs)]


def _tokens(theirs: Probe, ours: Probe) -> Finding:
    unlike = [name for name, tokens in theirs.tokens.items() if ours.tokens.get(name) != tokens]
    if not unlike:
        return Finding("tokenizer", "same", f"The same token ids on all {len(theirs.tokens)} probe texts.")
    result = "fault" if PLAIN in unlike else "differs"
    subject = "tokenizer or chat template" if CHAT in unlike else "tokenizer"
    return Finding(
        "tokenizer", result, f"The GGUF's {subject} gives other token ids on: {', '.join(unlike)}."
    )


def _rope(checkpoint: Path, header: Header) -> list[Finding]:
    """Wrong scaling may show only far into the context, beyond any probe."""
    config = text_config(checkpoint)
    rope = {
        "rope_theta": config.get("rope_theta"),
        **(config.get("rope_parameters") or config.get("rope_scaling") or {}),
    }
    if not rope["rope_theta"]:
        return []
    problems = []
    if not math.isclose(base := header.setting("rope.freq_base", 10000.0), rope["rope_theta"], rel_tol=1e-4):
        problems.append(f"the base is {base:g} in the GGUF and {rope['rope_theta']:g} in the original")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    kept = header.setting("rope.scaling.factor") or any(name.startswith("rope_") for name in header.tensors)
    if kind in ("linear", "yarn", "llama3", "longrope", "su") and rope.get("factor") != 1 and not kept:
        problems.append(f"the original's {kind} scaling is not in the GGUF")
    if problems:
        return [Finding("RoPE", "fault", f"RoPE settings were lost: {'; '.join(problems)}.")]
    if kind == "dynamic":
        return [
            Finding(
                "RoPE", "differs", "llama.cpp has no dynamic RoPE scaling, for inputs beyond the context."
            )
        ]
    return [Finding("RoPE", "same", f"Base {base:g}, with {'no' if kind == 'default' else kind} scaling.")]


def _outputs(task: str, theirs: Floats, ours: Floats) -> Finding:
    check = {"generate": "logits", "embed": "vectors", "classify": "class scores"}[task]
    if task == "generate":  # either side may pad the vocabulary
        theirs, ours = (side[:, : min(theirs.shape[1], ours.shape[1])] for side in (theirs, ours))
    if theirs.shape != ours.shape:
        widths = f"{ours.shape[1]} numbers where the original gives {theirs.shape[1]}"
        return Finding(check, "fault", f"llama.cpp cannot reproduce this model: it gives {widths}.")
    if task == "generate":
        p, q = (
            side - np.logaddexp.reduce(side.astype(float), axis=1, keepdims=True) for side in (theirs, ours)
        )
        divergence = float((np.exp(p) * (p - q)).sum(axis=1).mean())
        same, figure = (
            divergence <= MOST_KL_DIVERGENCE,
            f"KL divergence from the original is {divergence:.1g}",
        )
    elif task == "embed":
        cosine = (
            (theirs * ours).sum(axis=1) / np.linalg.norm(theirs, axis=1) / np.linalg.norm(ours, axis=1)
        ).min()
        same, figure = cosine >= LEAST_COSINE, f"the least cosine to the original's is {cosine:.5f}"
    else:
        gap = np.abs(theirs - ours).max() / np.abs(theirs).max()
        same, figure = gap <= MOST_SCORE_GAP, f"scores are up to {gap:.2%} off the original's"
    if same:
        return Finding(check, "same", f"Before any quantization, {figure}.")
    return Finding(
        check,
        "fault",
        f"llama.cpp does not reproduce this model's {check}: before any quantization, {figure}.",
    )

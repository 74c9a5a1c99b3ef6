"""The command that serves the winner as it was measured."""

import shlex
from typing import Any

from markupsafe import Markup

from evalkit.core.errors import InputError
from evalkit.report.data import ReportData, variant_entry
from evalkit.report.markup import NOTHING, bullets, paragraph, part
from evalkit.report.wording import counted, known, sentences, when
from evalkit.run import Run

_MICRO_BATCH = 512
_POOLING = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_LINE_STARTS = ("--threads", "--parallel", "--batch-size", "--no-cache-prompt", "--device", "--split-mode")


def _measured(run: Run, variant: str, machine: str) -> tuple[dict[str, Any], Any]:
    """The variant's build, and its row of records/engines."""
    build, engines = variant_entry(run.manifest, variant, machine).get("build"), run.records("engines")
    rows = (
        engines[(engines["variant"] == variant) & (engines["machine"] == machine)]
        if len(engines)
        else engines
    )
    if not build or rows.empty or not known(rows["threads"].iloc[0]):
        raise InputError(
            f"{run.path}: '{variant}' was not timed in-process on '{machine}'. Run its speed stage."
        )
    return build, next(rows.itertuples())


def server_command(run: Run, variant: str, machine: str) -> list[str]:
    """Every setting that bears on speed, memory or quality is pinned, so that no default can move it."""
    build, engine = _measured(run, variant, machine)
    if build["runtime"] != "llama.cpp":
        raise InputError(f"'{variant}' runs on {build['runtime']}, so llama-server cannot serve it.")
    if build["task"] == "classify":
        raise InputError(f"'{variant}' is a classifier, and llama-server has no route that classifies.")
    encodes, batch = build["task"] == "embed", int(engine.step_tokens)
    options: dict[str, object] = {
        "--model": build["path"],
        "--threads": int(engine.prefill_threads if encodes else engine.threads),
        "--threads-batch": int(engine.prefill_threads),
        "--parallel": int(engine.slots),
        "--ctx-size": batch if encodes else int(engine.slots * engine.context),
        "--kv-unified": None,
        "--kv-unified-per-slot": int(engine.context),
        "--batch-size": batch,
        "--ubatch-size": batch if encodes else min(batch, _MICRO_BATCH),
        "--cache-type-k": build["kv_cache"],
        "--cache-type-v": build["kv_cache"],
        "--no-cache-prompt": None,
        "--cache-ram": 0,
        "--ctx-checkpoints": 0,
        "--load-mode": "none",
        "--fit": "off",
    }
    if engine.device == "cpu":
        options |= {"--device": "none", "--n-gpu-layers": 0}
    else:
        options |= {"--split-mode": "none", "--n-gpu-layers": build["gpu_layers"] or "all"}
    if encodes:
        options |= {"--embeddings": None, "--pooling": _POOLING[build["encoder"]["pooling"]]}
    else:
        options |= {"--temp": 0, "--repeat-penalty": 1}  # a GGUF file may bring sampling defaults of its own
    return ["llama-server", *(str(word) for option in options.items() for word in option if word is not None)]


def _as_lines(words: list[str]) -> str:
    """A command that a shell reads the same, with a few options to a line."""
    return " ".join(f"\\\n  {word}" if word in _LINE_STARTS else shlex.quote(word) for word in words)


def _cautions(data: ReportData, build: dict[str, Any], engine: Any) -> list[str]:
    machine, encoder = data.winner.machine, build["encoder"] or {}
    version = data.manifest.get("versions", {}).get(machine, {}).get("llama-cpp-python")
    fits = data.records("memory_fit")
    longest = fits.loc[fits["candidate"] == data.winner.candidate, "context"].max() if len(fits) else 0
    prompts = "; ".join(
        f"“{text}” before a {role}" for role, text in encoder.get("prompts", {}).items() if text
    )
    sha256 = variant_entry(data.manifest, data.winner.variant, machine).get("sha256") or ""
    cautions = {
        f"The path is that on {machine}.": data.several_machines,
        "Keep a copy of the model file in a lasting place, since a cache can be pruned.": True,
        f"Its SHA-256 is {sha256}.": sha256,
        f"Quality belongs to a build too: this was the llama.cpp of llama-cpp-python {version}.": version,
        f"A request has room for {int(engine.context):,} tokens, and a longer input is refused.": True,
        "The answer counts too, and is cut off where the room ends.": not encoder,
        "The measurement cut longer inputs to that size, so the client must too.": encoder,
        f"The workload now has requests of {longest:,.0f} tokens, so raise both context sizes.": longest
        > engine.context,
        f"The client must add the model's own prefixes: {prompts}.": prompts,
        "The client must put its texts in lower case.": encoder.get("lower_case"),
        "The client must apply the model's dense layers, which llama-server leaves out.": encoder.get(
            "dense"
        ),
        "Give each replica of a machine its own --port and --main-gpu.": data.winner.machines
        < data.winner.replicas,
        "llama-server cannot wait for a fuller batch, as the measured engine did.": engine.batch_wait_s,
    }
    return [text for text, applies in cautions.items() if applies]


def how_to_serve(data: ReportData) -> Markup:
    """Only for a winner that was timed in-process: there are no measured settings for anything else."""
    winner = data.winner
    if not (winner and known(winner.machine)):
        return NOTHING
    try:
        build, engine = _measured(data.run, winner.variant, winner.machine)
    except InputError:
        return NOTHING
    small = when(
        build["task"] == "generate",
        "For a small tool, evalkit serve starts the very engine that was measured.",
    )
    try:
        words = server_command(data.run, winner.variant, winner.machine)
    except InputError as error:
        slots = f"{counted(engine.slots, 'slot')} of {int(engine.context):,} tokens"
        settings = f"{counted(engine.threads, 'thread')} and {slots}"
        return paragraph(sentences(str(error), f"It was measured with {settings}.", small))
    where = f"On each of the {winner.replicas:,.0f} replicas" if winner.replicas > 1 else "In production"
    lead = paragraph(f"{where}, start {winner.variant} with the settings that were measured:")
    return (
        lead
        + part("command", _as_lines(words))
        + bullets([*_cautions(data, build, engine), small], quiet=True)
    )

"""The in-process engine beside llama-bench, llama-batched-bench and llama-server, in interleaved rounds.

    python -m benchmarks.engine RUN --peers LLAMA_CPP_BIN [--variant q4_0]

RUN is a finished run folder from this machine. llama-server is started with the command from its report.
Exits with 1 where a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.client import launching
from benchmarks.quality import show
from evalkit.report.sections.deployment import server_command
from evalkit.run import Run
from evalkit.runtimes import worker
from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.launch import Launched
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Request, Server, Trial
from evalkit.runtimes.runtime import Build
from evalkit.stages.speed.load_profile import Prompts
from evalkit.stages.speed.measurement import capacity_rps, token_rates

Figures = dict[str, float]
PROMPT_TOKENS, OUTPUT_TOKENS = 512, 128  # llama-bench's defaults
BATCHED_TOKENS = 32  # of each sequence's prompt, and of its answer
SERVED = (96, 24)


def trial(server: Server, prompts: Prompts, sizes: tuple[int, int], count: int, concurrency: int) -> Trial:
    requests = [Request(prompts.synthetic(sizes[0]), *sizes) for _ in range(count)]
    done = server.serve(requests, concurrency=concurrency, send_s=300, limit_s=300)
    if any((each.status, each.input_tokens, each.output_tokens) != ("ok", *sizes) for each in done.timings):
        raise RuntimeError(f"A request was not served as it was asked: {done.timings}")
    return done


def under_load(server: Server, prompts: Prompts) -> Figures:
    trial(server, prompts, SERVED, 4, 4)
    done = trial(server, prompts, SERVED, 24, 4)
    latency_ms = float(np.median([timing.latency_ms for timing in done.timings]))
    return {"requests/s at concurrency 4": capacity_rps(done), "median latency ms": latency_ms}


def in_process(build: Build, count: int, measure: str, settings: EngineSettings) -> Figures:
    """A worker's task."""
    model = build.load(count)
    prompts = Prompts(lambda text: len(model.tokenize(text)), cached_elsewhere=False)
    if measure == "server":
        return under_load(model.engine(settings), prompts)

    def rates(sizes: tuple[int, int], sequences: int, repeats: int) -> tuple[float, float]:
        engine = model.engine(EngineSettings(sequences, sum(sizes)))
        trial(engine, prompts, (min(sizes[0], 16), 1), 1, 1)
        return token_rates(trial(engine, prompts, sizes, repeats * sequences, sequences).steps)

    if measure == "single":
        return {
            "prefill tokens/s": rates((PROMPT_TOKENS, 1), 1, 2)[0],
            "decode tokens/s": rates((1, OUTPUT_TOKENS), 1, 2)[1],
        }
    return {f"decode tokens/s at {n}": rates((BATCHED_TOKENS, BATCHED_TOKENS + 1), n, 1)[1] for n in (4, 16)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Run)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--variant", default="q4_0")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    run, variant = arguments.run, arguments.variant
    build = Build.restore(run.info.variants[variant].build)
    engine = run.records("engines").set_index("variant").loc[variant]
    threads, settings = int(engine.threads), EngineSettings(int(engine.slots), int(engine.context))

    def lines(program: str, *words: object) -> list[Any]:
        command = [str(word) for word in (arguments.peers / program, "-m", build.path, "-t", threads, *words)]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    def single() -> Figures:
        prefill, decode = lines(
            "llama-bench", "-p", PROMPT_TOKENS, "-n", OUTPUT_TOKENS, "-r", 2, "-o", "jsonl"
        )
        return {"prefill tokens/s": prefill["avg_ts"], "decode tokens/s": decode["avg_ts"]}

    def batched() -> Figures:
        sizes = ("-npp", BATCHED_TOKENS, "-ntg", BATCHED_TOKENS, "-npl", "4,16", "-c", 2048, "--kv-unified")
        rows = lines("llama-batched-bench", *sizes, "--output-format", "jsonl")
        return {f"decode tokens/s at {row['pl']}": row["speed_tg"] for row in rows}

    def server() -> Figures:
        program, *words = server_command(run, variant, engine.machine)
        served = launching(arguments.peers / program, *words).model_copy(update={"api": "completions"})
        with (
            tempfile.TemporaryDirectory() as folder,
            Launched(served, Path(folder, "log")),
            Endpoint(served, "generate") as endpoint,
        ):
            return under_load(endpoint, Prompts(lambda text: len(text.split()), cached_elsewhere=False))

    def ours(peer: Callable[[], Figures]) -> Figures:
        task = {"build": build, "count": threads, "measure": peer.__name__, "settings": settings}
        return dict(worker.call("benchmarks.engine:in_process", threads=threads, **task))

    rounds: tuple[list[Figures], list[Figures]] = ([], [])
    for index in range(arguments.rounds):
        for peer in (single, batched, server):
            for side in (0, 1) if index % 2 else (1, 0):
                rounds[side].append(peer() if side else ours(peer))
    medians = pd.concat([pd.DataFrame(figures).median() for figures in rounds], axis=1)
    ratios = show(dict(zip(medians.index, medians.to_numpy(), strict=True)), "evalkit", "peer")
    sys.exit(
        0
        if ratios[:2].min() >= 0.95 and ratios[2:4].min() >= 0.9 and ratios[4:].between(0.85, 1.15).all()
        else 1
    )


if __name__ == "__main__":
    main()

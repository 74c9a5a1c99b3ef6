"""Whether `evalkit serve` holds the peak load that one replica was tested at.

    python -m benchmarks.soak RUN [--variant NAME] [--seconds 600]

Requests of the tested sizes arrive on loopback, whatever the server does, as one replica's share of the peak
does under the study's routing. The first tenth of them also goes to the bare engine, before and after, and all
of them through the cost stage's simulation, which tells the server's latency from the machine's.
Exits with 1 on any error, or if memory is more than 2% higher in the last tenth than in the second.
"""

import argparse
import asyncio
import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import httpx
import numpy as np
import pandas as pd
import psutil

from evalkit.core.errors import InputError
from evalkit.run import Run
from evalkit.runtimes import worker
from evalkit.runtimes.protocols import Request
from evalkit.stages import cost
from evalkit.stages.cost.capacity.engines import RequestStream, latencies_ms
from evalkit.stages.speed.load_profile import Prompts
from evalkit.study import stored_study
from evalkit.workflows.serve import KEY_VARIABLE
from evalkit.workflows.serve.choice import Chosen, choose

PERIODS = 10
MOST_GROWTH = 0.02
TIMEOUT_S = 120


@contextlib.contextmanager
def served(run: Run, name: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "evalkit", "serve", str(run.path), "--variant", name, "--port", "0"]
    with psutil.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {KEY_VARIABLE: ""}
    ) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if line.startswith("Listening on"):
                    break
            else:
                sys.exit("The server did not start.")
            yield f"{line.split()[-1]}/chat", server
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


async def load(
    url: str, server: psutil.Process, bodies: list[dict[str, Any]], due_s: np.ndarray
) -> pd.DataFrame:
    """A row for each request. Its latency counts from when it was due."""
    processes, started = [server, *server.children()], time.perf_counter()

    async def send(body: dict[str, Any], at_s: float) -> dict[str, Any]:
        try:
            async with session.post(url, json=body) as reply:
                content = await reply.json()
            latency_ms = (time.perf_counter() - started - at_s) * 1e3
            if not reply.ok:
                return {"error": f"HTTP {reply.status}"}
            memory_mb = sum(process.memory_info().rss for process in processes) / 1e6
            return content | {"latency_ms": latency_ms, "memory_mb": memory_mb}
        except (aiohttp.ClientError, TimeoutError, psutil.Error) as error:
            return {"error": type(error).__name__}

    # A new connection for each request, as webhooks have.
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(TIMEOUT_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        sent = []
        for body, at_s in zip(bodies, due_s, strict=True):
            await asyncio.sleep(at_s - (time.perf_counter() - started))
            sent.append(asyncio.create_task(send(body, at_s)))
        columns = ["error", "latency_ms", "memory_mb", "prompt_tokens", "completion_tokens"]
        return pd.DataFrame(await asyncio.gather(*sent), columns=columns)


def bare_engine(chosen: Chosen, stream: RequestStream) -> list[float]:
    """A worker's task: the latencies with no server around the engine."""
    model = chosen.build.load(chosen.threads[1])
    model.set_threads(*chosen.threads)
    engine = model.engine(chosen.engine)
    prompts = Prompts(lambda text: len(model.tokenize(text)), cached_elsewhere=False)
    rows = zip(*(column.tolist() for column in stream[:3]), strict=True)
    requests = [Request(prompts.synthetic(tokens), tokens, out, at_s) for at_s, tokens, out in rows]
    engine.serve(requests[:1], concurrency=1, send_s=math.inf, limit_s=math.inf)  # to warm up
    trial = engine.serve(requests, concurrency=None, send_s=math.inf, limit_s=math.inf)
    return [timing.latency_ms for timing in trial.timings]


def summary(rows: pd.DataFrame) -> pd.Series:
    latency_ms = {
        f"latency_ms_p{percent}": rows["latency_ms"].quantile(percent / 100) for percent in (50, 95)
    }
    counts = {"requests": len(rows), "errors": rows["error"].count()}
    return pd.Series(counts | latency_ms | {"memory_mb": rows["memory_mb"].max()})


def soak(run: Run, variant: str | None, seconds: float) -> bool:
    (chosen,) = choose(run, [variant] if variant else [], lambda _: None)
    timed = run.records("requests")
    own = (timed["variant"] == chosen.name) & (timed["machine"] == chosen.machine)
    peak = timed[own & (timed["scenario"] == "peak") & (timed["status"] != "rejected")]
    if peak.empty:
        sys.exit(f"{chosen.name} had no peak load test in {run.path}.")
    rate_rps, random = peak["offered_rps"].max(), np.random.default_rng(0)
    study = stored_study(run)
    builds = cost.read_builds(study, run)
    replicas = max(round(cost.read_traffic(study, run, builds).peak_rps / rate_rps), 1)
    gaps = random.gamma(replicas if study.routing == "round_robin" else 1, size=math.ceil(rate_rps * seconds))
    due_s = (gaps.cumsum() - gaps) * seconds / gaps.sum()
    sizes = random.choice(peak[["input_tokens", "output_tokens"]].to_numpy(int), len(due_s))
    stream, first = RequestStream(due_s, *sizes.T, np.ones(len(due_s), bool)), due_s < seconds / PERIODS

    def in_process() -> list[float]:
        task = {"threads": max(chosen.threads), "chosen": chosen, "stream": stream.where(first)}
        return worker.call("benchmarks.soak:bare_engine", **task)

    before = in_process()
    with served(run, f"{chosen.name}@{chosen.machine}") as (url, server):

        def count_tokens(text: str) -> int:
            reply = httpx.post(
                url, json={"prompt": text, "max_tokens": 1}, timeout=TIMEOUT_S, trust_env=False
            )
            return reply.json()["prompt_tokens"]

        prompts = Prompts(count_tokens, cached_elsewhere=True)
        bodies = [{"prompt": prompts.synthetic(tokens), "max_tokens": out} for tokens, out in sizes.tolist()]
        rows = asyncio.run(load(url, server, bodies, due_s))
    after = in_process()
    (service,) = (b.service for b in builds if (b.variant.name, b.machine) == (chosen.name, chosen.machine))

    periods = rows.groupby(pd.Index((due_s * PERIODS // seconds + 1) * seconds / PERIODS, name="until_s"))
    table, whole = periods.apply(summary), summary(rows)
    growth = table["memory_mb"].iloc[-1] / table["memory_mb"].iloc[min(1, len(table) - 1)] - 1
    print(
        f"\n{chosen.name} at {rate_rps:.3g} requests a second for {seconds:g} s\n{table.round(1).to_string()}"
    )
    print(f"\nIn all\n{whole.round(1).to_string()}\n{rows['error'].value_counts().to_dict() or 'No errors.'}")
    print(
        f"Mean tokens in and out: {rows['prompt_tokens'].mean():.1f} and {rows['completion_tokens'].mean():.1f}. "
        f"The speed stage forced {sizes[:, 0].mean():.1f} and {sizes[:, 1].mean():.1f}."
    )
    for name, values in {
        "first tenth, bare engine before": before,
        "first tenth, served": rows["latency_ms"][first],
        "first tenth, bare engine after": after,
        "all, served": rows["latency_ms"],
        "all, simulated": latencies_ms(service.likely, stream)["latency_ms"],
        "all, simulated at the slow end": latencies_ms(service.slow, stream)["latency_ms"],
    }.items():
        print("{:<32} p50 {:6.0f} ms, p95 {:6.0f} ms".format(name, *np.nanpercentile(values, [50, 95])))
    print(f"Memory of server and worker, last tenth against second: {growth:+.2%}")
    return bool(not whole["errors"] and growth <= MOST_GROWTH)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Run)
    parser.add_argument("--variant", help="by default the recommended one")
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    try:
        sys.exit(not soak(arguments.run, arguments.variant, arguments.seconds))
    except InputError as error:
        sys.exit(str(error))

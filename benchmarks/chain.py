"""A chain's predicted p95 latency against that of real requests through three mock servers on loopback.

    python -m benchmarks.chain --out FOLDER

Each service is timed by itself. As many mocks as the plan has replicas are then sent the study's log, in turn, and
each request goes on to the next service as its answer comes. Exits with 1 where the error is over 15%.
"""

import argparse
import asyncio
import sys
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import pandas as pd

import evalkit
from tests.mock_server import MockServer

LOG_S, RATE_RPS, TARGET = 60, 12, 0.15
MOCKS: dict[str, dict[str, Any]] = {
    "rewrite": {"slots": 2, "ttft_ms": 40, "tpot_ms": 10},
    "search": {"slots": 1, "ttft_ms": 50},
    "answer": {"slots": 4, "ttft_ms": 100, "tpot_ms": 10},
}
OWN = {"rewrite": {"input_tokens": 20, "output_tokens": 8}, "search": {"input_tokens": 20}, "answer": {}}


def measured(folder: Path, log: Path) -> None:
    with ExitStack() as stack:
        services = {
            name: {
                "variants": [
                    {"name": "mock", "endpoint": stack.enter_context(MockServer(**how)).url}
                    | {"task": "generate" if "tpot_ms" in how else "embed"}
                ],
                "offers": [{"name": "box", "variant": "mock", "price": "20/month"}],
                "workload": OWN[name],
            }
            for name, how in MOCKS.items()
        }
        whole = {"chain": list(MOCKS), "workload": {"log": str(log)}, "speed": {"budget": "15s"}}
        evalkit.run_study(whole | {"services": services}, folder, only="speed,cost")


async def real_latencies_s(log: pd.DataFrame, urls: dict[str, list[str]]) -> list[float]:
    turns, start = {name: cycle(own) for name, own in urls.items()}, time.perf_counter() + 0.5

    async def request(session: aiohttp.ClientSession, arrival_s: float, tokens: int) -> float:
        await asyncio.sleep(start + arrival_s - time.perf_counter())
        for name, how in MOCKS.items():
            body = {
                "prompt": "word " * 20,
                "max_tokens": OWN[name].get("output_tokens", tokens),
                "ignore_eos": True,
            }
            route, body = (
                ("completions", body) if "tpot_ms" in how else ("embeddings", {"input": ["word " * 20]})
            )
            async with session.post(
                f"{next(turns[name])}/{route}", json=body, raise_for_status=True
            ) as reply:
                await reply.read()
        return time.perf_counter() - start - arrival_s

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        sent = zip(log["time_s"], log["output_tokens"].tolist(), strict=True)
        return await asyncio.gather(*(request(session, *each) for each in sent))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    out, rng, count = parser.parse_args().out.absolute(), np.random.default_rng(0), LOG_S * RATE_RPS
    out.mkdir(parents=True, exist_ok=True)
    log = pd.DataFrame({"time_s": np.sort(rng.uniform(0, LOG_S, count)), "input_tokens": 20})
    log["output_tokens"] = rng.integers(8, 70, count)
    log.to_csv(out / "log.csv", index=False)
    measured(out / "run", out / "log.csv")
    errors = []
    for settings in ({"max_utilization": 0.9}, {"max_utilization": 0.7, "slo.latency_p95": "1.05s"}):
        run = evalkit.decide(out / "run", settings)
        rows = run.table("services").set_index("service")
        with ExitStack() as stack:
            urls = {
                name: [
                    stack.enter_context(MockServer(**how)).url for _ in range(int(rows.at[name, "replicas"]))
                ]
                for name, how in MOCKS.items()
            }
            real_ms = 1000 * np.percentile(asyncio.run(real_latencies_s(log, urls)), 95)
        predicted_ms = run.decision["latency_ms"]["latency_ms_p95"]
        errors.append(predicted_ms / real_ms - 1)
        print(
            f"{rows['replicas'].to_dict()}: predicted {predicted_ms:.0f} ms, real {real_ms:.0f} ms "
            f"({errors[-1]:+.1%}); the sum of the three p95 is {rows['latency_ms_p95'].sum():.0f} ms"
        )
    return int(max(map(abs, errors)) > TARGET)


if __name__ == "__main__":
    sys.exit(main())

"""How truly evalkit's HTTP client tells time: against known delays, and beside guidellm.

    python benchmarks/client.py mock
    python benchmarks/client.py guidellm --llama-server PATH --gguf PATH --guidellm PATH

Exits with 1 if it is off by more than 5 ms at p95 on the mock, or by more than 5% from guidellm.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.launch import Launched
from evalkit.runtimes.protocols import Request
from evalkit.study import Variant

MOCK = Path(__file__).resolve().parents[1] / "tests" / "mock_server.py"
MOCK_TTFT_MS, MOCK_TPOT_MS, MOCK_TOKENS = 100, 10, 16
PROMPT_WORDS, OUTPUT_TOKENS = 128, 64
WORDS = ["river", "stone", "light", "house", "north", "paper", "green", "table", "sound", "field"]


def launching(*command: object) -> Variant:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [str(word) for word in (*command, "--port", port)]
    return Variant.model_validate({"endpoint": f"http://127.0.0.1:{port}/v1", "launch": launch})


def timings(endpoint: Endpoint, requests: Sequence[Request], concurrency: int | None) -> pd.DataFrame:
    table = pd.DataFrame(endpoint.serve(requests, concurrency=concurrency, send_s=300, limit_s=360).timings)
    if not (table.status == "ok").all():
        sys.exit(f"Requests did not succeed: {table[table.status != 'ok'].error.value_counts()}")
    return table


def against_mock(arguments: argparse.Namespace, folder: Path) -> bool:
    """The error is everything beyond the known delay, so the mock's own lateness counts against us."""
    known_ms = pd.Series(
        {
            "ttft_ms": MOCK_TTFT_MS,
            "tpot_ms": MOCK_TPOT_MS,
            "latency_ms": MOCK_TTFT_MS + MOCK_TPOT_MS * (MOCK_TOKENS - 1),
        }
    )
    variant = launching("python", MOCK, f"ttft_ms={MOCK_TTFT_MS}", f"tpot_ms={MOCK_TPOT_MS}")
    count = round(arguments.rate * arguments.seconds)
    rounds, cpu_s = [], 0.0
    with Launched(variant, folder / "log"), Endpoint(variant, "generate") as endpoint:
        for seed in range(arguments.rounds):
            arrivals = np.random.default_rng(seed).exponential(1 / arguments.rate, count).cumsum().tolist()
            requests = [Request(f"{at} hello", 2, MOCK_TOKENS, at) for at in arrivals]
            cpu_s -= time.process_time()
            errors = (timings(endpoint, requests, None)[known_ms.index] - known_ms).abs()
            cpu_s += time.process_time()
            rounds.append(pd.DataFrame({f"error_p{q}": errors.quantile(q / 100) for q in (50, 95, 99)}))
    table = pd.concat(rounds).groupby(level=0, sort=False).median().assign(known=known_ms)
    print(
        f"Poisson arrivals at {arguments.rate:g}/s; median of {arguments.rounds} rounds of {count} requests"
    )
    print(table.round(2).to_string())
    print(f"Client CPU: {1000 * cpu_s / count / arguments.rounds:.2f} ms a request")
    return bool((table.error_p95 <= 5).all())


def ours(variant: Variant, prompts: Sequence[str]) -> pd.DataFrame:
    with Endpoint(variant, "generate") as endpoint:
        return timings(endpoint, [Request(prompt, PROMPT_WORDS, OUTPUT_TOKENS) for prompt in prompts], 1)


def theirs(variant: Variant, prompts: Sequence[str], guidellm: str, folder: Path) -> pd.DataFrame:
    data, report = folder / "prompts.jsonl", folder / "report.json"
    rows = [json.dumps({"prompt": prompt, "output_tokens_count": OUTPUT_TOKENS}) for prompt in prompts]
    data.write_text("\n".join(rows))
    options = {
        "backend": {"kind": "openai_http", "target": str(variant.endpoint).removesuffix("/v1")},
        "profile": {"kind": "synchronous"},
        "constraint": {"kind": "max_requests", "count": len(prompts)},
        "data": {"kind": "json_file", "path": str(data)},
        "output": {"kind": "json", "path": str(report)},
    }
    words = [word for name, value in options.items() for word in (f"--{name}", json.dumps(value))]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    command = [guidellm, "run", *words, "--disable-console"]
    subprocess.run(command, env=offline, check=True, capture_output=True, timeout=600)
    done = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    if len(done) != len(prompts):
        sys.exit(f"guidellm finished {len(done)} of {len(prompts)} requests.")
    # Its "time per output token" includes the first; "inter-token latency" is the one that matches ours.
    return pd.DataFrame(done).rename(
        columns={"time_to_first_token_ms": "ttft_ms", "inter_token_latency_ms": "tpot_ms"}
    )


def servers_own(log: Path, count: int) -> dict[str, float]:
    """What llama-server logged of its last requests. On few cores, a busy client slows the server itself."""
    time.sleep(0.2)
    patterns = {"ttft": r"prompt eval time = +([\d.]+)", "tpot": r"  eval time = .*\( *([\d.]+) ms per token"}
    found = {name: re.findall(pattern, log.read_text())[-count:] for name, pattern in patterns.items()}
    return {name: float(np.median(np.array(values, float))) for name, values in found.items()}


def against_guidellm(arguments: argparse.Namespace, folder: Path) -> bool:
    """Both get the same prompts, one at a time. The server's defaults make both greedy and uncached."""
    variant = launching(
        *(arguments.llama_server, "--model", arguments.gguf, "--host", "127.0.0.1", "--ctx-size", 2048),
        *("--threads", arguments.threads, "--temp", 0, "--no-cache-prompt", "--cache-ram", 0),
    )
    clients = {
        "evalkit": lambda prompts: ours(variant, prompts),
        "guidellm": lambda prompts: theirs(variant, prompts, arguments.guidellm, folder),
    }
    medians: dict[str, list[pd.Series]] = {name: [] for name in clients}
    with Launched(variant, folder / "log"):
        ours(variant, ["Warm up."] * 2)
        for seed in range(arguments.rounds):
            words = np.random.default_rng(seed).choice(WORDS, (arguments.requests, PROMPT_WORDS))
            prompts = [" ".join(row) for row in words]
            for name in sorted(clients, reverse=seed % 2 == 1):
                seen = clients[name](prompts)[["ttft_ms", "tpot_ms", "output_tokens"]].median()
                for figure, own_ms in servers_own(folder / "log", len(prompts)).items():
                    seen[f"{figure}_over_servers_own"] = seen[f"{figure}_ms"] / own_ms
                medians[name].append(seen)
                print(f"round {seed + 1}, {name}: {medians[name][-1].round(2).to_dict()}", flush=True)
    table = pd.DataFrame({name: pd.DataFrame(rounds).median() for name, rounds in medians.items()})
    table["ratio"] = table.evalkit / table.guidellm
    print(f"Median of {arguments.rounds} interleaved rounds of {arguments.requests} requests")
    print(table.round(3).to_string())
    return bool(table.ratio.between(0.95, 1.05).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    mock, peer = commands.add_parser("mock"), commands.add_parser("guidellm")
    mock.add_argument("--rate", type=float, default=200, help="requests a second")
    mock.add_argument("--seconds", type=float, default=10, help="of each round")
    for path in ("--llama-server", "--gguf", "--guidellm"):
        peer.add_argument(path, required=True, metavar="PATH")
    peer.add_argument("--threads", type=int, default=1, help="the server's; leave the client a core")
    peer.add_argument("--requests", type=int, default=10, help="in each round")
    for command, measure in ((mock, against_mock), (peer, against_guidellm)):
        command.add_argument("--rounds", type=int, default=5)
        command.set_defaults(measure=measure)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if arguments.measure(arguments, Path(folder)) else 1)


if __name__ == "__main__":
    main()

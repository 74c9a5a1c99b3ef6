"""What `evalkit estimate` says of a few known cases, and how long it takes for 20 offers.

python -m benchmarks.estimate [AZURE_TRACE]
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import evalkit
from tests.estimate.conftest import CHAT, CONFIGS, LLAMA_8B, SPARK, h100

AZURE = Path(__file__).resolve().parents[2] / "shared/data/traffic/AzureLLMInferenceTrace_conv.csv"
SMOL = {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 32}
MODELS = CONFIGS | {"1.7b": LLAMA_8B | SMOL | {"vocab_size": 49152, "tie_word_embeddings": True}}
SLO = {"ttft_p95": "2s", "tpot_p95": "80ms"}


def written(folder: Path, model: str, offers: list[Any], workload: dict[str, Any]) -> Path:
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    study = {"model": str(folder), "offers": offers, "workload": workload, "slo": SLO}
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder / "study.yaml"


def seconds(study: Path, out: Path) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "evalkit", "estimate", study, "--out", out], check=True, capture_output=True
    )
    return time.perf_counter() - start


def main(folder: Path, trace: Path) -> None:
    out, log = folder / "estimate", {"log": str(trace)}
    gpus = product(("L4", "A10G", "L40S", "A100-80GB", "H100 SXM"), (1, 4), ("bf16", "int4"))
    offers = [
        {"name": f"{gpu} x{n} {at}", "gpu": gpu, "gpus": n, "precision": at, "price": f"{n}/hour"}
        for gpu, n, at in gpus
    ]
    for name, workload in {"a typed rate": CHAT, "the Azure trace": log}.items():
        times_s = [f"{seconds(written(folder, '8b', offers, workload), out):.1f} s" for _ in range(3)]
        print(f"{len(offers)} offers at {name}: {', '.join(times_s)}")

    t4 = {"catalog": "aws/g4dn.xlarge"}
    cases = [("8b", h100(), scale) for scale in (1, 10, 100)] + [
        ("1.7b", t4, 1),
        ("1.7b", t4 | {"precision": "q8_0"}, 1),
    ]
    for model, offer, scale in cases:
        row = (
            evalkit.estimate(written(folder, model, [offer], log | {"scale": scale}), out)
            .table("cost")
            .iloc[0]
        )
        print(
            f"{model}, {row.candidate}, the trace x{scale}: ${row.usd_per_month:,.0f} (${row.usd_per_month_low:,.0f} "
            f"to ${row.usd_per_month_high:,.0f}, a factor of {row.usd_per_month_high / row.usd_per_month_low:.2f})"
        )

    study = written(
        folder, "30b-a3b", [SPARK | {"precision": "q8_0"}], CHAT | {"input_tokens": 1, "output_tokens": 32}
    )
    rates = (
        1000
        / evalkit.estimate(study, out).table("estimates").iloc[0][["tpot_ms", "tpot_ms_high", "tpot_ms_low"]]
    )
    print("Qwen3-30B-A3B at q8_0 and 273 GB/s: {:.0f} tokens a second ({:.0f} to {:.0f})".format(*rates))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Path(sys.argv[1]).absolute() if sys.argv[1:] else AZURE)

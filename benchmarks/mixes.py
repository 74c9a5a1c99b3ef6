"""The search's per-tensor mix against the smallest preset that passes, both with an importance matrix.

    python -m benchmarks.mixes MODEL --quick q4_k_m --within 2% --out FOLDER

Both are chosen on held-out text, and then scored on other text and timed side by side. `--quick` is the preset that
the mix leans towards. The same `--out` resumes, and times them afresh.
"""

import argparse
from pathlib import Path
from unittest import mock

import pandas as pd

import evalkit
from evalkit.run import Run
from evalkit.run.search import Choice, stored_search
from evalkit.study import build_study
from evalkit.workflows.search import levers
from evalkit.workflows.search.budget import Budget
from evalkit.workflows.search.workbench import Workbench

PRESETS = ("q4_k_m", "q5_k_m", "q6_k", "q8_0")  # the smallest first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quick", default="q4_k_m")
    parser.add_argument("--within", default="2%")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    content = {
        "model": given.model,
        "reference": "f16",
        "variants": ["q8_0"],
        "sets": [{"name": "text", "kind": "text", "path": "builtin:python-docs", "limit": 12}],
        "gates": [{"set": "text", "metric": "perplexity", "within": given.within}],
        "workload": {"rate": "100/s", "input_tokens": 32, "output_tokens": 32},
        "speed": {"budget": "30s", "sweeps": False},
        "search": {"budget": "3h"},
    }
    passed_over = dict.fromkeys(("prompt_cache", "slots", "processes", "kv_cache"), lambda *_: "")
    with (
        mock.patch("evalkit.runtimes.llamacpp.LlamaCpp.worth_trying", return_value=(given.quick,)),
        mock.patch.multiple(levers, **passed_over),
    ):
        stage = evalkit.open_stage("search", build_study(content), given.out / "search")
        stage.mixes()
    log = stored_search(stage.run)
    assert log and log.best
    print(f"The search ends at {log.best.name}. {log.remarks.get('mix', '')}", flush=True)
    bench = Workbench(stage.study, stage.run, Budget(1e9, 0))
    presets = (
        Choice(parent="q8_0", runtime="llama.cpp", precision=name, label=name, imatrix=name != "q8_0")
        for name in PRESETS
    )
    preset = next(each for each in presets if bench.margin_used(each) <= 1 or each.precision == "q8_0")
    variants = {each.name: bench.variant(each).dump() for each in (Choice(parent="q8_0"), preset, log.best)}
    final = stage.study.dump() | {"variants": list(variants.values()), "search": None}
    Run(given.out / "verdict").forget_work("speed")
    run = evalkit.run_study(build_study(final), given.out / "verdict", only="quantize,quality,speed")
    quality = run.table("quality").set_index(["metric", "variant"])
    speed = run.table("speed").set_index(["scenario", "metric", "variant"])["value"].sort_index()
    perplexity = quality.loc["perplexity"]
    columns = {
        "MB": run.table("variants").set_index("variant")["size_bytes"] / 1e6,
        "KL": quality.loc["kl_divergence", "value"],
        "perplexity, % more": 100 * perplexity["delta"] / (perplexity["value"] - perplexity["delta"]),
        "verdict": run.table("gates").set_index("variant")["verdict"],
        "prefill/s": speed["single", "prefill_tokens_per_s"],
        "decode/s": speed["single", "decode_tokens_per_s"],
        "requests/s": speed["bulk", "requests_per_s"],
    }
    print(pd.DataFrame(columns).to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()

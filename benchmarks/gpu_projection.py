"""The error of speeds projected onto GPUs, each GPU left out in turn. Nothing is timed.

    python -m benchmarks.gpu_projection [published_llama_bench.csv]

It also prints the constants of evalkit/stages/cost/capacity/projection.py, refitted.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from evalkit.runtimes.llamacpp import GGUF_BITS
from evalkit.stages.cost.capacity import projection
from evalkit.stages.cost.capacity.hardware import Gpu, find_gpu

PUBLISHED = Path(__file__).resolve().parents[2] / "shared/data/benchmarks/published_llama_bench.csv"
MODELS = {"Llama-2-7B": (6.74e9, 32), "Llama-3-8B": (8.03e9, 32), "Llama-3-70B": (70.6e9, 80)}
_OTHER_NAMES = {"H100 80GB HBM3": "H100 SXM", "A100 80GB": "A100-80GB", "A100 PCIe 80GB": "A100-80GB"}
_OTHER_NAMES["A100 SXM 80GB"] = "A100-80GB SXM"


def known_gpu(name: str) -> Gpu | None:
    return find_gpu(_OTHER_NAMES.get(name, name)) or find_gpu(name.rpartition(" ")[0])


def published_rows(path: Path, phase: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The GPU, the terms and the seconds for a token, of each result on a GPU that evalkit knows."""
    rows = []
    for row in pd.read_csv(path).itertuples():
        gpu = known_gpu(row.gpu)
        parameters, layers = MODELS[row.model]
        if gpu and phase == "decode":
            weights_bytes = parameters * GGUF_BITS[row.quant.lower()] / 8
            rows.append((str(gpu), projection.decode_terms(gpu, weights_bytes, layers), 1 / row.tg_tok_s))
        elif gpu and pd.isna(row.note):  # the source's outliers are in prefill alone
            rows.append((str(gpu), projection.prefill_terms(gpu, parameters, layers), 1 / row.pp_tok_s))
    names, terms, seconds = zip(*rows, strict=True)
    return np.array(names), np.array(terms), np.array(seconds)


def _weights(terms: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    return nnls(terms / seconds[:, None], np.ones(len(seconds)))[0]


def left_out_ratios(names: np.ndarray, terms: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Measured time over projected time, each GPU projected from the others."""
    ratios = np.empty(len(names))
    for name in set(names):
        own = names == name
        ratios[own] = seconds[own] / (terms[own] @ _weights(terms[~own], seconds[~own]))
    return ratios


def calibrate(names: np.ndarray, terms: np.ndarray, seconds: np.ndarray) -> projection.Calibration:
    ratios = left_out_ratios(names, terms, seconds)
    ends = np.quantile(ratios, 0.025, method="lower"), np.quantile(ratios, 0.975, method="higher")
    return projection.Calibration(tuple(map(float, _weights(terms, seconds))), *map(float, ends))


def projection_errors(names: np.ndarray, terms: np.ndarray, seconds: np.ndarray) -> tuple[float, float]:
    """The rate's median error and the interval's coverage. A GPU has no part in its own fit or interval."""
    ratios, covered = left_out_ratios(names, terms, seconds), np.empty(len(names), bool)
    for name in set(names):
        own = names == name
        fit = calibrate(names[~own], terms[~own], seconds[~own])
        covered[own] = (fit.fast <= ratios[own]) & (ratios[own] <= fit.slow)
    return float(np.median(abs(ratios - 1))), float(covered.mean())


def main(published: Path) -> None:
    for phase in ("decode", "prefill"):
        rows = published_rows(published, phase)
        error, coverage = projection_errors(*rows)
        worst = np.quantile(abs(left_out_ratios(*rows) - 1), 0.9)
        print(f"{phase}, {len(rows[0])} results on {len(set(rows[0]))} GPUs, each left out in turn:")
        print(
            f"  median error {error:.1%} ({worst:.0%} at the 90th percentile), interval covers {coverage:.1%}"
        )
        print(f"  {calibrate(*rows)}")
    unknown = [name for name in pd.read_csv(published)["gpu"] if not known_gpu(name)]
    print(
        f"Not among evalkit's GPUs, so not used: {len(unknown)} results on {', '.join(sorted(set(unknown)))}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else PUBLISHED)

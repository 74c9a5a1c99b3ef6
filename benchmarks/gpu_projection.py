"""The error of speeds estimated for GPUs, against published results that the fit has not seen. Nothing is timed.

    python -m benchmarks.gpu_projection [FOLDER] [--write]

FOLDER holds the four published tables. `--write` renews evalkit/stages/cost/capacity/calibration.json.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from evalkit.models.shape import Shape
from evalkit.runtimes.llamacpp import GGUF_BITS
from evalkit.stages.cost.capacity import calibration, projection
from evalkit.stages.cost.capacity.calibration import Calibration
from evalkit.stages.cost.capacity.gpus import Gpu, find_gpu
from evalkit.stages.cost.capacity.vllm import VllmReplica

PUBLISHED = Path(__file__).resolve().parents[2] / "shared/data/benchmarks"
_OTHER_NAMES = {
    "A100 PCIe 80GB": "A100-80GB",
    "A100 SXM 80GB": "A100-80GB SXM",
    "Nvidia H100 GPU": "H100 SXM",
}
_OTHER_NAMES |= {"Nvidia A100 GPU": "A100", "Nvidia GH200 GPU": "GH200"}


def _model(billions: float, layers: int, hidden: int, heads: int, kv: int, wide: int, words: int) -> Shape:
    return Shape("generate", round(billions * 1e9), layers, hidden, heads, kv, 128, wide, words, 2**17)


MODELS = {  # by a part of their names, from their config.json
    "llama27b": _model(6.74, 32, 4096, 32, 32, 11008, 32000),
    "llama270b": _model(69.0, 80, 8192, 64, 8, 28672, 32000),
    "llama38b": _model(8.03, 32, 4096, 32, 8, 14336, 128256),
    "llama370b": _model(70.6, 80, 8192, 64, 8, 28672, 128256),
    "mistral7b": _model(7.24, 32, 4096, 32, 8, 14336, 32000),
    "qwen27b": _model(7.62, 28, 3584, 28, 4, 18944, 152064),
    "qwen272b": _model(72.7, 80, 8192, 64, 8, 29568, 152064),
    "qwen332b": _model(32.8, 64, 5120, 64, 8, 25600, 151936),
    "mixtral": Shape(
        "generate", 46_700_000_000, 32, 4096, 32, 8, 128, 14336, 32000, 2**15,
        expert_parameters=45_100_000_000, active_share=0.25,
    ),
}  # fmt: skip


class Rows(NamedTuple):
    gpu: np.ndarray
    model: np.ndarray
    source: np.ndarray
    terms: np.ndarray
    seconds: np.ndarray

    def where(self, keep: np.ndarray) -> "Rows":
        return Rows(*(column[keep] for column in self))

    @property
    def pair(self) -> np.ndarray:
        return np.char.add(self.gpu, self.model)


def _known(gpu: str, model: str) -> tuple[Gpu, str] | None:
    name = "".join(filter(str.isalnum, model.lower().replace("3.1", "3")))
    found = find_gpu(_OTHER_NAMES.get(gpu, gpu)), next((key for key in MODELS if key in name), None)
    return (found[0], found[1]) if found[0] and found[1] else None


def _rows(found: list[tuple[str, str, str, np.ndarray, float]]) -> Rows:
    return Rows(*map(np.array, zip(*found, strict=True)))


def llama_cpp_rows(folder: Path) -> tuple[Rows, Rows]:
    """Decode and prefill. A split gains prefill little, and that only in long prompts, so it is left out there."""
    one, decode, prefill = pd.read_csv(folder / "published_llama_bench.csv").assign(gpus=1), [], []
    names = {"precision": "quant", "tg1024_tokens_per_s": "tg_tok_s"}
    several = pd.read_csv(folder / "gpu_llamacpp_multi.csv").query("gpus > 1").rename(columns=names)
    for row in pd.concat([one, several]).itertuples():
        if known := _known(row.gpu, row.model):
            gpu, shape, source = known[0], MODELS[known[1]], "split" if row.gpus > 1 else "one GPU"
            size = shape.parameters * GGUF_BITS[row.quant.lower()] / 8
            terms = projection.decode_terms(gpu, size, shape.layers, row.gpus)
            decode.append((gpu.name, known[1], source, terms, 1 / row.tg_tok_s))
            if row.gpus == 1 and pd.isna(row.note):  # the source's outliers are in prefill alone
                terms = projection.prefill_terms(gpu, shape.parameters, shape.layers)
                prefill.append((gpu.name, known[1], source, terms, 1 / row.pp_tok_s))
    return _rows(decode), _rows(prefill)


def _wave_terms(
    replica: VllmReplica, batch: int, inputs: int, outputs: int, prompts: int
) -> np.ndarray | None:
    """For each token of an answer, in a batch that also reads so many prompts. None if it does not fit."""
    if replica.fixed_bytes + batch * replica.cache_bytes(inputs + outputs) > replica.room_bytes:
        return None
    prompt_token, answer_token, prompt_depth, answer_depth = replica.token_terms(inputs + outputs)
    step = replica.step_terms(batch) + batch * (answer_token + (inputs + outputs / 2) * answer_depth)
    return step + prompts * inputs * (prompt_token + inputs / 2 * prompt_depth) / outputs


def vllm_rows(folder: Path) -> tuple[Rows, int]:
    """Time per token under batching, and how many results were left out since their batch does not fit."""
    found, too_large = [], 0
    for row in pd.read_csv(folder / "gpu_serving.csv").fillna({"precision": "bf16"}).itertuples():
        if known := _known(row.gpu, row.model):
            replica = VllmReplica(MODELS[known[1]], row.precision, known[0], row.tp)
            terms = _wave_terms(replica, row.batch, row.input_tokens, row.output_tokens, row.batch - 1)
            too_large += terms is None
            found += (
                [] if terms is None else [(known[0].name, known[1], row.engine, terms, row.tpot_ms / 1e3)]
            )
    for row in pd.read_csv(folder / "gpu_static_batch.csv").itertuples():
        if known := _known(row.gpu, row.model):
            replica, tokens = (
                VllmReplica(MODELS[known[1]], "bf16", known[0], row.gpus),
                row.input_and_output_tokens,
            )
            terms, source = _wave_terms(replica, row.batch, tokens, tokens, row.batch), f"static {row.engine}"
            too_large += terms is None
            found += (
                [] if terms is None else [(known[0].name, known[1], source, terms, row.latency_s / tokens)]
            )
    return _rows(found), too_large


def _weights(rows: Rows) -> np.ndarray:
    """Each pair of a model and a GPU counts alike, and an error is a ratio, of which the largest count less."""
    _, pair, counts = np.unique(rows.pair, return_inverse=True, return_counts=True)
    sizes, fitted = rows.terms.max(axis=0) + 1e-30, rows.seconds
    for _ in range(5):
        scale = 1 / np.sqrt(
            fitted * rows.seconds * counts[pair] * np.maximum(abs(np.log(fitted / rows.seconds)), 0.1)
        )
        weights = nnls(rows.terms / sizes * scale[:, None], rows.seconds * scale)[0] / sizes
        fitted = rows.terms @ weights
    return weights


def _fitted(rows: Rows, by_gpu: bool) -> tuple[np.ndarray, dict[str, float]]:
    weights = _weights(rows)
    logs = pd.Series(np.log(rows.seconds / (rows.terms @ weights))).groupby([rows.gpu, rows.model]).median()
    return weights, np.exp(logs.groupby(level=0).mean() * by_gpu).to_dict()


def left_out_ratios(rows: Rows, groups: np.ndarray, by_gpu: bool) -> np.ndarray:
    """Published time over estimated time, each group estimated from the others."""
    ratios = np.empty(len(groups))
    for group in set(groups):
        own = rows.where(groups == group)
        weights, factors = _fitted(rows.where(groups != group), by_gpu)
        ratios[groups == group] = own.seconds / (own.terms @ weights) / factors.get(own.gpu[0], 1)
    return ratios


def _ends(ratios: np.ndarray) -> list[float]:
    return [np.quantile(ratios, 0.04, method="lower"), np.quantile(ratios, 0.96, method="higher")]


def calibrate(rows: Rows, by_gpu: bool) -> Calibration:
    """The ends are those of the errors with each GPU left out, and with each of a GPU's several models."""
    weights, factors = _fitted(rows, by_gpu)
    several = pd.Series(rows.model).groupby(rows.gpu).transform("nunique").to_numpy() > 1
    own_ends = _ends(left_out_ratios(rows, rows.pair, by_gpu)[several | (not by_gpu)])
    ends = _ends(left_out_ratios(rows, rows.gpu, by_gpu)) if by_gpu else own_ends
    return Calibration(weights.tolist(), ends, factors, own_ends)


def held_out(rows: Rows, groups: np.ndarray, by_gpu: bool) -> pd.DataFrame:
    """Each result's error, and whether the range holds it. A group has no part in its own fit or range."""
    parts = []
    for group in set(groups):
        fit, own = calibrate(rows.where(groups != group), by_gpu), rows.where(groups == group)
        likely, slow, fast = np.outer(fit.factors(own.gpu[0]), own.terms @ fit.weights)
        covered = (fast <= own.seconds) & (own.seconds <= slow)
        parts.append(
            pd.DataFrame({"source": own.source, "error": abs(likely / own.seconds - 1), "covered": covered})
        )
    return pd.concat(parts)


def tables(folder: Path) -> dict[str, tuple[Rows, bool]]:
    decode, prefill = llama_cpp_rows(folder)
    return {
        "llama.cpp decode": (decode, True),
        "llama.cpp prefill": (prefill, True),
        "vllm": (vllm_rows(folder)[0], False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=PUBLISHED)
    parser.add_argument("--write", action="store_true")
    given, fits = parser.parse_args(), {}
    for name, (rows, by_gpu) in tables(given.folder).items():
        fits[name] = calibrate(rows, by_gpu)._asdict()
        for left_out, groups in {"model and GPU": rows.pair, "GPU": rows.gpu}.items():
            found = held_out(rows, groups, by_gpu)
            found = pd.concat([found, found.assign(source="all")]).groupby("source")
            print(f"\n{name}, each of {len(set(groups))} left out by {left_out}")
            figures = {
                "results": ("error", "size"),
                "median_error": ("error", "median"),
                "covered": ("covered", "mean"),
            }
            print(found.agg(**figures).to_string(float_format="{:.1%}".format))
    print(f"\n{vllm_rows(given.folder)[1]} batches do not fit by evalkit's count, and are left out.")
    if given.write:
        short = json.loads(json.dumps(fits), parse_float=lambda text: float(f"{float(text):.4g}"))
        calibration.FILE.write_text(json.dumps(short, indent=1) + "\n")


if __name__ == "__main__":
    main()

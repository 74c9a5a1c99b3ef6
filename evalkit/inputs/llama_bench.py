"""The output of `llama-bench -o json`: speeds of one stream, measured on another machine."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.core.errors import InputError
from evalkit.core.text_files import read_text
from evalkit.study.variants import precision_in_name

_SETTINGS = ("n_threads", "n_gpu_layers", "n_batch", "n_ubatch", "type_k", "type_v", "flash_attn", "backends")


class BenchTest(NamedTuple):
    """Reading a prompt or writing an answer, never both."""

    input_tokens: int
    output_tokens: int
    depth: int  # tokens already in the context
    seconds: list[float]  # one for each repeat


class LlamaBench(NamedTuple):
    hardware: str
    parameters: int
    tests: list[BenchTest]


def _precision(row: dict[str, Any]) -> str | None:
    """`llama 8B Q4_K - Medium` is q4_k_m."""
    sized = re.sub(r" - (S|M|L)(mall|edium|arge)", r"_\1", row["model_type"])
    return precision_in_name(sized) or precision_in_name(row["model_filename"])


def _test(row: dict[str, Any]) -> BenchTest:
    seconds = [float(ns) / 1e9 for ns in row.get("samples_ns") or [row["avg_ns"]]]
    test = BenchTest(int(row["n_prompt"]), int(row["n_gen"]), int(row.get("n_depth", 0)), seconds)
    if min(test[:3]) < 0 or not all(0 < taken < math.inf for taken in seconds):
        raise ValueError(test)
    return test


def read_llama_bench(path: Path, precision: str | None = None) -> LlamaBench:
    """The tests of `precision`. Of several settings, such as thread counts, the fastest is taken."""
    runs: dict[tuple[Any, ...], list[BenchTest]] = defaultdict(list)
    found = set()
    try:
        for row in json.loads(read_text(path)):
            found.add(kind := _precision(row))
            test = _test(row)
            if precision in (None, kind) and bool(test.input_tokens) != bool(test.output_tokens):
                on_gpu = row.get("gpu_info") and row.get("n_gpu_layers") != 0
                hardware = row["gpu_info"] if on_gpu else f"{row['cpu_info']}, {row['n_threads']} threads"
                model = (row["model_filename"], int(row["model_n_params"]))
                runs[model, hardware, *(str(row.get(name)) for name in _SETTINGS)].append(test)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise InputError(
            f"{path}: not the output of llama-bench. Make it with 'llama-bench -o json'."
        ) from None
    if precision and found and precision not in found:
        kinds = ", ".join(sorted(map(str, found)))
        raise InputError(f"{path}: has {kinds}, not {precision}. Name the variant that was timed.")
    if len({model for model, *_ in runs}) > 1:
        raise InputError(f"{path}: times several models. Name the offer's 'variant', or time one model.")
    whole = [key for key, tests in runs.items() if any(test.input_tokens for test in tests)]
    if not whole:
        raise InputError(f"{path}: has no prompt test. Run llama-bench with -p 512 -n 128.")
    best = min(whole, key=lambda key: (-len(runs[key]), sum(min(test.seconds) for test in runs[key])))
    return LlamaBench(best[1], best[0][1], runs[best])

"""The results of `vllm bench serve --save-result`: one server under load, measured on another machine."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evalkit.core.errors import InputError
from evalkit.core.text_files import read_text, unfenced

_MOST_RESULTS = 1000
_MAKE_IT = "Make it with 'vllm bench serve --save-result'."


class BenchResult(BaseModel):
    """Only its figures are kept, and none of its texts."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_id: str = ""
    duration: float = Field(gt=0)  # seconds
    completed: int = Field(gt=0)
    failed: int = 0
    total_input_tokens: float = Field(gt=0)
    total_output_tokens: float = Field(gt=0)
    mean_ttft_ms: float = Field(gt=0)
    mean_tpot_ms: float = Field(ge=0)
    p99_ttft_ms: float = 0.0
    paced: bool = False  # by a request rate, and not only by the answers
    max_concurrency: int | None = None
    longest: tuple[float, float] = (0, 0)  # in and out, where it saved each request's

    @property
    def rps(self) -> float:
        return self.completed / self.duration

    @property
    def tokens(self) -> tuple[float, float]:
        """In and out, on average."""
        return self.total_input_tokens / self.completed, self.total_output_tokens / self.completed

    @property
    def answer_s(self) -> float:
        """From the first token to the last."""
        return self.mean_tpot_ms * max(self.tokens[1] - 1, 0) / 1e3


def _objects(text: str) -> Iterator[Any]:
    """--append-result writes one after another."""
    decoder, rest = json.JSONDecoder(), text.strip()
    while rest:
        found, end = decoder.raw_decode(rest)
        yield from found if isinstance(found, list) else [found]
        rest = rest[end:].lstrip()


def _result(saved: dict[str, Any]) -> BenchResult:
    return BenchResult.model_validate(
        saved
        | {
            "model_id": saved.get("model_id") or "",
            "failed": max(int(saved.get("num_prompts", 0)) - int(saved["completed"]), 0),
            "paced": bool(re.match(r"\d", str(saved.get("request_rate")))),
            "longest": [max(saved.get(f"{side}_lens") or [0]) for side in ("input", "output")],
        }
    )


def read_vllm_bench(path: Path) -> list[BenchResult]:
    """From a file, or from every one in a folder."""
    files = [each for each in sorted(path.glob("*.json")) if ".pytorch." not in each.name]
    results: list[BenchResult] = []
    for file in files or [path]:
        try:
            results += map(_result, _objects(unfenced(read_text(file))))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file}: {problem['loc'][0]}: {problem['msg'].lower()}. {_MAKE_IT}") from None
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise InputError(f"{file}: not a result of vllm bench serve. {_MAKE_IT}") from None
    if not 0 < len(results) <= _MOST_RESULTS:
        raise InputError(f"{path}: has {len(results):,} results. Give 1 to {_MOST_RESULTS:,}.")
    if len(models := sorted({each.model_id for each in results})) > 1:
        raise InputError(f"{path}: times several models ({', '.join(models[:4])}). Give those of one server.")
    for side, sizes in zip(
        ("input", "output"), zip(*(each.tokens for each in results), strict=True), strict=True
    ):
        if max(sizes) > 1.5 * min(sizes) + 8:
            raise InputError(
                f"{path}: its results have from {min(sizes):,.0f} to {max(sizes):,.0f} {side} tokens a request. "
                "Give those whose lengths are like your traffic's."
            )
    return results

"""Reference sets, and the gates on their metrics."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from evalkit.core.errors import suggest
from evalkit.core.units import parse_fraction
from evalkit.study.fields import Count, Folded, Fraction, Location, Name, Settings, beside_study

Kind = Literal["text", "choice", "generate", "classify", "similarity", "retrieval"]

# What each kind of set can report.
METRICS: dict[str, tuple[str, ...]] = {
    "text": (
        "perplexity", "bits_per_byte", "kl_divergence", "kl_divergence_p99", "top1_agreement",
        "cosine_to_reference",
    ),
    "choice": ("accuracy", "accuracy_norm", "flip_rate", "flips_to_wrong", "flips_to_right", "top1_agreement"),
    "generate": ("exact_match", "f1", "final_number", "rouge_l", "chrf", "bleu", "valid_json"),
    "classify": ("accuracy", "macro_f1", "flip_rate", "flips_to_wrong", "flips_to_right", "top1_agreement"),
    "similarity": ("spearman", "cosine_to_reference"),
    "retrieval": (
        "ndcg_at_10", "recall_at_10", "recall_at_100", "ndcg_at_10_reference_index", "cosine_to_reference",
    ),
}  # fmt: skip
LOWER_IS_BETTER = {
    "perplexity", "bits_per_byte", "kl_divergence", "kl_divergence_p99", "flip_rate", "flips_to_wrong",
}  # fmt: skip
DEFAULT_SET = {"name": "text", "kind": "text", "path": "builtin:python-docs"}  # of a study with no `sets`
EVALUATE_PREFIX = "evaluate:"  # evaluate:MODULE, or evaluate:MODULE:KEY where it returns several figures
_FRACTIONS = {metric for metrics in METRICS.values() for metric in metrics} - {
    "perplexity", "bits_per_byte", "kl_divergence", "kl_divergence_p99",
}  # fmt: skip

_ONLY_FOR = {
    "window": ("text",),
    "metrics": ("generate",),
    "max_tokens": ("generate",),
    "stop": ("generate",),
    "template": ("choice", "generate", "classify"),
    "few_shot": ("choice", "generate", "classify"),
    "chat": ("choice", "generate", "classify"),
    "system": ("choice", "generate", "classify"),
    "answer_base": ("choice",),
    "labels": ("classify",),
}


def _metric_name(written: object, info: ValidationInfo) -> str:
    name = str(written).strip()
    if not name.startswith(EVALUATE_PREFIX):
        return name.lower().replace("-", "_")
    module, colon, key = name.removeprefix(EVALUATE_PREFIX).partition(":")
    local = module.endswith(".py") or module.startswith((".", "~"))
    return f"{EVALUATE_PREFIX}{beside_study(module, info) if local else module}{colon}{key}"


class SetSpec(Settings):
    name: Name
    kind: Annotated[Kind, Folded]
    path: Location
    limit: Count | None = Field(None, gt=0)
    order: Annotated[Literal["shuffle", "file"], Folded] = "shuffle"
    columns: dict[str, str] = Field(default_factory=dict)  # our name for a column -> the file's
    window: Count = Field(512, ge=8)
    metrics: list[str] = Field(default_factory=lambda: ["f1", "exact_match", "rouge_l", "chrf"], min_length=1)
    max_tokens: Count = Field(128, gt=0)
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    template: str | None = None
    few_shot: int = Field(0, ge=0)
    chat: bool | None = None  # by default `generate` uses the model's chat template, and the others do not
    system: str | None = None
    answer_base: Literal[0, 1] | None = None
    labels: dict[str, str] = Field(default_factory=dict)  # a label in the file -> the model's word for it

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, dict) and "path" in given:
            return {"name": PurePosixPath(str(given["path"]).removeprefix("builtin:")).stem, **given}
        return given

    @field_validator("metrics")
    @classmethod
    def _known_metrics(cls, metrics: list[str], info: ValidationInfo) -> list[str]:
        names = list(dict.fromkeys(_metric_name(metric, info) for metric in metrics))
        for name in names:
            if name not in METRICS["generate"] and not name.startswith(EVALUATE_PREFIX):
                raise ValueError(
                    f"unknown metric '{name}'. {suggest(name, METRICS['generate'])} "
                    f"Another evaluate module is named like {EVALUATE_PREFIX}meteor."
                )
        return names

    @model_validator(mode="after")
    def _keys_fit_kind(self) -> "SetSpec":
        for key in self.model_fields_set & _ONLY_FOR.keys():
            if self.kind not in _ONLY_FOR[key]:
                raise ValueError(f"'{key}' applies to {' and '.join(_ONLY_FOR[key])} sets, not {self.kind}.")
        return self


class Gate(Settings):
    set: Name
    metric: str
    within: float | str | None = None  # a number is absolute; "2%" is relative to the reference
    at_least: Fraction | None = None
    at_most: Fraction | None = None

    _metric = field_validator("metric", mode="before")(_metric_name)

    @field_validator("within", mode="before")
    @classmethod
    def _margin(cls, within: object) -> float | str:
        fraction = parse_fraction(within)
        return f"{fraction * 100:.10g}%" if "%" in str(within) else fraction

    @model_validator(mode="after")
    def _one_bound(self) -> "Gate":
        if [self.within, self.at_least, self.at_most].count(None) != 2:
            raise ValueError("give exactly one of 'within', 'at_least' and 'at_most'.")
        bound = 0 if self.relative else self.margin or self.at_least or self.at_most or 0
        decided = bound > 1 or (bound == 1 and self.at_least is None)  # it would always pass, or never
        if self.metric in _FRACTIONS and decided:
            raise ValueError(f"{self.metric} runs from 0 to 1. For {bound:g} in 100, write {bound / 100:g}.")
        if self.metric == "perplexity" and self.at_most is not None and self.at_most < 1:
            raise ValueError("perplexity is never below 1. For a rise over the reference, write within: 2%.")
        return self

    @property
    def relative(self) -> bool:
        return isinstance(self.within, str)

    @property
    def margin(self) -> float | None:
        """`within` as a number: a fraction of the reference's value if `relative`, else in its unit."""
        return None if self.within is None else parse_fraction(self.within)

    @property
    def rule(self) -> str:
        if self.within is not None:
            return f"within {self.within}"
        return f"at least {self.at_least:g}" if self.at_most is None else f"at most {self.at_most:g}"

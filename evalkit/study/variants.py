"""A variant: one precision of one model on one runtime, or a server that is already set up."""

import re
import shlex
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from evalkit.core.errors import suggest
from evalkit.study.fields import Folded, Location, Name, Seconds, Settings, Usd, beside_study

# Bits per weight, as a first guess at the size of a file that has not been built.
TORCH_BITS = {"fp32": 32.0, "bf16": 16.0, "fp16": 16.0, "int8": 8.1, "nf4": 4.5}
GGUF_BITS = {
    "f32": 32.0, "f16": 16.0, "bf16": 16.0, "q8_0": 8.5, "q6_k": 6.6, "q5_1": 6.1, "q5_0": 5.6,
    "q5_k_m": 5.7, "q5_k_s": 5.6, "q4_1": 5.1, "q4_0": 4.6, "q4_k_m": 4.9, "q4_k_s": 4.7, "iq4_nl": 4.7,
    "iq4_xs": 4.5, "q3_k_l": 4.3, "q3_k_m": 4.0, "q3_k_s": 3.6, "iq3_m": 3.8, "iq3_s": 3.7, "iq3_xs": 3.5,
    "iq3_xxs": 3.3, "q2_k": 3.2, "q2_k_s": 3.0, "iq2_m": 2.9, "iq2_s": 2.7, "iq2_xs": 2.6, "iq2_xxs": 2.4,
    "iq1_m": 2.2, "iq1_s": 2.0, "tq2_0": 2.8, "tq1_0": 2.4, "mxfp4_moe": 8.5, "q1_0": 1.8,
    "q2_0": 2.8,
}  # fmt: skip
NEEDS_IMATRIX = {"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s"}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "float32": "fp32", "float16": "fp16",
           "bfloat16": "bf16"}  # fmt: skip
_GGUF_ONLY = ("kv_cache", "imatrix", "calibration", "gpu_layers")
_ENDPOINT_ONLY = ("api_key_env", "launch", "api", "task", "max_spend", "extra_body")

Device = Annotated[Literal["cpu", "cuda", "metal"], Folded]
Task = Literal["generate", "embed", "classify"]


def is_gguf(model: str | None) -> bool:
    return model is not None and model.lower().endswith(".gguf")


def precision_in_name(file: str) -> str | None:
    """The GGUF type that a file's name announces, as in `Model-Q4_K_M.gguf`."""
    name = PurePosixPath(file).name.lower().replace("fp16", "f16")
    found = (kind for kind in GGUF_BITS if re.search(rf"(?<![a-z0-9]){kind}(?![a-z0-9_])", name))
    return next(found, None)


def _model_location(model: str, info: ValidationInfo) -> str:
    if model.startswith(("http://", "https://")):
        raise ValueError("give a Hub id like owner/name, not a web address. A server is an 'endpoint'.")
    local = beside_study(model, info)
    return local if model.startswith((".", "~")) or Path(local).exists() else model


ModelLocation = Annotated[str, Field(min_length=1), AfterValidator(_model_location)]


class Variant(Settings):
    name: Name
    precision: str | None = None  # none: a GGUF file as it is, or an endpoint
    runtime: Literal["llama.cpp", "transformers", "endpoint"]
    model: str | None = None
    device: Device | None = None
    gpu_layers: int | None = Field(None, gt=0)
    kv_cache: Annotated[Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"], Folded] = "f16"
    imatrix: Location | None = None
    calibration: Location | None = None
    calibration_windows: int = Field(16, gt=0)
    endpoint: str | None = None
    api: Literal["chat", "completions"] = "chat"
    task: Literal["generate", "embed"] | None = None
    api_key_env: str | None = None
    launch: list[str] | None = Field(None, min_length=1)
    timeout_s: Seconds = Field(120.0, alias="timeout", gt=0)
    max_spend_usd: Usd = Field(1.0, alias="max_spend")
    extra_body: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str):
            given = {"model" if is_gguf(given) else "precision": given}
        if not isinstance(given, dict):
            return given
        given = cls.known_entries(given)
        if "endpoint" in given:
            _refuse(given, ("precision", "device", *_GGUF_ONLY), "does not apply to an endpoint")
            return {"name": given.get("model", "endpoint"), **given, "runtime": "endpoint"}
        _refuse(given, _ENDPOINT_ONLY, "needs 'endpoint', the server's address")
        if "model" in given:
            given["model"] = _model_location(str(given["model"]), info)
        if "precision" not in given:
            if not is_gguf(given.get("model")):
                raise ValueError("give a 'precision' (such as q8_0), a .gguf 'model', or an 'endpoint'.")
            _refuse(given, ("imatrix", "calibration"), "needs a 'precision' to quantize to")
            name = precision_in_name(given["model"]) or PurePosixPath(given["model"]).stem
            return {"name": name, **given, "runtime": "llama.cpp"}
        given["precision"], given["runtime"] = _precision(str(given["precision"]), given.get("runtime"))
        if given["runtime"] == "transformers":
            _refuse(given, _GGUF_ONLY, "applies only to GGUF types, which run on llama.cpp")
        return {"name": given["precision"], **given}

    @field_validator("launch", mode="before")
    @classmethod
    def _words(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("endpoint")
    @classmethod
    def _address(cls, endpoint: str) -> str:
        parts = urlsplit(endpoint)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write the server's address like http://127.0.0.1:8080/v1.")
        if parts.username or parts.password or parts.query:
            raise ValueError("keep credentials and queries out of the address; 'api_key_env' names the key.")
        return endpoint.rstrip("/")

    @field_validator("api_key_env")
    @classmethod
    def _not_a_key(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):
            raise ValueError("give the name of an environment variable (such as MY_KEY), not the key itself.")
        return name

    @model_validator(mode="after")
    def _one_source_of_importance(self) -> "Variant":
        if self.imatrix and self.calibration:
            raise ValueError("give 'imatrix' or 'calibration', not both.")
        return self


def _refuse(given: dict[str, Any], keys: tuple[str, ...], why: str) -> None:
    for key in keys:
        if key in given:
            raise ValueError(f"'{key}' {why}.")


def _precision(written: str, runtime: object) -> tuple[str, str]:
    precision = written.strip().lower().replace("-", "_")
    precision = ALIASES.get(precision, precision)
    if precision not in TORCH_BITS | GGUF_BITS:
        raise ValueError(f"unknown precision '{written}'. {suggest(precision, TORCH_BITS | GGUF_BITS)}")
    natural = "transformers" if precision in TORCH_BITS else "llama.cpp"
    if runtime in (None, natural):
        return precision, natural
    other = {
        "llama.cpp": {"fp32": "f32", "fp16": "f16", "bf16": "bf16"},
        "transformers": {"f32": "fp32", "f16": "fp16"},
    }.get(str(runtime), {})
    if precision not in other:
        raise ValueError(f"{precision} runs on {natural}, not on '{runtime}'. Leave 'runtime' out.")
    return other[precision], str(runtime)

"""A variant: one precision of one model on one runtime, or a server that is already set up."""

import pkgutil
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from evalkit.core import gguf_names
from evalkit.core.errors import suggest
from evalkit.study.fields import Count, Folded, Location, Name, Seconds, Settings, Usd, beside_study

if TYPE_CHECKING:
    from evalkit.study.sets import SetSpec

# A precision that several have runs on the first of them, unless the variant names another.
RUNTIMES = {
    "transformers": "evalkit.runtimes.torch:TRANSFORMERS",
    "llama.cpp": "evalkit.runtimes.llamacpp:LLAMA_CPP",
    "onnx": "evalkit.runtimes.onnx:ONNX",
    "openvino": "evalkit.runtimes.openvino:OPENVINO",
    "native": "evalkit.runtimes.native:NATIVE",
    "python": "evalkit.runtimes.function:PYTHON",
    "endpoint": "evalkit.runtimes.endpoint:ENDPOINT",
}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "float32": "fp32", "float16": "fp16",
            "bfloat16": "bf16"}  # fmt: skip

PREFIX_KEYS = ("query_prefix", "document_prefix")  # of the study too

MOST_GPUS = 16  # for one replica: llama.cpp's own limit
PROMPT_KEYS = ("system", "template", "few_shot")
SPEED_KEYS = ("slots", "threads", "step_tokens", "batch_wait")  # each replaces the same key of `speed`
HELD_OUT = "held-out"  # as a variant's `calibration`: the items that the sets keep out of their scoring
TENSOR_TYPES = ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "iq4_nl",
                "iq4_xs", "q3_k", "iq3_s", "q2_k")  # fmt: skip

Shots = Annotated[int, Field(ge=0)]
Device = Annotated[Literal["cpu", "cuda", "metal"], Folded]


class RuntimeTerms(Protocol):
    """What a study is read by, of `runtimes.runtime.Runtime`, which explains each."""

    name: str
    precisions: Mapping[str, float]
    synonyms: Mapping[str, str]
    keys: tuple[str, ...]
    keys_refusal: str
    chosen_by: str | None
    suffixes: tuple[str, ...]
    takes_model: bool
    prefixed: bool
    caches_prompts: bool
    remote: bool


def find_runtime(name: str) -> RuntimeTerms:
    return pkgutil.resolve_name(RUNTIMES[name])


def _runtimes() -> list[RuntimeTerms]:
    return [find_runtime(name) for name in RUNTIMES]


def precision_names() -> list[str]:
    """Every word that a study may give as a precision."""
    return [*_precisions(), *_ALIASES]


def _precisions() -> list[str]:
    return list(
        dict.fromkeys(
            precision_label(each, runtime) for runtime in _runtimes() for each in runtime.precisions
        )
    )


def precision_label(precision: str, runtime: RuntimeTerms) -> str:
    """As a study writes it."""
    return f"{runtime.name}-{precision}" if runtime.prefixed else precision


def reader_of(model: str) -> RuntimeTerms | None:
    """The runtime that takes it as a ready-made file."""
    model += ".gguf" if gguf_names.split_tag(model)[1] else ""
    return next((runtime for runtime in _runtimes() if model.lower().endswith(runtime.suffixes)), None)


def precision_in_name(file: str) -> str | None:
    """The precision that a file's name announces, as in `Model-Q4_K_M.gguf`. A bare name is a GGUF's."""
    name, runtime = PurePosixPath(file).name.lower(), reader_of(file) or find_runtime("llama.cpp")
    name = name.replace("fp16", runtime.synonyms.get("fp16", "fp16"))
    found = (kind for kind in runtime.precisions if re.search(rf"(?<![a-z0-9]){kind}(?![a-z0-9_])", name))
    return next(found, None)


def _announced(model: str) -> str | None:
    tag = gguf_names.split_tag(model)[1]
    return gguf_names.label(tag) or tag or precision_in_name(model)


def _list_runtimes(schema: dict[str, Any]) -> None:
    names = sorted(RUNTIMES, key=lambda name: (find_runtime(name).remote, name))
    schema.update(enum=names, type="string")


def _model_location(model: str, info: ValidationInfo) -> str:
    if model.startswith(("http://", "https://")):
        raise ValueError("give a Hub id like owner/name, not a web address. A server is an 'endpoint'.")
    local = beside_study(model, info)
    if model.startswith((".", "~")) or Path(local).exists():
        return local
    if (tag := gguf_names.split_tag(model)[1]) and Path(local.removesuffix(f":{tag}")).is_dir():
        return local
    # A revision belongs after the repository, also where it was written after a tag or a file.
    return re.sub(r"^([^/@:]+/[^/@:]+)(:[^@]+|/[^@]+\.gguf)(@.+)$", r"\1\3\2", model)


def _calibration(written: str, info: ValidationInfo) -> str:
    return HELD_OUT if re.fullmatch("held[-_ ]?out", written.lower()) else beside_study(written, info)


ModelLocation = Annotated[str, Field(min_length=1), AfterValidator(_model_location)]


class Variant(Settings):
    name: Name
    precision: str | None = None  # none: a GGUF file as it is, or an endpoint
    runtime: str = Field(json_schema_extra=_list_runtimes)
    model: str | None = None
    device: Device | None = None
    gpu_layers: int | None = Field(None, gt=0)
    gpus_per_replica: int = Field(1, gt=0, le=MOST_GPUS)
    kv_cache: Annotated[Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"], Folded] = "f16"
    prompt_cache: bool = False
    imatrix: Location | None = None
    calibration: Annotated[str, Field(min_length=1), AfterValidator(_calibration)] | None = None
    calibration_windows: int = Field(16, gt=0)
    tensors: dict[str, str] = Field(
        default_factory=dict
    )  # a pattern of names -> their type; the first counts
    slots: int | None = Field(None, gt=0, le=256)
    threads: int | None = Field(None, gt=0, le=1024)  # of each process
    processes: int = Field(1, gt=0, le=256)  # on one machine, each a replica
    step_tokens: Count | None = Field(None, ge=256)
    batch_wait_s: Seconds | None = Field(None, alias="batch_wait")
    query_prefix: str | None = None
    document_prefix: str | None = None
    system: str | dict[str, str] | None = None  # these three: for every set that takes them, or by set
    template: str | dict[str, str] | None = None
    few_shot: Shots | dict[str, Shots] | None = None
    thinking: bool | None = None
    python: str | None = None
    endpoint: str | None = None
    api: Literal["chat", "completions"] = "chat"
    task: Literal["generate", "embed"] | None = None
    api_key_env: str | None = None
    launch: list[str] | None = Field(None, min_length=1)
    same_model_as: Name | None = None
    timeout_s: Seconds = Field(120.0, alias="timeout", gt=0)
    max_spend_usd: Usd = Field(1.0, alias="max_spend")
    extra_body: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str):
            given = {
                "model"
                if reader_of(re.sub(r"@[^:]*(?<!\.gguf)(?<!\.onnx)$", "", given))
                else "precision": given
            }
        if not isinstance(given, dict):
            return given
        given, runtimes = cls.known_entries(given), _runtimes()
        if runtime := next((each for each in runtimes if each.chosen_by in given), None):
            others = [key for each in runtimes for key in each.keys if key not in runtime.keys]
            own = ["precision", "device", "processes", *SPEED_KEYS] if runtime.remote else ["precision"]
            _refuse(given, [*own, *others], f"does not apply to {_with_article(runtime.name)}")
            return {"name": given.get("model", runtime.name), **given, "runtime": runtime.name}
        for unchosen in (each for each in runtimes if each.chosen_by):
            _refuse(given, unchosen.keys, unchosen.keys_refusal or find_runtime("endpoint").keys_refusal)
        if "model" in given:
            given["model"] = _model_location(str(given["model"]), info)
        reader = reader_of(given.get("model", ""))
        if "precision" in given:
            wanted = given.get("runtime", reader.name if reader and reader.prefixed else None)
            given["precision"], runtime = _precision(str(given["precision"]), wanted, "runtime" in given)
            name = precision_label(given["precision"], runtime)
        elif runtime := reader:
            _refuse(given, ("imatrix", "calibration", "tensors"), "needs a 'precision' to quantize to")
            name = PurePosixPath(given["model"]).stem
            if not runtime.prefixed:
                name = _announced(given["model"]) or name
            elif (asked := str(given.get("runtime"))) in RUNTIMES and find_runtime(asked).prefixed:
                runtime = find_runtime(asked)
        else:
            raise ValueError(
                "give a 'precision' (such as q8_0), a .gguf or .onnx 'model', an 'endpoint', or 'python'."
            )
        for other in runtimes:
            _refuse(given, (key for key in other.keys if key not in runtime.keys), other.keys_refusal)
        return {"name": name, **given, "runtime": runtime.name}

    @field_validator("launch", mode="before")
    @classmethod
    def _words(cls, command: object) -> object:
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("tensors")
    @classmethod
    def _tensor_types(cls, tensors: dict[str, str]) -> dict[str, str]:
        types = {pattern: kind.strip().lower().replace("-", "_") for pattern, kind in tensors.items()}
        for pattern, kind in types.items():
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"'{pattern}' is not a regular expression: {error}.") from None
            if kind not in TENSOR_TYPES:
                raise ValueError(f"'{kind}' is no type of a tensor. {suggest(kind, TENSOR_TYPES)}")
        return types

    @field_validator("python")
    @classmethod
    def _function(cls, written: str, info: ValidationInfo) -> str:
        file, _, function = written.strip().rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise ValueError("give the file and the function that loads the model, as in serving.py:load.")
        return f"{beside_study(file, info)}:{function}"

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

    @model_validator(mode="after")
    def _processes_on_a_cpu(self) -> "Variant":
        if self.processes > 1 and self.device not in (None, "cpu"):
            raise ValueError("'processes' applies only on a CPU, since no two replicas share a GPU.")
        return self

    @model_validator(mode="after")
    def _has_a_prompt_cache(self) -> "Variant":
        if self.prompt_cache and self.remote:
            raise ValueError(
                "'prompt_cache' does not apply to an endpoint, which is timed with its cache off. For a hosted "
                "API, give its offer a 'cached_input_price'."
            )
        if self.prompt_cache and not find_runtime(self.runtime).caches_prompts:
            raise ValueError(
                f"'prompt_cache' needs llama.cpp, since evalkit has no such cache on {self.runtime}. "
                "Choose a GGUF type, such as f16 or q8_0."
            )
        return self

    def prompting(self, spec: "SetSpec") -> dict[str, Any]:
        """Those of PROMPT_KEYS in which it differs from the set, with its own values."""
        given = {key: getattr(self, key) for key in PROMPT_KEYS if key in spec.task.keys}
        own = {
            key: value.get(spec.name) if isinstance(value, dict) else value for key, value in given.items()
        }
        return {
            key: value
            for key, value in own.items()
            if value is not None and (value or None) != (getattr(spec, key) or None)
        }

    @property
    def calibration_file(self) -> str | None:
        return None if self.calibration == HELD_OUT else self.calibration

    @property
    def remote(self) -> bool:
        """Whether it is a server that is called, and not a model that evalkit loads."""
        return find_runtime(self.runtime).remote

    @property
    def takes_model(self) -> bool:
        """Whether its `model`, or else the study's, is a checkpoint or a ready-made file."""
        return find_runtime(self.runtime).takes_model

    @property
    def prefixes(self) -> dict[str, str]:
        """Those that it sets, by role. A text that is compared with its like counts as a query."""
        given = {"query": self.query_prefix, "document": self.document_prefix, "text": self.query_prefix}
        return {role: prefix for role, prefix in given.items() if prefix is not None}


def _refuse(given: dict[str, Any], keys: Iterable[str], why: str) -> None:
    for key in keys:
        if key in given:
            raise ValueError(f"'{key}' {why}.")


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def _precision(written: str, wanted: object, stated: bool) -> tuple[str, RuntimeTerms]:
    """`wanted` is the runtime that the variant has `stated`, or else that its file suggests."""
    precision = written.strip().lower().replace("-", "_")
    prefix, _, rest = precision.partition("_")
    if prefix in RUNTIMES and (named := find_runtime(prefix)).prefixed:
        rest = named.synonyms.get(rest, _ALIASES.get(rest, rest))
        if stated and wanted != named.name:
            raise ValueError(f"{written} runs on {named.name}, not on '{wanted}'. Leave 'runtime' out.")
        if rest in named.precisions:
            return rest, named
        own_names = [precision_label(each, named) for each in named.precisions]
        raise ValueError(f"unknown precision '{written}'. On {named.name} there are {', '.join(own_names)}.")
    precision = _ALIASES.get(precision, precision)
    natural = next((runtime for runtime in _runtimes() if precision in runtime.precisions), None)
    if natural is None and re.fullmatch(gguf_names.MIX, precision) and wanted in (None, "llama.cpp"):
        return gguf_names.label(precision) or precision, find_runtime(
            "llama.cpp"
        )  # a file must be found for it
    if natural is None:
        raise ValueError(f"unknown precision '{written}'. {suggest(precision, _precisions())}")
    runtime = find_runtime(str(wanted)) if str(wanted) in RUNTIMES else natural
    own = runtime.synonyms.get(precision, precision)
    if wanted not in (None, runtime.name) or own not in runtime.precisions:
        raise ValueError(f"{precision} runs on {natural.name}, not on '{wanted}'. Leave 'runtime' out.")
    return own, runtime

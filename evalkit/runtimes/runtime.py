"""What a runtime is, and what it makes of a variant. Each one is named in `study.variants.RUNTIMES`.

A study, the cost stage and the report ask runtimes what they can do, and a worker's memory and start-up are
measured. So this module, and each one that defines a runtime, import what is heavy only where it is used.
"""

from __future__ import annotations

import importlib.util
import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from evalkit.core import host, scheduler
from evalkit.core.clock import REAL_TIME, Clock
from evalkit.core.errors import InputError
from evalkit.core.files import digest, file_sha256
from evalkit.models.checkpoint import EncoderSettings
from evalkit.models.kinds import ModelKind, model_kind
from evalkit.models.shape import Shape
from evalkit.runtimes.engine import Engine, EngineSettings
from evalkit.runtimes.protocols import Network, Payload, Tokenizer

if TYPE_CHECKING:
    from evalkit.core.progress import Report
    from evalkit.models.source import Source
    from evalkit.run.manifest import BuildEntry
    from evalkit.study import Study, Variant

USABLE_MEMORY = 0.9


class Runtime:
    """One that loads models defines `build`, `model_class` and `tokenizer`. The rest has defaults."""

    name: str  # as in RUNTIMES
    label = ""  # in a sentence, if not its name
    kinds: tuple[ModelKind, ...] = ()  # of model that it runs; any, if it lists none
    extra = ""  # of evalkit, which installs its `modules`
    modules: tuple[str, ...] = ()
    prefixed = False  # its variants are written like onnx-int8, since others have the same precisions
    precisions: Mapping[str, float] = {}  # bits per weight, as a first guess at the size of a build
    synonyms: Mapping[str, str] = {}  # its own name for another runtime's precision
    keys: tuple[str, ...] = ()  # of a variant, which do not apply to every runtime
    keys_refusal = ""  # follows such a key, in a variant of another runtime
    chosen_by: str | None = None  # the key that selects it, in place of a precision
    suffixes: tuple[str, ...] = ()  # of the ready-made files that it runs
    takes_model = True  # a checkpoint or a ready-made file; otherwise it is remote, or has an `own_source`
    remote = False  # it is a server that is called, so nothing is built or loaded
    converts_to = ""  # the format that `convert` gives; none if it runs the checkpoint itself
    packages: tuple[str, ...] = ()  # whose versions a run records
    threads_by_phase = False  # prefill and decode can each have their own number of threads
    sweeps_threads = True  # a loaded model can change how many it has
    projects_to_gpus = False  # the published GPU results are of this runtime
    caches_prompts = False  # its stepper is a `CachingStepper`, so a variant may have `prompt_cache`
    process_bytes = 58e6  # of an idle worker that has imported it, as measured on Linux with a CPU build
    clock: Clock = REAL_TIME

    # Before anything is fetched

    def reads(self, suffix: str) -> bool:
        return suffix in self.suffixes

    @property
    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.modules))

    def require_installed(self, subject: str) -> None:
        if not self.is_installed:
            raise InputError(f"{subject} needs {self.label}. Install evalkit with its '{self.extra}' extra.")

    def describe(self, model: str, study: Study, original: Callable[[], Source | None]) -> Source:
        """Of a file with one of its `suffixes`. `original` is the study's own model, if that is another."""
        from evalkit.models.source import describe

        return describe(model, study.trust_remote_code)

    def calibrates(self, variant: Variant, source: Source) -> bool:
        """Whether building it takes examples of its requests, which must then not be scored."""
        return False

    def worth_trying(self, kind: ModelKind, device: str) -> Sequence[str]:
        """The precisions that a search tries, the likeliest to win first."""
        return ()

    def own_source(self, variant: Variant) -> Source:
        """Where it takes no model: the files that stand for one, and their shape."""
        raise NotImplementedError

    def check(self, variant: Variant, source: Source | None, study: Study) -> None:
        """Raises InputError where the variant could not be measured here."""

    def no_prompt_cache(self, shape: Shape) -> str:
        """Why it cannot serve this model with the prompt cache. Empty where it can."""
        if not self.caches_prompts:
            return f"{self.label or self.name} has no prompt cache"
        if not shape.kind.decodes:
            return f"{shape.kind.called} reads each input whole"
        return "a model with recurrent layers cannot be wound back to a prefix" if shape.state_values else ""

    def named_code(self, variant: Variant) -> Iterator[str]:
        """What measuring the variant would run or send away, which a study from elsewhere must not do unasked."""
        return iter(())

    def weights_bytes(self, shape: Shape, precision: str) -> int:
        """A guess, for use before the variant is built."""
        return round(shape.parameters * self.precisions[precision] / 8)

    def size_bytes(self, variant: Variant, source: Source) -> int:
        """Of the variant's weights: known for a ready-made file, and else a guess."""
        if source.header and variant.precision in (None, source.header.precision):
            return source.header.weights_bytes
        precision = variant.precision or source.exported or source.shape.kind.published
        if source.is_file and not source.repo and precision in (source.exported, "native"):
            return source.fetch().stat().st_size
        return self.weights_bytes(source.shape, precision if precision in self.precisions else "fp32")

    def downloads(self, sources: Sequence[Source], study: Study) -> dict[str, int]:
        """What it has to fetch in order to build from these, besides the models themselves. In bytes."""
        return {}

    def built_bytes(self, variants: Sequence[tuple[Variant, Source]]) -> int:
        """The disk space that building these takes at most."""
        return sum(self.size_bytes(*each) for each in variants) if self.converts_to else 0

    def memory(
        self,
        shape: Shape,
        *,
        precision: str,
        context: int,
        slots: int,
        kv_cache: str = "f16",
        weights_bytes: int | None = None,
    ) -> MemoryEstimate:
        """The peak with `slots` requests of `context` tokens each. Give `weights_bytes` once it is known."""
        return MemoryEstimate(
            weights_bytes or self.weights_bytes(shape, precision),
            shape.kv_cache_bytes(context * slots, 32),
            round(self.process_bytes + shape.activation_bytes(context * slots)),
        )

    # Building

    def fingerprint(self, device: str, precision: str = "") -> str:
        """Changes with its installed build and with the hardware, since quality belongs to those too."""
        hardware = host.cpu() if device == "cpu" else host.cpu() | host.gpu()
        return digest(self.installed(precision), device, hardware)

    def installed(self, precision: str) -> list[str | None]:
        """What tells one build of it from another, found without loading it."""
        return [installed_version(package) for package in self.packages]

    def parts(self, file: Path) -> list[Path]:
        """A file that it loads, and those beside it that belong to it."""
        return [file]

    def sha256(self, file: Path) -> str:
        """Of a file that it has made."""
        return file_sha256(file)

    def convert(self, source: Source, study: Study) -> Path:
        """Where it `converts_to` a format: the unquantized file, to be held against the original."""
        raise NotImplementedError

    def check_settings(self, original: Path, converted: Path) -> list[ConversionCheck]:
        """Of what a conversion can lose that a few short texts do not show."""
        return []

    def build(self, variant: Variant, source: Source, study: Study, report: Report) -> Artifact:
        raise NotImplementedError

    # In a worker

    def model_class(self, kind: ModelKind) -> Callable[[Build, int], LoadedModel]:
        """It takes a build and a number of threads. Importing it is timed apart from loading a model."""
        raise NotImplementedError

    def network(self, build: Build, threads: int) -> Network:
        """Where its `model_class` is one of `runtimes.networks`."""
        raise NotImplementedError

    def tokenizer(self, path: Path, trust_remote_code: bool) -> Tokenizer:
        """That of a source or a build. No weights are read."""
        raise NotImplementedError

    def policy(self, kind: ModelKind) -> int:
        """How it batches requests: one of the scheduler's policies."""
        return scheduler.PADDED

    # Once it has been timed. `engine` is the variant's row of records/engines.

    def timing_warnings(self, facts: Mapping[str, Any]) -> Iterator[str]:
        """Why it may be slower here than it could be, going by a loaded model's `facts`."""
        return iter(())

    def server_command(self, variant: str, build: BuildEntry, engine: Mapping[str, Any]) -> list[str]:
        """What serves the variant in production, as it was measured. Raises InputError where nothing does."""
        raise InputError(f"'{variant}' runs on {self.label or self.name}, so llama-server cannot serve it.")

    def opening_code(self, build: BuildEntry, threads: int) -> str:
        """Where it has no server: Python that opens the model as it was measured."""
        return ""

    def serving_notes(
        self,
        build: BuildEntry,
        engine: Mapping[str, Any],
        versions: Mapping[str, str],
        longest_tokens: float,
        shares_machine: bool,
    ) -> list[str]:
        """What whoever runs the `server_command` has to know."""
        return []


def runtime_named(name: str) -> Runtime:
    from evalkit.study.variants import find_runtime

    return cast(Runtime, find_runtime(name))


def runtime_of(variant: Variant) -> Runtime:
    return runtime_named(variant.runtime)


@cache
def installed_version(package: str) -> str | None:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name=package)), None)


def versions() -> dict[str, str]:
    """Of what a measurement depends on."""
    from evalkit.study.variants import RUNTIMES

    own = (package for name in sorted(RUNTIMES) for package in runtime_named(name).packages)
    found = {package: installed_version(package) for package in ("inference-evalkit", *own, "numpy")}
    return {"python": platform.python_version()} | {name: each for name, each in found.items() if each}


class MemoryEstimate(NamedTuple):
    weights_bytes: int
    kv_cache_bytes: int
    workspace_bytes: int
    # While a checkpoint is converted to another type, its file is resident too. That counts in a measured
    # peak, but it is not needed: a system that is short of memory takes it back.
    mapped_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_cache_bytes + self.workspace_bytes

    @property
    def peak_bytes(self) -> int:
        return self.total_bytes + self.mapped_bytes


def room_bytes(device: str | None, gpus: int = 1) -> float:
    """The memory that one variant may take."""
    each = host.gpu()["gpu_memory_bytes"] if device == "cuda" else None
    return USABLE_MEMORY * (each * gpus if each else host.memory_bytes())


class ConversionCheck(NamedTuple):
    check: str
    result: str  # same; differs (on rare input); fault; not checked
    detail: str


class Artifact(NamedTuple):
    """The files that a runtime has made of a variant."""

    path: Path  # a file, or a checkpoint's folder
    precision: str
    sha256: str
    size_bytes: int
    bits_per_weight: float
    tensor_types: Mapping[str, float]  # the share of the weights in each
    depends_on_batch: bool = False  # an input's result changes with its batch-mates
    notes: Sequence[str] = ()  # each follows the variant's name and a colon
    entry: str = ""  # the function in its file
    edition: str = ""  # changes where its results could, though its file has not


@dataclass(frozen=True)
class Build:
    """An artifact with the settings to load it, as it is handed to a worker."""

    runtime: Runtime
    path: str
    precision: str
    task: str  # the name of its kind
    context: int  # the model's own limit
    key: str = ""  # changes with the weights, their settings, the runtime's build and the device
    device: str = "cpu"
    gpu_layers: int | None = None
    kv_cache: str = "f16"
    trust_remote_code: bool = False
    encoder: EncoderSettings | None = None
    thinking: bool | None = None  # none: as its chat template has it
    folder: str = ""  # of its tokenizer or image processor
    scoring_batch: int = 0  # where batch-mates matter: the size that it is served at
    entry: str = ""
    gpus_per_replica: int = 1

    @classmethod
    def of(cls, runtime: Runtime, source: Source, path: Path, precision: str, study: Study) -> Build:
        """On the CPU, and with no key."""
        build = cls(runtime, str(path), precision, source.shape.task, source.shape.context)
        folder = str(source.folder or "")
        return replace(
            build, trust_remote_code=study.trust_remote_code, encoder=source.encoder, folder=folder
        )

    @classmethod
    def restore(cls, entry: BuildEntry) -> Build:
        encoder = EncoderSettings(**entry.encoder) if entry.encoder else None
        fields: dict[str, Any] = entry.dump() | {"runtime": runtime_named(entry.runtime), "encoder": encoder}
        return cls(**fields)

    def dump(self) -> dict[str, Any]:
        return asdict(self) | {"runtime": self.runtime.name}

    @property
    def kind(self) -> ModelKind:
        return model_kind(self.task)

    def load(self, threads: int) -> LoadedModel:
        """Only in a worker."""
        return self.runtime.model_class(self.kind)(self, threads)


class TokenizerFile(NamedTuple):
    runtime: Runtime
    path: Path
    key: str  # changes with its content
    trust_remote_code: bool
    most_tokens: int = 0  # of a reranker's pair

    def load(self) -> Tokenizer:
        """Only in a worker that loads no model."""
        if not self.trust_remote_code:
            # transformers imports torch wherever it finds it, which takes longer than all the rest.
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        return self.runtime.tokenizer(self.path, self.trust_remote_code)


class LoadedModel(ABC):
    """What timing and serving need. `LanguageModel` and `Encoder` add what scoring does."""

    tokenizer: Tokenizer

    def __init__(self, build: Build) -> None:
        self.build = build

    @abstractmethod
    def tokenize(self, payload: Payload) -> list[int]:
        """An entry for each of the request's units of work."""

    @abstractmethod
    def engine(self, settings: EngineSettings) -> Engine: ...

    @abstractmethod
    def set_threads(self, prefill: int, decode: int) -> None: ...

    def facts(self) -> dict[str, Any]:
        """Where the layers really are, and what the runtime was built with."""
        return {"placement": "CPU", "build_features": []}

"""manifest.json, typed. Every part may be missing, since stages fill it in one by one."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

Json = dict[str, Any]


class Entry(BaseModel):
    """Keys that a later release adds are kept, and what was never set is not written."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __bool__(self) -> bool:
        """Whether it holds anything, as with the JSON behind it."""
        return bool(self.model_fields_set)

    def dump(self) -> Json:
        return self.model_dump(mode="json", exclude_unset=True)


class RequestEntry(Entry):
    """The study as it was asked for, with no defaults filled in."""

    study: Json = Field(default_factory=dict)
    study_file: str | None = None
    folder: str = ""  # what the study's paths are relative to
    overrides: Json = Field(default_factory=dict)


class NoteEntry(Entry):
    text: str
    warning: bool = False


class LogEntry(Entry):
    start: str | None = None  # ISO 8601
    notes: list[str] = Field(default_factory=list)
    sha256: str | None = None


class Hardware(Entry):
    cpu: str = ""
    instruction_sets: list[str] = Field(default_factory=list)
    cores: int = 1
    ram_bytes: int | None = None
    gpu: str | None = None
    gpu_memory_bytes: int | None = None
    gpu_driver: str | None = None
    system: str = ""


class ModelEntry(Entry):
    sha256: str | None = None  # none if it could not be fetched
    shape: Json = Field(default_factory=dict)  # the fields of models.shape.Shape
    commit: str | None = None
    precision: str = ""  # in an estimate, where it is quantized already
    size_bytes: int | None = None  # of such a GGUF


class BuildEntry(Entry):
    """The fields of runtimes.runtime.Build."""

    runtime: str = ""
    path: str = ""
    precision: str = ""
    task: str = ""
    context: int = 0
    key: str = ""
    device: str = "cpu"
    gpu_layers: int | None = None
    kv_cache: str = "f16"
    trust_remote_code: bool = False
    encoder: Json | None = None
    thinking: bool | None = None
    folder: str = ""
    scoring_batch: int = 0
    entry: str = ""
    gpus_per_replica: int = 1


class TokenizerEntry(Entry):
    path: str
    sha256: str


class TokenPrices(NamedTuple):
    """Dollars a million tokens, which bound what measuring an endpoint may spend."""

    input_usd: float
    output_usd: float
    tiers: list[tuple[int, float, float]]  # in rising order: above so many input tokens, these two
    usd_per_request: float = 0.0


class VariantEntry(Entry):
    """One that was built has `build`, `sha256` and `tokenizer`, an endpoint `usd_per_mtok`, and a lost one none."""

    model: str | None = None  # what says whether two variants are of one model
    build: BuildEntry | None = None
    sha256: str | None = None
    tokenizer: TokenizerEntry | None = None
    usd_per_mtok: list[float] = Field(default_factory=list)  # in and out, where an offer prices it
    price_tiers: list[tuple[int, float, float]] = Field(
        default_factory=list
    )  # the same, above so many tokens in
    usd_per_request: float = 0.0  # on top of those
    prefixes: dict[str, str] = Field(
        default_factory=dict
    )  # an endpoint's, by role; a build has its encoder's


class SetEntry(Entry):
    kind: str = ""
    sha256: str = ""
    labelled: bool = False


class FailureEntry(Entry):
    status: str
    error: str
    of: str | None  # the variant and its build at the time


class Listings(Entry):
    """What was taken from price lists, benchmarks and Terraform, so that the folder stands without them."""

    prices: dict[str, Json] = Field(default_factory=dict)
    llama_bench: Json = Field(default_factory=dict)
    vllm_bench: dict[str, list[Json]] = Field(default_factory=dict)  # by file
    terraform: dict[str, Json] = Field(default_factory=dict)  # by path: its machines, and notes on them
    notes: list[str] = Field(default_factory=list)


class Origin(Entry):
    """How one machine of a merged run was measured."""

    created: str | None = None
    command: str | None = None
    variants: dict[str, VariantEntry] | None = None


class NodeEntry(Entry):
    keys: list[str]  # of its runtimes' builds
    hardware: str


class Manifest(Entry):
    format_version: int | None = None  # none in a folder that holds no run
    request: RequestEntry = RequestEntry()
    study: Json | None = None  # with its defaults filled in; study.stored_study reads it
    defaults: list[str] = Field(default_factory=list)
    command: str | None = None  # repeats the run
    afterwards: list[str] = Field(default_factory=list)  # commands that follow it, in a merged run
    given_by: dict[str, list[str]] = Field(
        default_factory=dict
    )  # by stage: the overrides that its notebook gave
    written: Json = Field(default_factory=dict)  # the study file without them, when a notebook last read it
    own_notebook: str | None = None  # the user's own, which last saved the report from JupyterLab
    created: str | None = None
    dated: str | None = None  # the folder's name, if evalkit chose it
    estimated: bool = False  # made from configs alone, by `evalkit estimate`
    seal: str | None = None
    stages: dict[str, str] = Field(default_factory=dict)  # a fingerprint of what each was measured under
    notes: dict[str, list[NoteEntry]] = Field(default_factory=dict)  # by stage
    traffic: LogEntry = LogEntry()
    hardware: dict[str, Hardware] = Field(default_factory=dict)  # by machine
    versions: dict[str, dict[str, str]] = Field(default_factory=dict)  # by machine and package
    models: dict[str, ModelEntry] = Field(default_factory=dict)
    variants: dict[str, VariantEntry] = Field(default_factory=dict)
    failures: dict[str, dict[str, FailureEntry]] = Field(default_factory=dict)  # by variant and stage
    data: dict[str, SetEntry] = Field(default_factory=dict)
    listings: Listings | None = None
    merged: dict[str, Origin] | None = None  # by machine
    cluster: str | None = None  # the Ray address
    node: NodeEntry | None = None  # in the folder of one kind of node

    def variant(self, name: str, machine: str | None = None) -> VariantEntry:
        """In a merged run, each machine has its own build."""
        origin = (self.merged or {}).get(machine or "")
        return ((origin.variants or {}) if origin else self.variants).get(name, VariantEntry())

    @property
    def build_keys(self) -> dict[str, str]:
        return {name: entry.build.key for name, entry in self.variants.items() if entry.build}

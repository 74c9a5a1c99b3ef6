"""Ways to pay for serving: this machine, other machines, hosted APIs."""

import datetime
import pkgutil
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from evalkit.core.errors import suggest
from evalkit.core.units import MONTH_S, parse_usd_per_month
from evalkit.study.fields import (
    Bytes,
    BytesPerS,
    Count,
    Folded,
    Fraction,
    Increase,
    Location,
    Name,
    Number,
    Price,
    Rate,
    Seconds,
    Settings,
    Usd,
    UsdPerMonth,
    UsdPerMtok,
    UsdPerRequest,
    UsdRange,
)
from evalkit.study.variants import MOST_GPUS, find_runtime

# The kinds of offer, by the key that selects each. The last that an offer gives wins, and with none the first.
# A key that is no field of `Offer` holds the `terms` that its kind declares.
PRICINGS = {
    "price": "evalkit.stages.cost.pricing.machines:Rented",
    "scale_to_zero": "evalkit.stages.cost.pricing.machines:Serverless",
    "autoscale": "evalkit.stages.cost.pricing.machines:Autoscaled",
    "owned": "evalkit.stages.cost.pricing.machines:Purchased",
    "request_price": "evalkit.stages.cost.pricing.per_token:PerToken",
    "input_price": "evalkit.stages.cost.pricing.per_token:PerToken",
    "output_price": "evalkit.stages.cost.pricing.per_token:PerToken",
}

Terms = TypeVar("Terms", bound=Settings)
GateName = Annotated[Literal["quality", "memory", "latency", "availability"], Folded]

_MOST_USD_PER_KWH = 5
_RENTED_ONLY = ("price", "spot", "scale_to_zero", "autoscale", "billing_step")
_SPEEDS = ("capacity", "llama_bench", "vllm_bench")
_MACHINES_ONLY = (
    *_RENTED_ONLY,
    *_SPEEDS,
    "owned",
    "share",
    "vcpus",
    "gpu",
    "engine",
    "precision",
    "terraform",
)
_IN_TERRAFORM = (*_SPEEDS, "catalog", "price", "owned", "vcpus", "ram", "gpu", "gpus")
VLLM, LLAMA_CPP = "vllm", "llama.cpp"
VLLM_PRECISIONS = ("bf16", "fp16", "fp8", "int4", "fp4")
_SAME_PRECISION = {"bfloat16": "bf16", "float16": "fp16", "nvfp4": "fp4", "mxfp4": "fp4"}
_SAME_PRECISION |= dict.fromkeys(("awq", "gptq", "w4a16", "4bit", "4_bit"), "int4")
# Providers' words for a mode, as the name of a kind of model. Any other word is such a name itself.
MODES = {
    "chat": "generate",
    "completion": "generate",
    "responses": "generate",
    "embedding": "embed",
    "embeddings": "embed",
}


def _kind_of_model(mode: str) -> str:
    return MODES.get(mode.lower(), mode.lower())


def _engine(written: object) -> object:
    word = re.sub(r"[^a-z]", "", str(written).lower())
    return {"vllm": VLLM, "llamacpp": LLAMA_CPP, "llamaserver": LLAMA_CPP}.get(word, written)


def _precision(written: str) -> str:
    word = written.lower().replace("-", "_")
    word, known = _SAME_PRECISION.get(word, word), [*VLLM_PRECISIONS, *find_runtime(LLAMA_CPP).precisions]
    if word not in known:
        raise ValueError(f"unknown precision '{written}'. {suggest(word, known)}")
    return word


def _year_first(written: object) -> object:
    if not re.match(r"\d{4}-\d\d-\d\d", str(written)):
        raise ValueError(f"cannot read {written!r} as a date. Write it like 2025-03-14.")
    return str(written)[:10]


class Owned(Settings):
    """A machine that is bought. Engineering time is for the whole fleet, and the rest for each machine."""

    purchase_usd: Usd = Field(alias="purchase")
    replace_after_s: Seconds = Field(36 * MONTH_S, alias="replace_after", ge=MONTH_S)
    watts: Number | None = Field(None, gt=0)
    usd_per_kwh: UsdRange | None = Field(None, alias="energy_price")
    cooling: Increase = 0.0  # on top of the machine's own power
    support_usd_per_month: UsdPerMonth = Field(0.0, alias="support")
    software_usd_per_month: UsdPerMonth = Field(0.0, alias="software")
    engineering_usd_per_month: UsdPerMonth = Field(0.0, alias="engineering")

    @model_validator(mode="after")
    def _power_has_a_price(self) -> "Owned":
        if (self.watts is None) != (self.usd_per_kwh is None):
            raise ValueError("give 'watts' and 'energy_price' (dollars a kWh) together.")
        if self.usd_per_kwh and (usd := self.usd_per_kwh[1]) > _MOST_USD_PER_KWH:
            raise ValueError(f"'energy_price' is in dollars a kWh. For {usd:g} cents, write {usd / 100:g}.")
        return self


class ScaleToZero(Settings):
    idle_s: Seconds = Field(alias="idle")  # billed after the last request, before the replica stops


class Autoscale(Settings):
    least: int = Field(1, alias="min", ge=1, le=100_000)  # machines
    idle_s: Seconds = Field(300.0, alias="idle", le=86_400)  # that a machine stays after it was last needed


class Tier(Settings):
    """The prices of all the tokens of a request whose input is longer than `above`."""

    above_tokens: Count = Field(alias="above", gt=0)
    input_usd_per_mtok: UsdPerMtok | None = Field(None, alias="input_price")
    output_usd_per_mtok: UsdPerMtok | None = Field(None, alias="output_price")


class Availability(Settings):
    spares: int = Field(0, ge=0, le=1000)
    after_failure: Fraction | None = Field(None, gt=0, le=1)  # of the peak, with one machine down
    recovery_s: Seconds | None = Field(None, alias="recovery", gt=0)


def _declared_terms() -> dict[str, type[Settings]]:
    fields = {field.alias or name for name, field in Offer.model_fields.items()}
    return {key: pkgutil.resolve_name(kind).terms for key, kind in PRICINGS.items() if key not in fields}


class Machine(Settings):
    """The machine that this run measures."""

    model_config = ConfigDict(extra="allow")  # only the keys of PRICINGS get past `known_entries`

    name: Name = "local"
    catalog: str | None = None  # an id in a price list, which fills in the keys that are left out
    price: Price | None = None
    source: str | None = None
    date: Annotated[datetime.date, BeforeValidator(_year_first)] | None = None
    billing_step_s: Seconds | None = Field(None, alias="billing_step", gt=0)
    spot: bool = False
    scale_to_zero: ScaleToZero | None = None
    autoscale: Autoscale | None = None
    share: Fraction | None = Field(None, gt=0, le=1)
    owned: Owned | None = None
    cold_start_s: Seconds | None = Field(None, alias="cold_start")
    vcpus: float | None = Field(None, gt=0, le=4096)
    cpu_baseline: Fraction | None = Field(None, gt=0, le=1)  # what a burstable plan sustains
    ram_bytes: Bytes | None = Field(None, alias="ram", gt=0)
    gpu: str | None = None
    gpus: int = Field(1, gt=0)
    gpus_per_replica: int | None = Field(None, gt=0, le=MOST_GPUS)
    gpu_memory_bytes: Bytes | None = Field(None, alias="gpu_memory", gt=0)  # of one GPU
    bandwidth_bytes_per_s: BytesPerS | None = Field(None, alias="memory_bandwidth", gt=0)
    tflops: Number | None = Field(None, gt=0)
    assume: list[GateName] = Field(default_factory=list)

    @field_validator("autoscale", mode="before")
    @classmethod
    def _switch(cls, given: object) -> object:
        return ({} if given else None) if isinstance(given, bool) else given

    @classmethod
    def study_keys(cls) -> list[str]:
        return [*(field.alias or name for name, field in cls.model_fields.items()), *_declared_terms()]

    @classmethod
    def known_entries(cls, given: dict[Any, Any]) -> dict[str, Any]:
        declared = _declared_terms()
        common = super().known_entries({key: value for key, value in given.items() if key not in declared})
        return common | {key: given[key] for key in declared if given.get(key) is not None}

    @classmethod
    def _cure(cls, key: str, known: list[str]) -> str:
        return super()._cure(key, cls.study_keys())

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core)
        own = handler.resolve_ref_schema(schema)
        own["additionalProperties"] = False
        for key, terms in _declared_terms().items():
            own["properties"][key] = handler(terms.__pydantic_core_schema__)
        return schema

    @model_validator(mode="after")
    def _read_terms(self, info: ValidationInfo) -> "Machine":
        given = self.model_extra or {}
        for key, terms in _declared_terms().items():
            if key in given:  # read under its key, so that an error names the whole place
                reader = TypeAdapter(dict[str, terms])  # type: ignore[valid-type]
                given |= reader.validate_python({key: given[key]}, context=info.context)
        return self

    def terms(self, declared: type[Terms]) -> Terms:
        """What it gives under the key of the kind of offer that declares these."""
        return next(each for each in (self.model_extra or {}).values() if isinstance(each, declared))

    @model_validator(mode="after")
    def _one_way_to_pay(self) -> "Machine":
        if self.owned and (key := self._first_given(_RENTED_ONLY)):
            raise ValueError(f"'{key}' is for a rented machine, and this one is 'owned'. Remove one.")
        if self.share and (key := self._first_given(("spot", "scale_to_zero", "autoscale"))):
            raise ValueError(f"a 'share' is of a machine that is always on. Remove it or '{key}'.")
        return self

    def _first_given(self, keys: tuple[str, ...]) -> str | None:
        given = self.given_keys
        return next((key for key in keys if key in given), None)

    @property
    def given_keys(self) -> set[str]:
        return {key for key, value in self.dump().items() if value is not False}

    @property
    def usd_per_month(self) -> float | None:
        return None if self.price is None else parse_usd_per_month(self.price)

    @property
    def has_gpu(self) -> bool:
        return self.gpu is not None or self.gpu_memory_bytes is not None


class Offer(Machine):
    name: Name
    variant: Name | None = None
    capacity_rps: Rate | None = Field(None, alias="capacity", gt=0)
    llama_bench: Location | None = None
    vllm_bench: Location | None = None
    engine: Annotated[Literal["vllm", "llama.cpp"], BeforeValidator(_engine)] | None = None
    precision: Annotated[Name, AfterValidator(_precision)] | None = None
    terraform: Location | None = None
    resources: list[Name] = Field(default_factory=list)  # patterns of its addresses
    input_usd_per_mtok: UsdPerMtok | None = Field(None, alias="input_price")
    output_usd_per_mtok: UsdPerMtok | None = Field(None, alias="output_price")
    tiers: list[Tier] = Field(default_factory=list)
    batch_input_usd_per_mtok: UsdPerMtok | None = Field(None, alias="batch_input_price")
    batch_output_usd_per_mtok: UsdPerMtok | None = Field(None, alias="batch_output_price")
    cached_input_usd_per_mtok: UsdPerMtok | None = Field(None, alias="cached_input_price")
    cache_write_usd_per_mtok: UsdPerMtok | None = Field(None, alias="cache_write_price")
    cache_min_tokens: Count | None = Field(None, ge=0)
    usd_per_request: UsdPerRequest | None = Field(None, alias="request_price")
    mode: Annotated[Name, AfterValidator(_kind_of_model)] | None = None
    max_input_tokens: Count | None = Field(None, gt=0)
    max_output_tokens: Count | None = Field(None, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"catalog": given}
        if isinstance(given, dict) and given.get("catalog"):
            return {"name": given["catalog"], **given}
        if isinstance(given, dict) and given.get("terraform"):
            return {"name": PurePath(str(given["terraform"])).name[:100] or "terraform", **given}
        return given

    @model_validator(mode="after")
    def _one_kind(self) -> "Offer":
        if (self.by_the_token or self.usd_per_request is not None) and (
            key := self._first_given(_MACHINES_ONLY)
        ):
            unit = "token" if self.by_the_token else "request"
            raise ValueError(f"'{key}' does not apply to an offer that is priced by the {unit}. Remove it.")
        if len(speeds := [key for key in _SPEEDS if key in self.given_keys]) > 1:
            raise ValueError(f"give '{speeds[0]}' or '{speeds[1]}', not both.")
        if self.terraform and (key := self._first_given(_IN_TERRAFORM)):
            raise ValueError(
                f"'{key}' is of one machine, and 'terraform' may name many. List that one apart."
            )
        if self.resources and not self.terraform:
            raise ValueError("'resources' picks from 'terraform'. Give that, or remove it.")
        return self

    @model_validator(mode="after")
    def _engine_suits(self) -> "Offer":
        if self.variant and self.precision:
            raise ValueError("a 'variant' has its own precision. Remove it or 'precision'.")
        own = VLLM_PRECISIONS if self.served_by == VLLM else find_runtime(LLAMA_CPP).precisions
        if self.precision and self.precision not in own:
            usual = ", ".join(VLLM_PRECISIONS if self.served_by == VLLM else ("f16", "q8_0", "q4_k_m"))
            raise ValueError(f"{self.served_by} does not run {self.precision}. It has {usual}.")
        if (self.vllm_bench and self.engine == LLAMA_CPP) or (self.llama_bench and self.engine == VLLM):
            raise ValueError(f"its benchmark is not of {self.engine}. Remove 'engine'.")
        return self

    @field_validator("resources", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @property
    def has_a_speed(self) -> bool:
        """Declared, or from a benchmark."""
        return bool(self.capacity_rps or self.llama_bench or self.vllm_bench)

    @property
    def served_by(self) -> str | None:
        """The engine that it names, or that its other keys imply."""
        if self.engine or not (self.precision or self.vllm_bench):
            return self.engine
        return VLLM if self.vllm_bench or self.precision in VLLM_PRECISIONS else LLAMA_CPP

    @property
    def by_the_token(self) -> bool:
        return self.input_usd_per_mtok is not None or self.output_usd_per_mtok is not None

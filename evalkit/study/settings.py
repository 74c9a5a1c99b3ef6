"""The study as a whole, and the rules that tie its parts together."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from evalkit.core.errors import suggest
from evalkit.study.fields import (
    CONFIRM_S,
    ConfirmTime,
    Folded,
    Fraction,
    IncreaseRange,
    Location,
    LocationOrAddress,
    Name,
    Seconds,
    Settings,
)
from evalkit.study.function_metric import FunctionMetric
from evalkit.study.nodes import NodeKind
from evalkit.study.offers import Availability, Machine, Offer
from evalkit.study.services import MOST_LINKS, MOST_SERVICES, Link, check_whole
from evalkit.study.sets import DEFAULT_SET, Gate, SetSpec
from evalkit.study.variants import Device, ModelLocation, Variant
from evalkit.study.workload import Slo, Speed, Workload

MAX_GROWTH = 10.0


class ReportSettings(Settings):
    texts: bool = True  # false leaves the user's prompts and the models' answers out, for sharing


class Search(Settings):
    budget_s: Seconds = Field(600.0, alias="budget", gt=0)


class Study(Settings):
    name: Name = "study"
    model: ModelLocation | None = None
    reference: Name | None = None  # after validation, the name of one of `variants`
    device: Device = "cpu"
    query_prefix: str | None = None
    document_prefix: str | None = None
    variants: list[Variant] = Field(default_factory=list)
    sets: list[SetSpec] = Field(default_factory=list)
    gates: list[Gate] = Field(default_factory=list)
    early_stop: bool = False
    search: Search | None = None
    workload: Workload = Workload()
    slo: Slo = Slo()
    speed: Speed = Speed()
    confirm_s: ConfirmTime = Field(CONFIRM_S, alias="confirm")
    machine: Machine = Machine()
    nodes: list[NodeKind] = Field(default_factory=list)  # of a Ray cluster, in place of `machine`
    offers: list[Offer] = Field(default_factory=list)
    price_lists: list[LocationOrAddress] = Field(default_factory=list)  # searched before the built-in catalog
    availability: Availability = Availability()
    growth: IncreaseRange = (0.0, 0.0)  # of traffic in a year, low and high, for the five-year cost
    max_utilization: Fraction = Field(0.7, gt=0, le=1)
    routing: Annotated[Literal["round_robin", "random"], Folded] = "round_robin"
    self_hosted_only: bool = False
    report: ReportSettings = ReportSettings()
    baseline: Location | None = None  # a run folder that each new run is compared with
    keep: int | None = Field(None, gt=0)  # dated run folders; by default all stay
    seed: int = Field(0, ge=0)
    trust_remote_code: bool = False
    allow_conversion_faults: bool = False
    llama_cpp_source: Location | None = None
    # Each as it is dumped, once `build_study` has read it.
    services: dict[str, dict[str, Any]] = Field(default_factory=dict, max_length=MOST_SERVICES)
    chain: list[Link] = Field(default_factory=list, max_length=MOST_LINKS)
    share_machines: bool = True

    @model_validator(mode="before")
    @classmethod
    def _reference_is_a_variant(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or given.get("reference") is None:
            return given
        listed = given.get("variants") or []
        try:
            variants = [Variant.model_validate(entry, context=info.context) for entry in listed]
        except (ValueError, TypeError):
            return {**given, "reference": None}  # the variant's own error follows, with its place
        names = [variant.name for variant in variants]
        written = given["reference"]
        if not isinstance(written, dict) and str(written) in names:
            return given
        try:
            reference = Variant.model_validate(written, context=info.context)
        except ValueError as error:
            if isinstance(written, dict):
                raise ValueError(f"reference: {error.errors()[0]['msg']}") from None  # type: ignore[attr-defined]
            raise ValueError(
                f"reference: '{written}' is neither a variant's name nor a precision. "
                f"{suggest(str(written), [*names, 'fp32', 'f16'])}"
            ) from None
        extra = [] if reference in variants else [written]
        return {**given, "reference": reference.name, "variants": [*extra, *listed]}

    @field_validator("search", mode="before")
    @classmethod
    def _switch_or_budget(cls, given: Any) -> Any:
        if isinstance(given, bool):
            return {} if given else None
        return {"budget": given} if isinstance(given, str | int | float) else given

    @field_validator("gates", mode="before")
    @classmethod
    def _functions_by_name(cls, gates: Any, info: ValidationInfo) -> Any:
        """A gate may give only a function's name. Its set has the rest."""
        listed = {
            (spec.name, named.function.lower()): name
            for spec in info.data.get("sets", ())
            for name, named in spec.functions.items()
        }

        def in_full(gate: Any) -> Any:
            if not isinstance(gate, dict):
                return gate
            written = str(gate.get("metric")).strip()
            function = named.function if (named := FunctionMetric.parse(written)) else written
            name = listed.get((str(gate.get("set")).strip(), function.lower()))
            return gate | {"metric": name} if name else gate

        return [in_full(gate) for gate in gates] if listed and isinstance(gates, list) else gates

    @model_validator(mode="after")
    def _consistent(self) -> "Study":
        if self.services:
            check_whole(self)
        elif self.chain or not self.share_machines:
            raise ValueError("'chain' and 'share_machines' need 'services'.")
        elif not (self.model or self.variants or self.offers):
            raise ValueError("there is nothing to study. Give a 'model', 'variants' or 'offers'.")
        for key in ("variants", "sets", "offers", "nodes"):
            for name, count in Counter(entry.name for entry in getattr(self, key)).items():
                if count > 1:
                    raise ValueError(f"{key}: two are named '{name}'. Give one a 'name' of its own.")
        if self.machine.name in (offer.name for offer in self.offers):
            raise ValueError(f"offers: '{self.machine.name}' is the machine's name too. Rename one.")
        for variant in self.variants:
            if variant.takes_model and not (variant.model or self.model):
                raise ValueError(f"variants: '{variant.name}' has no model. Add 'model' to it or the study.")
        if (self.sets or self.gates) and not (self.model or self.variants):
            raise ValueError("'sets' and 'gates' need a 'model' or 'variants' to be measured on.")
        if self.growth[1] > MAX_GROWTH:
            raise ValueError(f"growth: over {MAX_GROWTH:,.0%} a year, which is the limit. Lower it.")
        if self.model or self.variants:
            self._check_gates()
        return self

    def _check_gates(self) -> None:
        sets = {spec.name: spec for spec in self.sets or [SetSpec.model_validate(DEFAULT_SET)]}
        for index, gate in enumerate(self.gates):
            if gate.set not in sets:
                raise ValueError(f"gates.{index}: there is no set '{gate.set}'. {suggest(gate.set, sets)}")
            spec = sets[gate.set]
            known = [*(metric.name for metric in spec.task.metrics), *spec.listed_metrics]
            if gate.metric not in known and (named := FunctionMetric.parse(gate.metric)):
                raise ValueError(f"gates.{index}: add {named.function} to the 'metrics' of '{gate.set}' too.")
            if gate.metric not in known:
                raise ValueError(
                    f"gates.{index}: a {spec.kind} set has no metric '{gate.metric}'. "
                    f"{suggest(gate.metric, dict.fromkeys(known))}"
                )
        if self.workload.prompts and self.workload.prompts not in sets:
            raise ValueError(f"workload.prompts: name a set. {suggest(self.workload.prompts, sets)}")

    @property
    def folder_name(self) -> str:
        return "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in self.name)

    def prompted_set(self, variant: Variant) -> SetSpec | None:
        """The set that shows how much longer the variant's own prompt makes a request, if it has one."""
        named = (spec for spec in self.sets if self.workload.prompts in (None, spec.name))
        return next((spec for spec in named if variant.prompting(spec)), None)

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.variants if variant.name == name)

    def speed_of(self, variant: Variant) -> Speed:
        """With the variant's own settings in their place."""
        keys = {"slots", "threads", "step_tokens", "batch_wait_s"}
        own = {key: value for key in keys if (value := getattr(variant, key)) is not None}
        return self.speed.model_copy(update=own)

    def metrics_of(self, spec: SetSpec) -> list[str]:
        """The metrics that a set lists, and those that a gate asks for."""
        gated = [gate.metric for gate in self.gates if gate.set == spec.name]
        return list(dict.fromkeys([*spec.listed_metrics, *gated]))

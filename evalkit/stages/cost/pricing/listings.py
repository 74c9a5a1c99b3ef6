"""Offers, with what they take from price lists, benchmarks and Terraform filled in."""

import datetime
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from evalkit.core.errors import InputError, suggest
from evalkit.core.findings import Finding
from evalkit.inputs.downloads import cached_copy, fetched_on, is_address, refresh
from evalkit.inputs.llama_bench import BenchTest, LlamaBench, read_llama_bench
from evalkit.inputs.prices import CATALOG, Listing, read_price_list
from evalkit.inputs.skypilot import with_gpus
from evalkit.inputs.terraform import Stack, read_terraform
from evalkit.inputs.vllm_bench import BenchResult, read_vllm_bench
from evalkit.models.kinds import MODEL_KINDS
from evalkit.run import Run
from evalkit.run.decision import Deployed
from evalkit.run.manifest import Listings, Manifest
from evalkit.stages.cost.capacity.gpus import GPUS, gpu_of
from evalkit.stages.cost.pricing import deployed, price_keys, pricing_of
from evalkit.stages.cost.wording import capacity as say
from evalkit.study import Machine, Offer, Study
from evalkit.study.offers import MODES, VLLM

STALE_DAYS = 180
_USUAL_CACHE_MIN_TOKENS = 1024  # OpenAI's, where a list has a cached rate and no minimum
_OTHER_MODES = (  # LiteLLM's, for work that no study measures
    "audio_speech", "audio_transcription", "image_edit", "image_generation", "moderation", "ocr", "realtime",
    "search", "vector_store", "video_generation",
)  # fmt: skip


class Offers(NamedTuple):
    machine: Offer
    others: list[Offer]
    benches: dict[str, LlamaBench]  # by offer
    notes: list[str]  # what was dropped or assumed in reading the price lists
    taken: Listings
    vllm_benches: dict[str, list[BenchResult]]  # by offer
    deployed: list[Deployed]


@cache
def _catalog() -> dict[str, Listing]:
    listings = read_price_list(CATALOG).listings
    return {name.partition("/")[2]: listing for name, listing in listings.items()} | listings


def _filled(given: dict[str, Any], listing: Listing, where: str) -> Offer:
    listing = dict(listing)
    spot_price, _ = listing.pop("spot_price", None), listing.pop("gpus_apart", None)
    if price_keys() & given.keys():  # the list no longer vouches for the price
        dropped = {"source", "date", "price", "owned", *given, *(f"batch_{key}" for key in given)}
        dropped |= {"cached_input_price", "cache_write_price"} if "input_price" in given else set()
        listing = {key: value for key, value in listing.items() if key not in dropped}
        if "tiers" in listing:
            listing["tiers"] = [
                {key: tier[key] for key in tier.keys() - dropped} for tier in listing["tiers"]
            ]
    elif given.get("spot"):
        if not spot_price:
            raise InputError(f"{where}: '{given['catalog']}' has no spot price. Give one as 'price'.")
        listing["price"] = spot_price
    elif listing.get("price", "") is None:
        raise InputError(
            f"{where}: {listing['source']} lists '{given['catalog']}' with no price. Give the offer its own."
        )
    if "cached_input_price" in listing:
        listing.setdefault("cache_min_tokens", _USUAL_CACHE_MIN_TOKENS)
    try:
        return Offer.model_validate(listing | given)
    except ValidationError as error:
        problem = error.errors()[0]
        message = ": ".join([*map(str, problem["loc"]), problem["msg"].replace("Value error, ", "")])
        raise InputError(
            f"{where}, from '{given.get('catalog')}' in {listing.get('source')}: {message}"
        ) from None


def _listed(name: str, listings: dict[str, Listing], where: str) -> Listing:
    if name not in listings:
        near = get_close_matches(name, listings, n=8, cutoff=0)
        raise InputError(f"{where}: no price list has '{name}'. {suggest(name, near)}")
    return listings[name]


def _check_deployment(offer: Offer, study: Study, where: str) -> None:
    if (offer.gpus_per_replica or 1) > offer.gpus:
        raise InputError(
            f"{where}: 'gpus_per_replica' is {offer.gpus_per_replica}, and 'gpus' is {offer.gpus}. "
            "Give the number of GPUs that the price is for."
        )
    if offer.autoscale and offer.cold_start_s is None:
        raise InputError(
            f"{where}: 'autoscale' needs 'cold_start', from asking for a machine to its first answer."
        )
    if not offer.served_by or offer.capacity_rps or offer.vllm_bench:
        return
    if offer.variant and study.variants:
        variant = study.variant(offer.variant)
        if not variant.remote and variant.runtime != offer.served_by:
            raise InputError(
                f"{where}: '{variant.name}' runs on {variant.runtime}. Remove 'variant' or 'engine'."
            )
    elif not (study.model or any(variant.takes_model for variant in study.variants)):
        raise InputError(f"{where}: an estimate for {offer.served_by} needs the study's 'model'.")
    elif offer.served_by == VLLM and not offer.has_gpu:
        raise InputError(f"{where}: vLLM is estimated only on GPUs. Give its 'gpu', or engine: llama.cpp.")


def _check(offer: Offer, given: dict[str, Any], study: Study, where: str) -> None:
    if offer.mode and offer.mode not in (*MODEL_KINDS, *_OTHER_MODES):
        raise InputError(
            f"{where}: unknown mode '{offer.mode}'. {suggest(offer.mode, [*MODES, *MODEL_KINDS])}"
        )
    if offer.cached_input_usd_per_mtok is not None and offer.input_usd_per_mtok is None:
        raise InputError(
            f"{where}: 'cached_input_price' needs 'input_price', for the tokens that are not cached."
        )
    if "cache_write_price" in given and offer.cached_input_usd_per_mtok is None:
        raise InputError(f"{where}: 'cache_write_price' needs 'cached_input_price'. Give it, or remove both.")
    names = [variant.name for variant in study.variants]
    if offer.variant and names and offer.variant not in names:
        raise InputError(f"{where}: there is no variant '{offer.variant}'. {suggest(offer.variant, names)}")
    if (
        offer.llama_bench
        and names
        and not (offer.variant and study.variant(offer.variant).runtime == "llama.cpp")
    ):
        raise InputError(
            f"{where}: 'llama_bench' needs 'variant', the name of the GGUF variant that it timed."
        )
    _check_deployment(offer, study, where)
    speed_is_known = offer.has_a_speed or offer.name == study.machine.name
    if "gpu" in given and not speed_is_known and not gpu_of(offer):
        raise InputError(
            f"{where}: unknown GPU '{offer.gpu}'. {suggest(str(offer.gpu), map(str.lower, GPUS))} "
            "For another, give 'gpu_memory', 'memory_bandwidth' and 'tflops', or a 'capacity'."
        )


def read_price_lists(locations: list[str], info: Manifest) -> tuple[dict[str, Listing], list[str]]:
    """With the built-in catalog, and notes. An address that the run's own study lists is not fetched again."""
    listings, notes, lacking = dict(_catalog()), list[str](), False
    for location in reversed(locations):
        if is_address(location) and location not in (info.study or {}).get("price_lists", ()):
            notes += refresh(location, read_price_list)
        file = cached_copy(location) if is_address(location) else Path(location)
        if not file.exists() and info.listings:
            lacking = True
            continue
        price_list = read_price_list(file)
        listings |= price_list.listings
        if is_address(location):
            day = fetched_on(location).isoformat()
            for name, each in price_list.listings.items():
                listings[name] = (
                    {"date": day} | each | {"source": each["source"].replace(file.name, location, 1)}
                )
        notes += price_list.notes
    kept = info.listings if lacking and info.listings else Listings()
    return listings | kept.prices, notes + kept.notes


class _Resolver:
    """Where a file is gone, what the run took from it before serves instead."""

    def __init__(self, study: Study, info: Manifest) -> None:
        self.study, self.info, self.kept = study, info, info.listings or Listings()
        self.listings, self.notes = read_price_lists(study.price_lists, info)
        self.taken: dict[str, dict[str, Any]] = {"prices": {}, "llama_bench": {}}
        self.benches: dict[str, LlamaBench] = {}
        self.vllm_benches: dict[str, list[BenchResult]] = {}
        self.deployed: list[Deployed] = []

    def _take(self, name: str, where: str) -> Listing:
        self.taken["prices"][name] = _listed(name, self.listings, where)
        return self.listings[name]

    def in_terraform(self, entry: Offer) -> list[Offer]:
        path = str(entry.terraform)
        known = path in self.kept.terraform and not Path(path).exists()
        stack = Stack.model_validate(self.kept.terraform[path]) if known else _stack(path)
        self.taken.setdefault("terraform", {})[path] = stack.model_dump(exclude_defaults=True)
        if not (machines := deployed.picked(stack.machines, entry.resources)) and entry.resources:
            addresses = [each.address for each in stack.machines[:20]]
            raise InputError(
                f"offers.{entry.name}.resources: none matches. {suggest(entry.resources[0], addresses)}"
            )
        found = [(each, deployed.priced(each, self.listings)) for each in machines]
        self.deployed += [each.deployed for _, each in found if each.deployed not in self.deployed]
        self.notes += [f"{entry.name}: {note}" for note in stack.notes]
        self.notes += [] if machines else [f"{entry.name}: Terraform has no machine that evalkit reads."]
        self.notes += [
            f"{each.address} is no offer. {own.deployed.note}" for each, own in found if not own.catalog
        ]
        offers = [Offer.model_validate(each) for each in deployed.as_offers(entry.dump(), found)]
        for offer in offers:
            self._take(str(offer.catalog), offer.name)
        # An engine for GPUs is not meant for the other machines.
        on_gpus = entry.served_by == VLLM
        return [each for each in offers if not on_gpus or self.listings[str(each.catalog)].get("gpu")]

    def offer(self, entry: Machine) -> Offer:
        study = self.study
        where = "machine" if entry is study.machine else f"offers.{entry.name}"
        given, listing = {**entry.dump(), "name": entry.name}, None
        if name := entry.catalog:
            listing = self._take(name, where)
            if entry.gpu and listing.get("gpus_apart") and price_keys().isdisjoint(given):
                listing = self._take(with_gpus(name, entry.gpu.upper(), entry.gpus), where)
        offer = Offer.model_validate(given) if listing is None else _filled(given, listing, where)
        if pricing_of(offer).hosted and entry is study.machine:
            raise InputError(
                f"machine: '{entry.catalog or entry.name}' is a hosted API. List it under 'offers'."
            )
        _check(offer, {} if entry.name in self.info.hardware else given, study, where)
        if offer.llama_bench:
            self.benches[offer.name] = self._llama_bench(offer, Path(offer.llama_bench))
        if offer.vllm_bench:
            self.vllm_benches[offer.name] = self._vllm_bench(offer.vllm_bench)
        return offer

    def _llama_bench(self, offer: Offer, file: Path) -> LlamaBench:
        key, study = f"{offer.variant}:{offer.llama_bench}", self.study
        if not file.exists() and key in self.kept.llama_bench:
            hardware, parameters, tests = self.kept.llama_bench[key]
            bench = LlamaBench(hardware, parameters, [BenchTest(*test) for test in tests])
        else:
            named = study.variant(offer.variant).precision if study.variants and offer.variant else None
            bench = read_llama_bench(file, named)
        self.taken["llama_bench"][key] = bench
        return bench

    def _vllm_bench(self, file: str) -> list[BenchResult]:
        if not Path(file).exists() and file in self.kept.vllm_bench:
            results = list(map(BenchResult.model_validate, self.kept.vllm_bench[file]))
        else:
            results = read_vllm_bench(Path(file))
        self.taken.setdefault("vllm_bench", {})[file] = [each.model_dump(mode="json") for each in results]
        return results


def _stack(path: str) -> Stack:
    """One decision asks several times, and a folder takes a second to read."""
    files = (each for each in (Path(path), *Path(path).glob("**/*.tf*")) if each.exists())
    return _read_stack(path, tuple(each.stat().st_mtime_ns for each in files))


@lru_cache(8)
def _read_stack(path: str, _edited: tuple[int, ...]) -> Stack:
    return read_terraform(Path(path))


def resolve_offers(study: Study, run: Run | None = None) -> Offers:
    resolver, entries = _Resolver(study, run.info if run else Manifest()), dict[str, Machine]()
    machine = resolver.offer(study.machine)
    for entry in study.offers:
        for each in resolver.in_terraform(entry) if entry.terraform else [entry]:
            taken = each.name in entries or (each is not entry and offer_key(study, each.name))
            name = f"{entry.name}/{each.name}"[-100:] if taken else each.name
            entries[name] = each.model_copy(update={"name": name}) if taken else each
    others, notes = list(map(resolver.offer, entries.values())), list(dict.fromkeys(resolver.notes))
    taken_in = Listings(notes=notes, **resolver.taken)
    return Offers(
        machine, others, resolver.benches, notes, taken_in, resolver.vllm_benches, resolver.deployed
    )


def offer_key(study: Study, name: str) -> str | None:
    """Its key in the study, unless it is from Terraform. A name with a dot cannot be part of a dotted key."""
    keys = {
        offer.name: f"offers.{place if set(offer.name) & set('.=') else offer.name}"
        for place, offer in enumerate(study.offers)
        if not offer.terraform
    }
    return (keys | {study.machine.name: "machine"}).get(name)


def has_price(given: dict[str, Any]) -> bool:
    """Whether an offer, as a study writes it, states a price or takes one from a list."""
    return "catalog" in given or not price_keys().isdisjoint(given)


def price_note(offer: Offer) -> Finding | None:
    """A price from a list is flagged if it has no date, and any price if its date is old."""
    if offer.date and (days := (datetime.date.today() - offer.date).days) > STALE_DAYS:
        return say.stale_price(offer.name, offer.date, days)
    if offer.catalog and offer.source and not offer.date:
        return say.undated_price(offer.name)
    return None

"""From the resources of AWS, Google Cloud and Azure to machines of a type, with their counts."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

Values = dict[str, Any]
_REGIONAL_ZONES = 3  # of a GKE cluster that does not list its own


class Resource(NamedTuple):
    address: str
    type: str
    values: Values  # a value that is not known is absent, or a mapping
    refers_to: set[str]  # addresses, without an index
    counted: bool = True  # false where it is not known how many of it there are

    @property
    def module(self) -> str:
        return self.address.rpartition(f"{self.type}.")[0]


class Machines(BaseModel):
    model_config = ConfigDict(frozen=True)

    address: str
    cloud: str
    instance_type: str | None
    count: int | None
    least: int | None = None  # where it scales
    most: int | None = None
    gpu: str | None = None  # attached, and not a part of its type
    gpus: int = 0
    spot: bool = False
    region: str = ""
    note: str = ""


class Stack(BaseModel):
    machines: list[Machines]
    notes: list[str]


def without_index(address: str) -> str:
    return re.sub(r'\[(\d+|".*?")\]', "", address)


def _blocks(values: Values, name: str) -> list[Values]:
    found = values.get(name)
    return [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]


def _block(values: Values, name: str) -> Values:
    return next(iter(_blocks(values, name)), {})


def _at(values: Values, path: str) -> Any:
    """Through the first of each nested block."""
    *names, last = path.split(".")
    for name in names:
        values = _block(values, name)
    return values.get(last)


def _text(values: Values, *paths: str) -> str | None:
    found = (_at(values, path) for path in paths)
    texts = (each[0] if isinstance(each, list) and each else each for each in found)
    return next((text for text in texts if isinstance(text, str) and text), None)


def _count(values: Values, *paths: str, default: int | None = None) -> int | None:
    """The first that is given, which may be unknown."""
    for found in (_at(values, path) for path in paths):
        if found is not None:
            return int(float(found)) if re.fullmatch(r"\d+(\.0)?", str(found)) else None
    return default


def _is_spot(values: Values) -> bool:
    kinds = (
        "instance_market_options.market_type",
        "capacity_type",
        "priority",
        "scheduling.provisioning_model",
    )
    flags = ("spot", "preemptible", "scheduling.preemptible")
    return any(str(_at(values, path)).lower() == "spot" for path in kinds) or any(
        _at(values, path) in (True, "true") for path in flags
    )


def _attached(values: Values) -> Values:
    """As in `nvidia-tesla-t4`."""
    if not (name := _text(values, "guest_accelerator.type")):
        return {}
    gpus = _count(values, "guest_accelerator.count", default=1)
    name = re.sub(r"^nvidia-(tesla-)?", "", name.rpartition("/")[2]).upper()
    return {} if gpus == 0 else {"gpu": name, "gpus": gpus or 0}


class _Reader:
    """A method for each sort of resource. Each gives the fields of its `Machines`."""

    def __init__(self, resources: list[Resource]) -> None:
        self._by_type: dict[str, list[Resource]] = {}
        for each in resources:
            self._by_type.setdefault(each.type, []).append(each)

    def _of(self, types: str) -> list[Resource]:
        return [each for name in types.split() for each in self._by_type.get(name, ())]

    def _scaler(self, own: Resource, types: str, path: str) -> Values:
        """The values of the resource that names it at this path."""
        scalers = (each for each in self._of(types) if self._linked(each, own.type, path) is own.values)
        return next((each.values for each in scalers), {})

    def _linked(self, own: Resource, types: str, *paths: str) -> Values:
        """The values of the resource that it names at one of these paths, or else refers to."""
        others = self._of(types)
        names = set(filter(None, (_text(own.values, path) for path in paths)))
        named = [
            each
            for each in others
            if names & {_text(each.values, key) for key in ("id", "name", "self_link")}
        ]
        referred = [
            each
            for each in others
            if without_index(each.address) in own.refers_to and each.module == own.module
        ]
        index = re.search(r"\[[^\[]*\]$", own.address)
        twins = [each for each in referred if index and each.address.endswith(index[0])]
        return next((found[0].values for found in (named, twins, referred) if len(found) == 1), {})

    def _template(self, own: Resource) -> Values:
        mixed = "mixed_instances_policy.launch_template.launch_template_specification.launch_template"
        paths = (
            "launch_template.id",
            "launch_template.name",
            "launch_configuration",
            f"{mixed}_id",
            f"{mixed}_name",
        )
        return self._linked(own, "aws_launch_template aws_launch_configuration", *paths)

    def instance(self, own: Resource) -> Iterator[Values]:
        values = own.values
        kind = _text(values, "instance_type", "machine_type", "size", "vm_size")
        spot = _is_spot(values) or own.type == "aws_spot_instance_request"
        kind = kind or _text(self._template(own), "instance_type")
        state = (_text(values, "instance_state", "desired_status") or "").lower()
        stopped = (
            {"count": 0, "note": "It is stopped."} if state in ("stopped", "terminated", "suspended") else {}
        )
        yield {"instance_type": kind, "count": 1, "spot": spot, **_attached(values), **stopped}

    def autoscaling_group(self, own: Resource) -> Iterator[Values]:
        """Its sizes are in units, of which a machine may give several."""
        values, template = own.values, self._template(own)
        policy = _block(values, "mixed_instances_policy")
        types = _blocks(_block(policy, "launch_template"), "override") or [{}]
        on_demand = _count(
            policy, "instances_distribution.on_demand_percentage_above_base_capacity", default=100
        )
        base = _count(policy, "instances_distribution.on_demand_base_capacity", default=0)
        spot, in_units = on_demand == base == 0, _text(values, "desired_capacity_type") in (None, "units")
        weight = _count(types[0], "weighted_capacity", default=1) if in_units else None

        def machines(*paths: str) -> int | None:
            units = _count(values, *paths)
            return math.ceil(units / weight) if weight and units is not None else None

        notes = (
            "It mixes types, and is priced as the first." * (len(types) > 1),
            "It mixes tariffs, and is priced on demand." * (on_demand != 100 and not spot),
        )
        yield {
            "instance_type": _text(types[0] if "instance_type" in types[0] else template, "instance_type"),
            "count": machines("desired_capacity", "min_size"),
            "least": machines("min_size"),
            "most": machines("max_size"),
            "spot": _is_spot(template) or spot,
            "note": " ".join(filter(None, notes)),
        }

    def node_group(self, own: Resource) -> Iterator[Values]:
        values = own.values
        given = values.get("instance_types") is not None or values.get("launch_template")
        kind = _text(values, "instance_types") or _text(self._template(own), "instance_type")
        several = isinstance(values.get("instance_types"), list) and len(values["instance_types"]) > 1
        yield {
            "instance_type": kind if given else "t3.medium",  # EKS's default
            "count": _count(values, "scaling_config.desired_size"),
            "least": _count(values, "scaling_config.min_size"),
            "most": _count(values, "scaling_config.max_size"),
            "spot": _is_spot(values),
            "note": "It mixes types, and is priced as the first." if several else "",
        }

    def endpoint(self, own: Resource) -> Iterator[Values]:
        variants = [
            *_blocks(own.values, "production_variants"),
            *_blocks(own.values, "shadow_production_variants"),
        ]
        for place, variant in enumerate(variants):
            serverless = bool(variant.get("serverless_config"))
            yield {
                "address": own.address + f".production_variants[{place}]" * (len(variants) > 1),
                "instance_type": _text(variant, "instance_type"),
                "count": _count(variant, "initial_instance_count", default=None if serverless else 1),
                "least": _count(variant, "managed_instance_scaling.min_instance_count"),
                "most": _count(variant, "managed_instance_scaling.max_instance_count"),
                "note": "It is serverless, and paid for by use." if serverless else "",
            }

    def _gke_pool(self, pool: Values, cluster: Values) -> Values:
        """Its counts are for each zone."""
        listed = pool.get("node_locations") or cluster.get("node_locations")
        place = _text(pool, "location") or _text(cluster, "location") or ""
        zones = _REGIONAL_ZONES if re.fullmatch(r"[a-z]+-[a-z]+\d+", place) else 1
        zones = (
            len({*listed, *([place] if place and zones == 1 else ())}) if isinstance(listed, list) else zones
        )
        config = _block(pool, "node_config")
        least, most = (
            ((count := _count(pool, f"autoscaling.{end}_node_count")) and count * zones)
            or _count(pool, f"autoscaling.total_{end}_node_count", default=count)
            for end in ("min", "max")
        )
        count = _count(pool, "node_count", "initial_node_count", default=-1)
        return {
            "instance_type": _text(config, "machine_type") if "machine_type" in config else "e2-medium",
            "count": least if count == -1 else count and count * zones,
            "least": least,
            "most": most,
            "spot": _is_spot(config),
            "region": place,
            "note": f"It has nodes in each of {zones} zones." if zones > 1 else "",
            **_attached(config),
        }

    def gke_pool(self, own: Resource) -> Iterator[Values]:
        yield self._gke_pool(own.values, self._linked(own, "google_container_cluster", "cluster"))

    def gke_cluster(self, own: Resource) -> Iterator[Values]:
        """In a state, its pools are also resources of their own."""
        values, apart = (
            own.values,
            {_text(each.values, "name") for each in self._by_type.get("google_container_node_pool", ())},
        )
        pools = _blocks(values, "node_pool")
        for place, pool in enumerate(pools):
            if _text(pool, "name") not in apart - {None}:
                yield self._gke_pool(pool, values) | {"address": f"{own.address}.node_pool[{place}]"}
        if not (pools or values.get("remove_default_node_pool") or values.get("enable_autopilot")):
            yield self._gke_pool(values, {})

    def instance_group(self, own: Resource) -> Iterator[Values]:
        types = "google_compute_instance_template google_compute_region_instance_template"
        template = self._linked(own, types, "version.instance_template", "source_instance_template")
        scaler = self._scaler(own, "google_compute_autoscaler google_compute_region_autoscaler", "target")
        least = _count(scaler, "autoscaling_policy.min_replicas")
        yield {
            "instance_type": _text(own.values, "machine_type") or _text(template, "machine_type"),
            "count": _count(own.values, "target_size", default=least if "manager" in own.type else 1),
            "least": least,
            "most": _count(scaler, "autoscaling_policy.max_replicas"),
            "spot": _is_spot(template),
            **_attached(template),
        }

    def scale_set(self, own: Resource) -> Iterator[Values]:
        scaler = self._scaler(own, "azurerm_monitor_autoscale_setting", "target_resource_id")
        yield {
            "instance_type": _text(own.values, "sku", "sku_name", "sku.name"),
            "count": _count(own.values, "instances", "sku.capacity", default=0),
            "least": _count(scaler, "profile.capacity.minimum"),
            "most": _count(scaler, "profile.capacity.maximum"),
            "spot": _is_spot(own.values),
        }

    def aks_pool(self, own: Resource) -> Iterator[Values]:
        pool = next(iter(_blocks(own.values, "default_node_pool")), own.values)
        scales = pool.get("auto_scaling_enabled") or pool.get("enable_auto_scaling")
        yield {
            "instance_type": _text(pool, "vm_size"),
            "count": _count(pool, "node_count", "min_count"),
            "least": _count(pool, "min_count") if scales else None,
            "most": _count(pool, "max_count") if scales else None,
            "spot": _is_spot(pool),
        }


_READERS: dict[str, Callable[[_Reader, Resource], Iterator[Values]]] = {
    "aws_instance": _Reader.instance,
    "aws_spot_instance_request": _Reader.instance,
    "aws_autoscaling_group": _Reader.autoscaling_group,
    "aws_eks_node_group": _Reader.node_group,
    "aws_sagemaker_endpoint_configuration": _Reader.endpoint,
    "google_compute_instance": _Reader.instance,
    "google_compute_instance_from_template": _Reader.instance_group,
    "google_compute_instance_group_manager": _Reader.instance_group,
    "google_compute_region_instance_group_manager": _Reader.instance_group,
    "google_container_node_pool": _Reader.gke_pool,
    "google_container_cluster": _Reader.gke_cluster,
    "azurerm_virtual_machine": _Reader.instance,
    "azurerm_linux_virtual_machine": _Reader.instance,
    "azurerm_windows_virtual_machine": _Reader.instance,
    "azurerm_virtual_machine_scale_set": _Reader.scale_set,
    "azurerm_linux_virtual_machine_scale_set": _Reader.scale_set,
    "azurerm_windows_virtual_machine_scale_set": _Reader.scale_set,
    "azurerm_orchestrated_virtual_machine_scale_set": _Reader.scale_set,
    "azurerm_kubernetes_cluster": _Reader.aks_pool,
    "azurerm_kubernetes_cluster_node_pool": _Reader.aks_pool,
}
_CLOUDS = {"aws": "aws", "google": "gcp", "azurerm": "azure"}


def _region(written: str, cloud: str) -> str:
    """Of a zone too."""
    written = written.lower().replace(" ", "")
    return re.sub(r"(?<=\d)-?[a-z]$", "", written) if cloud != "azure" else written


def stack_of(resources: list[Resource], regions: dict[str, str], notes: list[str]) -> Stack:
    """`regions` are by provider. The instances of one resource are counted together where they are alike."""
    reader, alike = _Reader(resources), dict[Machines, list[Machines]]()
    for own in (each for each in resources if each.type in _READERS):
        provider = own.type.partition("_")[0]
        place = _text(own.values, "availability_zone", "zone", "location", "region") or regions.get(
            provider, ""
        )
        for fields in _READERS[own.type](reader, own):
            cloud, kind = _CLOUDS[provider], fields["instance_type"] if own.values else None
            fields = (
                {"address": own.address, "cloud": cloud} | fields | ({} if own.counted else {"count": None})
            )
            fields |= {
                "region": _region(fields.get("region") or place, cloud),
                "instance_type": kind and kind.rpartition("/")[2],
            }
            found = Machines(**fields)
            alike.setdefault(found.model_copy(update={"address": without_index(found.address)}), []).append(
                found
            )
    addresses, machines = [each.address for each in alike], []
    for one, every in alike.items():
        if addresses.count(one.address) > 1:
            machines += every
        else:
            sizes = {
                key: (size := getattr(one, key)) and size * len(every) for key in ("count", "least", "most")
            }
            machines.append(one.model_copy(update=sizes))
    return Stack(machines=sorted(machines, key=lambda each: each.address), notes=notes)

"""The resources in the JSON of `terraform show -json`, of a plan or a state, and in a state file."""

from collections.abc import Iterator
from typing import Any

from evalkit.inputs.terraform.machines import Resource, Values, without_index

_OF_A_PLAN = "These are the machines once the plan is applied."


def _references(expressions: Any) -> Iterator[str]:
    if isinstance(expressions, dict):
        yield from expressions.get("references", ())
    for inner in expressions.values() if isinstance(expressions, dict) else expressions:
        if isinstance(inner, dict | list):
            yield from _references(inner)


def _links(module: Values, prefix: str = "") -> Iterator[tuple[str, set[str]]]:
    """A plan does not know the id of what is yet to be made, so only its configuration ties two resources."""
    for each in module.get("resources", ()):
        yield (
            prefix + each["address"],
            {prefix + without_index(name) for name in _references(each.get("expressions", {}))},
        )
    for name, call in module.get("module_calls", {}).items():
        yield from _links(call.get("module", {}), f"{prefix}module.{name}.")


def _shown(module: Values, links: dict[str, set[str]]) -> Iterator[Resource]:
    for each in module.get("resources", ()):
        if each.get("mode", "managed") == "managed":
            refers_to = links.get(without_index(each["address"]), set())
            yield Resource(each["address"], each["type"], each.get("values") or {}, refers_to)
    for child in module.get("child_modules", ()):
        yield from _shown(child, links)


def _stored(state: Values) -> Iterator[Resource]:
    for each in (each for each in state["resources"] if each["mode"] == "managed"):
        address = ".".join(filter(None, [each.get("module"), each["type"], each["name"]]))
        for instance in each["instances"]:
            key = instance.get("index_key")
            index = "" if key is None else f'["{key}"]' if isinstance(key, str) else f"[{key}]"
            yield Resource(address + index, each["type"], instance["attributes"], set())


def _regions(content: Values) -> Iterator[tuple[str, str]]:
    for name, provider in content.get("configuration", {}).get("provider_config", {}).items():
        region = provider.get("expressions", {}).get("region", {})
        variable = next(iter(region.get("references", [""]))).removeprefix("var.")
        value = region.get("constant_value") or content.get("variables", {}).get(variable, {}).get("value")
        if isinstance(value, str):
            yield name, value


def resources_in(content: Values) -> tuple[list[Resource], dict[str, str], list[str]]:
    """With the providers' regions, and notes."""
    if "lineage" in content:
        return list(_stored(content)), {}, []
    planned = "planned_values" in content
    values = content["planned_values" if planned else "values"]
    links = dict(_links(content.get("configuration", {}).get("root_module", {})))
    return list(_shown(values.get("root_module", {}), links)), dict(_regions(content)), [_OF_A_PLAN] * planned

"""A folder of .tf files, evaluated by tfparse. Run as a script, it prints their machines."""

import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from evalkit.inputs.terraform.machines import Resource, Stack, Values, stack_of, without_index

_VARIABLES = ("terraform.tfvars", "terraform.tfvars.json", "*.auto.tfvars", "*.auto.tfvars.json")
_META = "__tfmeta"
_BLOCK = re.compile(
    r'^(?:resource\s+"?([\w-]+)"?|module)\s+"?([\w-]+)"?\s*\{(.*?)^\}', re.MULTILINE | re.DOTALL
)
_IN_A_PLAN = "The JSON of 'terraform show -json' has its machines."


def _known(value: Any) -> Any:
    """tfparse gives what it could not work out as null, as a mapping, or as the text that was written."""
    if isinstance(value, list):
        return list(map(_known, value))
    if isinstance(value, dict):
        return {key: _known(each) for key, each in value.items() if key != _META}
    return {} if value is None or "${" in str(value) else value


def _references(value: Any) -> Iterator[str]:
    """Those of nested blocks too."""
    if isinstance(value, dict):
        for each in value.get(_META, {}).get("references") or ():
            yield f"{each['label']}.{without_index(each['name'])}"
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(inner)


def _is_counted(block: Values) -> bool:
    """tfparse makes one of a block whose `count` it does not know."""
    return not isinstance(_known(block.get("count", 1)), dict)


def _resource(block: Values, kind: str, uncounted_modules: tuple[str, ...]) -> Resource:
    address = block[_META]["path"]
    module = "".join(re.findall(r"module\.[\w-]+\.", without_index(address)))
    counted = _is_counted(block) and not address.startswith(uncounted_modules)
    return Resource(address, kind, _known(block), {module + each for each in _references(block)}, counted)


def _dropped(folder: Path, prefix: str, addresses: set[str]) -> Iterator[tuple[str, str]]:
    """The address and type of each block whose `for_each` gave no key, which tfparse leaves out in silence."""
    for file in sorted(folder.glob("*.tf")):
        text = re.sub(r"(?ms)^\s*/\*.*?\*/", "", file.read_text("utf-8-sig", "replace"))
        for kind, name, body in _BLOCK.findall(text):
            address, own_lines = f"{prefix}{kind or 'module'}.{name}", re.sub(r"(?s)\bdynamic\s.*", "", body)
            if re.search(r"(?m)^\s*for_each\s*=", own_lines) and without_index(address) not in addresses:
                yield address, kind


def _is_override(block: Values) -> bool:
    return bool(re.search(r"(^|[/_])override\.tf(\.json)?$", block[_META].get("filename", "")))


def _merged(blocks: list[Values]) -> list[Values]:
    """tfparse takes a block of an override file for another resource. Its own count replaces the original's."""
    merged = [each for each in blocks if not _is_override(each)]
    overrides = sorted(filter(_is_override, blocks), key=lambda each: each[_META]["filename"])

    def name(block: Values) -> str:
        return re.sub(r"\[[^\[]*\]$", "", block[_META]["path"])

    for (_, address), grouped in groupby(overrides, lambda each: (each[_META]["filename"], name(each))):
        changes, originals = list(grouped), [each for each in merged if name(each) == address]
        merged = [each for each in merged if name(each) != address]
        if {"count", "for_each"} & changes[0].keys():
            merged += [next(iter(originals), {}) | each for each in changes]
        else:
            merged += [each | changes[0] | {_META: each[_META]} for each in originals]
    return merged


def read(folder: Path) -> Stack:
    import tfparse

    files = [file.name for pattern in _VARIABLES for file in sorted(folder.glob(pattern))]
    blocks = tfparse.load_from_path(
        str(folder), stop_on_hcl_error=True, allow_downloads=False, vars_paths=files
    )
    modules = {each[_META]["path"]: each for each in blocks.get("module", ())}
    uncounted = tuple(f"{address}." for address, each in modules.items() if not _is_counted(each))
    resources = [
        _resource(block, kind, uncounted)
        for kind, own in blocks.items()
        for block in _merged([each for each in own if each[_META].get("type") == "resource"])
    ]
    addresses = {without_index(block[_META]["path"]) for own in blocks.values() for block in own}
    folders, notes = {"": folder}, []
    for address, each in modules.items():
        if str(each.get("source")).startswith("."):
            folders[f"{address}."] = (folder / each[_META]["filename"]).parent / each["source"]
        if not any(inner.startswith(f"{without_index(address)}.") for inner in addresses):
            what = (
                "has nothing that could be read"
                if f"{address}." in folders
                else "is a remote module, and was not read"
            )
            notes.append(f"{without_index(address)} {what}. {_IN_A_PLAN}")
    for address, kind in (
        each for prefix, own in folders.items() for each in _dropped(own, prefix, addresses)
    ):
        if kind:
            resources.append(Resource(address, kind, {}, set(), counted=False))
        else:
            notes.append(f"{address} has a for_each with no known key, and was not read. {_IN_A_PLAN}")
    if any(
        _is_override(each) and each[_META].get("type") != "resource"
        for own in blocks.values()
        for each in own
    ):
        notes.append(f"An override file was applied only to resources. {_IN_A_PLAN}")
    if any(
        b"terraform.workspace" in file.read_bytes() for own in folders.values() for file in own.glob("*.tf")
    ):
        notes.append(
            "It was read in the workspace 'default'. For another, give the JSON of 'terraform show -json'."
        )
    providers = (each for each in blocks.get("provider", ()) if not each.get("alias"))
    regions = {each[_META]["label"]: _known(each.get("region")) for each in providers}
    known = {name: region for name, region in regions.items() if isinstance(region, str)}
    return stack_of(resources, known, list(dict.fromkeys(notes)))


if __name__ == "__main__":
    from tfparse import ParseError

    try:
        print(read(Path(sys.argv[1]).absolute()).model_dump_json())
    except ParseError as error:  # only its place, since the rest may quote a secret
        place = re.search(r"([\w.-]+\.tf(?:vars)?(?:\.json)?):(\d+)", str(error))
        print(f"{place[1]}, line {place[2]}, cannot be read" if place else "")
        sys.exit(1)

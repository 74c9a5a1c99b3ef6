"""From a study file and overrides to typed settings, with errors that name the key and the cure."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from evalkit.core.decimal_marks import is_ambiguous
from evalkit.core.errors import InputError
from evalkit.core.project import locate
from evalkit.core.text_files import DAMAGED, decode, unpack
from evalkit.run import Run
from evalkit.study.fields import NO_BREAK_CURE
from evalkit.study.objects import as_plain
from evalkit.study.settings import Study
from evalkit.study.stored import files_of, restored

MAX_FILE_BYTES = 10**6
MAX_VALUES = 100_000  # with aliases expanded; a text counts as one for every 100 characters
_YAML_CURES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the lines of backticks.",
    "escape": "Put a text with backslashes in single quotes.",
    "another document": "A file holds one study, so remove the '---'.",
    "given twice": "Remove one.",
    "": "Check the indentation, and put quotes around a text that holds ': ' or braces.",
}

Overrides = Mapping[str, Any] | Iterable[str] | str | None


class _ThreeDecimals(float):
    """Shows as it was written, so that a quantity's reader can tell 1.000 from 1."""

    def __str__(self) -> str:
        return f"{self:.3f}"


class _Loader(yaml.SafeLoader):
    """YAML without its silent misreads: a repeated key, `no` or `007` as anything but text, and 1.000 as 1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        seen = set()
        for key in keys:
            if key.value in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def bool_or_text(self, node: Any) -> object:
        return {"true": True, "false": False}.get(node.value.lower(), node.value)

    def int_or_text(self, node: Any) -> object:
        plain = node.value.lstrip("+-").replace("_", "")
        return int(node.value) if plain.isdigit() and str(int(plain)) == plain else node.value

    def float_as_written(self, node: Any) -> float:
        number = self.construct_yaml_float(node)
        return _ThreeDecimals(number) if is_ambiguous(node.value) else number


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.bool_or_text)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.int_or_text)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.float_as_written)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)  # type: ignore[type-var]


def _parse(text: str, where: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        _refuse_bombs(root, where)
        return None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = next(cure for sign, cure in _YAML_CURES.items() if sign in str(error.problem))
        if cure == _YAML_CURES[""] and "\xa0" in text:
            cure = NO_BREAK_CURE
        raise InputError(f"{where}{line}: {str(error.problem).removeprefix('but ')}. {cure}") from None
    except RecursionError:
        raise InputError(f"{where}: the YAML is nested too deeply. Check its brackets.") from None
    except (yaml.YAMLError, ValueError):
        raise InputError(f"{where}: cannot be read as YAML.") from None


def _refuse_bombs(root: yaml.Node | None, where: str) -> None:
    """Before any value is built, since merge keys copy what they name."""
    pending, values = [root], 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            pending += chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            values += len(node.value)
        elif node is not None:
            values += len(node.value) // 100
        if values > MAX_VALUES:
            raise InputError(f"{where}: expands to more than {MAX_VALUES:,} values. Remove nested aliases.")


def _read(path: Path) -> dict[str, Any]:
    try:
        if (
            path.stat().st_size > MAX_FILE_BYTES
            or len(data := unpack(path, path.read_bytes())) > MAX_FILE_BYTES
        ):
            raise InputError(f"{path}: over 1 MB, so not a study file. Data goes under 'sets'.")
        text = decode(path, data).text if data.strip() else ""
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a study file.") from None
    if DAMAGED in text:
        line = text.count("\n", 0, text.index(DAMAGED)) + 1
        raise InputError(f"{path}, line {line}: a character is damaged. Type it again, and save as UTF-8.")
    content = _parse(text, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: a study is a YAML mapping, such as 'model: owner/name'.")
    return content


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """A mapping of dotted keys, from one, from its YAML text, or from `KEY=VALUE` strings.

    A table or a function among its values is stored, and its file takes its place.
    """
    if isinstance(overrides, str):
        braces = overrides.lstrip().startswith("{")
        overrides = _parse(overrides, "overrides") if braces else [overrides]
    if isinstance(overrides, Mapping):
        return as_plain(overrides)
    parsed = {}
    for entry in filter(None, overrides or ()):
        key, equals, value = str(entry).partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {entry}: write KEY=VALUE, such as workload.rate=2/s.")
        parsed[key.strip()] = _parse(value, f"--set {key}")
    return parsed


def _position(entries: list[Any], part: str, key: str) -> int:
    names = [str(entry.get("name") if isinstance(entry, dict) else entry) for entry in entries]
    if part in names:
        return names.index(part)
    if part.isdigit() and int(part) < len(entries):
        return int(part)
    raise InputError(f"--set {key}: no entry '{part}'. Give its name, or its position counted from 0.")


def _override(content: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    holder: Any = content
    for part in parents:
        place = _position(holder, part, key) if isinstance(holder, list) else part
        switched = holder is content and place == "search" and not isinstance(holder.get(place), dict)
        if isinstance(holder, dict) and (holder.get(place) is None or switched):
            holder[place] = {}
        if id(holder) == id(content.get("variants")) and isinstance(holder[place], str):
            holder[place] = {"precision": holder[place]}
        holder = holder[place]
        if not isinstance(holder, dict | list):
            raise InputError(f"--set {key}: '{part}' has no keys inside it.")
    holder[_position(holder, last, key) if isinstance(holder, list) else last] = value


def _data_as_path(content: dict[str, Any], where: str) -> None:
    """`data` is another name for a set's `path`, which reads better beside a DataFrame."""
    sets = content.get("sets")
    for at, spec in enumerate(sets if isinstance(sets, list) else ()):
        if isinstance(spec, dict) and "data" in spec:
            if "path" in spec:
                raise InputError(f"{where}: sets.{at}: 'data' is another name for 'path'. Give only one.")
            spec["path"] = spec.pop("data")


def _explain(error: ValidationError, where: str) -> str:
    lines = []
    for problem in error.errors()[:5]:
        message = {
            "missing": "this key is required.",
            "model_type": "this takes keys and values, as in {key: value}.",
            "list_type": "this takes a list, as in [a, b].",
            "string_type": "this takes one text. Put it in quotes if it holds braces or brackets.",
        }.get(problem["type"], problem["msg"].replace("Value error, ", ""))
        if message.startswith("Input should"):
            message = (
                f"{str(problem['input'])[:40]!r}{message.removeprefix('Input').partition(', unable')[0]}."
            )
        if problem.get("ctx") == {"le": 1}:
            message += " A percentage needs its sign, as in 70%."
        lines.append(": ".join(filter(None, [where, ".".join(map(str, problem["loc"])), message])))
    return "\n".join(lines)


def _read_services(content: dict[str, Any], where: str, folder: Path | None, inline: bool) -> None:
    """A service's file takes its place, so that the whole stands without it. Its paths count from that file."""
    services = content.get("services")
    for name, given in services.items() if isinstance(services, dict) else ():
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,59}", name)):
            raise InputError(
                f"{where}: services: '{name}' also names a folder. Use letters, digits, - and _."
            )
        place, home = f"{where}: services.{name}", folder
        if isinstance(given, str):
            file = (folder / Path(given).expanduser()) if folder else locate(given)
            given, place, home = _read(file), str(file), file.parent
        elif not (inline and isinstance(given, dict)):
            continue
        if key := next((key for key in ("services", "baseline") if given.get(key)), None):
            raise InputError(f"{place}: a service cannot have '{key}'. Remove it.")
        # It may take its offers from the whole.
        borrows = not any(given.get(key) for key in ("model", "variants", "offers")) and content.get("offers")
        dumped = build_study(
            given | ({"offers": content["offers"]} if borrows else {}), where=place, folder=home
        ).dump()
        content["services"][name] = {
            k: v for k, v in dumped.items() if k != "name" and not (borrows and k == "offers")
        }


def build_study(
    content: Mapping[str, Any],
    overrides: Overrides = None,
    *,
    where: str = "study",
    folder: Path | None = None,
) -> Study:
    """Validate a study given as a mapping. Its paths are relative to `folder`."""
    merged = as_plain(content)
    _data_as_path(merged, where)
    _read_services(merged, where, folder, inline=False)
    for key, value in parse_overrides(overrides).items():
        _override(merged, re.sub(r"^(sets\.[^.]+)\.data$", r"\1.path", key), copy.deepcopy(value))
        _data_as_path(merged, where)
    _read_services(merged, where, folder, inline=True)
    if isinstance(merged.get("variants"), str):
        merged["variants"] = [word.strip() for word in merged["variants"].split(",")]
    try:
        return Study.model_validate(merged, context={"folder": folder, "overrides": str(overrides)})
    except ValidationError as error:
        raise InputError(_explain(error, where)) from None


def load_study(path: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = None) -> Study:
    """Read a study file, or a mapping of its keys. `overrides` are dotted keys, as `--set` takes them."""
    if isinstance(path, Mapping):
        return build_study(path, overrides)
    file = Path(path).expanduser().absolute()
    return build_study(
        {"name": file.stem[:100], **_read(file)}, overrides, where=str(path), folder=file.parent
    )


def stored_study(run: Run, overrides: Overrides = None) -> Study:
    """The study of a run, with its defaults filled in. It needs none of the study's files."""
    if (content := run.info.study) is None:
        raise InputError(f"{run.path} is not a run folder. Give the folder that holds manifest.json.")
    return study_in(run, content, overrides)


def study_in(run: Run, content: Mapping[str, Any], overrides: Overrides = None) -> Study:
    """A study from the run's manifest. The tables and functions that the run keeps are put back in the cache."""
    study = build_study(content, where=str(run.path))
    if files_of(dumped := study.dump()):
        changed = build_study(restored(dumped, run.path), overrides, where=str(run.path))
    else:
        changed = build_study(content, overrides, where=str(run.path)) if overrides else study
    return _with_own_requests(study, changed)


def _with_own_requests(measured: Study, changed: Study) -> Study:
    """What was timed on a set's images, rows or queries is priced on those, even under a wholly new workload."""
    before, after = measured.workload, changed.workload
    reranks = any(spec.name == before.prompts and spec.kind == "rerank" for spec in measured.sets)
    if not (measured.variants and (before.lengths == "none" or reranks)):
        return changed
    kept: dict[str, Any] = {"prompts": after.prompts or before.prompts, "output_tokens": 0}
    if before.lengths == "none":
        if after.lengths not in (None, "none") or after.dump().get("input_tokens", 1) != 1:
            raise InputError("--set workload: these requests have no tokens. Leave their lengths out.")
        kept |= {"lengths": "none", "input_tokens": 1}
    return changed.model_copy(update={"workload": after.model_copy(update=kept)})

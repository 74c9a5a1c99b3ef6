"""A function as a module that stands alone, with the imports, constants and helpers that it leans on."""

import ast
import builtins
import importlib.util
import inspect
import math
import re
import site
import symtable
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from evalkit.core.errors import InputError

_FUTURE = "from __future__ import annotations\n"  # so that nothing is needed only for a type
_SECRET = re.compile(r"(?i)((api|secret|access)_?key|secret|passw(or)?d|(hf|api|auth|access)_?token)\W*$")
_IN_A_FILE = "Put it in a file, and name it as python:FILE.py:FUNCTION."


def standalone(function: Any) -> tuple[str, str]:
    """Its name, and the module's source, which is the same for as long as nothing that it uses changes."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier() or inspect.ismethod(function) or inspect.isclass(function):
        raise InputError(
            f"a metric is a function with a name, and this is {name or 'a ' + type(function).__name__}. "
            "Wrap it, as in def my_score(output, reference): ..."
        )
    try:
        module = _Module()
        module.bind(name, function)
        module.check(source := module.source())
    except InputError as error:
        raise InputError(f"{name} cannot be stored with the run: {error}") from None
    return name, source


class _Module:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.imports: set[str] = set()
        self.blocks: list[str] = []  # each after those that it uses
        self.functions: dict[str, FunctionType] = {}

    def source(self) -> str:
        head = "\n".join([_FUTURE, *sorted(self.imports, key=lambda line: (line.startswith("from"), line))])
        return "\n\n\n".join([head.strip(), *self.blocks]) + "\n"

    def bind(self, name: str, value: Any) -> None:
        if name in self.values:
            if self.values[name] is not value:
                raise InputError(f"'{name}' means two things in it and its helpers. Rename one.")
            return
        self.values[name] = value
        own_name = getattr(value, "__name__", name) if callable(value) or inspect.ismodule(value) else name
        alias = "" if own_name == name else f" as {name}"
        if isinstance(value, ModuleType):
            _require_installed(own_name)
            self.imports.add(f"import {own_name}{alias}")
        elif home := _home(value):
            self.imports.add(f"from {home} import {own_name}{alias}")
        elif not callable(value) or inspect.ismethod(value) or not inspect.isfunction(inspect.unwrap(value)):
            self.blocks.append(f"{name} = {self._literal(name, value)}")
        elif not own_name.isidentifier():
            raise InputError(f"'{name}' is a lambda. Write it with def.")
        elif alias:
            self.bind(own_name, value)
            self.blocks.append(f"{name} = {own_name}")
        else:
            self._define(name, value)

    def _define(self, name: str, decorated: Any) -> None:
        self.functions[name] = function = inspect.unwrap(decorated)
        source, node = _definition(function)
        if len(node.decorator_list) != _wrappings(decorated):
            raise InputError(f"the source of '{name}' does not show how it is wrapped. {_IN_A_FILE}")
        scope = dict(function.__globals__)
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                scope[variable] = cell.cell_contents
        for used in sorted(_outer_names(source)):
            if used in scope:
                self.bind(used, scope[used])
            elif not hasattr(builtins, used):
                raise InputError(f"'{name}' uses '{used}', which is not defined. Define it first.")
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import):
                for imported in inner.names:
                    _require_installed(imported.name)
            elif isinstance(inner, ast.ImportFrom):
                _require_installed("." * inner.level + (inner.module or ""))
            elif isinstance(inner, ast.Attribute):
                self._import_submodule(ast.unparse(inner))
        self.blocks.append(source)

    def _import_submodule(self, dotted: str) -> None:
        """`import urllib` does not give urllib.parse."""
        first, _, rest = dotted.partition(".")
        if isinstance(package := self.values.get(first), ModuleType):
            full = f"{package.__name__}.{rest}"
            if full in sys.modules:
                self.imports.add(f"import {full}" if package.__name__ == first else f"__import__({full!r})")

    def _literal(self, name: str, value: Any) -> str:
        kind = type(value)
        if kind is str and _SECRET.search(name):
            raise InputError(
                f"'{name}' may be a secret. Read it from os.environ inside the function, or rename it."
            )
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, str, bytes, range):
            return repr(value)
        if kind.__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
            return self._literal(name, value.item())
        if kind is re.Pattern:
            self.bind("re", re)
            flags = value.flags & ~re.UNICODE.value
            return f"re.compile({value.pattern!r}{f', {flags}' if flags else ''})"
        if kind is dict:
            pairs = (
                f"{self._literal(name, key)}: {self._literal(f'{name}[{key!r}]', each)}"
                for key, each in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        if kind in (list, tuple, set, frozenset):
            parts = [self._literal(name, each) for each in value]
            listed = f"[{', '.join(parts if kind in (list, tuple) else sorted(parts))}]"
            return listed if kind is list else f"{kind.__name__}({listed})"
        what = "a class of your own" if inspect.isclass(value) else f"a {kind.__name__}"
        raise InputError(
            f"'{name}' holds {what}, which cannot be written as source. Make it inside the function, or "
            "inside a helper marked @functools.cache."
        )

    def check(self, source: str) -> None:
        """A default was worked out when its function was defined, from values that may have changed since."""
        names: dict[str, Any] = {"__name__": "stored"}
        try:
            exec(compile(source, "<stored>", "exec"), names)
        except Exception as error:  # a decorator may raise anything
            raise InputError(f"its copy fails with {error!r}. {_IN_A_FILE}") from None
        for name, function in self.functions.items():
            copied = inspect.signature(inspect.unwrap(names[name])).parameters
            for key, parameter in inspect.signature(function).parameters.items():
                if key not in copied or not _is_same(copied[key].default, parameter.default):
                    raise InputError(
                        f"'{key}' in '{name}' has changed since it was defined. Define it again."
                    )


def _is_same(copied: Any, default: Any) -> bool:
    return callable(default) or copied is default or (copied == default) is True


def _definition(function: FunctionType) -> tuple[str, ast.FunctionDef]:
    name = function.__code__.co_name
    try:
        source = inspect.getsource(function)
        indented = source[0].isspace()  # dedenting would change a text of several lines
        node = ast.parse(f"if True:\n{source}").body[0].body[0] if indented else ast.parse(source).body[0]  # type: ignore[attr-defined]
    except (OSError, SyntaxError, IndexError):
        node = None
    if not isinstance(node, ast.FunctionDef) or node.name != name:
        raise InputError(f"Python has no plain def for '{name}' at hand. {_IN_A_FILE}")
    return (ast.unparse(node) if indented else source).strip(), node


def _wrappings(function: Any) -> int:
    return 1 + _wrappings(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def _outer_names(source: str) -> set[str]:
    def names(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (
            each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
        )
        for child in table.get_children():
            yield from names(child)

    try:
        return set(names(symtable.symtable(_FUTURE + source, "<function>", "exec")))
    except SyntaxError as error:  # as for `nonlocal`
        raise InputError(f"it does not stand alone ({error.msg}). {_IN_A_FILE}") from None


def _home(value: Any) -> str | None:
    """The installed module from which a function or a class can be imported."""
    home = getattr(value, "__module__", None) if callable(value) else None
    found = getattr(sys.modules.get(home or ""), getattr(value, "__name__", ""), None) if home else None
    return home if home and found is value and _is_installed(home) else None


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "evalkit" or package in sys.builtin_module_names:
        return True
    try:
        spec = importlib.util.find_spec(package) if package not in ("", "__main__") else None
    except ValueError:
        spec = None
    if spec is None:
        return False
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return places == ["frozen"] or any(Path(place).is_relative_to(root) for place in places for root in roots)


def _require_installed(module: str) -> None:
    if not _is_installed(module):
        raise InputError(
            f"it uses the module '{module}', which is not an installed package, so a later run may not find it. "
            f"Install it; or, above the function, write from {module} import NAME, and that source is stored too."
        )

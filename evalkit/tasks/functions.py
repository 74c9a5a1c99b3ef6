"""A user's Python function as a metric. Its file is run only to check it and to score, never to read a run."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from evalkit.core.errors import InputError, suggest
from evalkit.core.files import digest
from evalkit.study.function_metric import FunctionMetric
from evalkit.study.stored import plain_stem

PROBED_ITEMS = 8
_SIGNATURE = "Write it as def {}(output, reference), and add a parameter named prompt if it needs that."
_NAMES_OF_A_REFERENCE = {"reference", "references", "ref", "expected", "target", "gold", "truth", "y_true"}


class Case(NamedTuple):
    """What a function is given of one item."""

    item: str  # its id, for errors
    prompt: str
    output: str
    references: Sequence[str]


def scores(named: FunctionMetric, cases: Sequence[Case]) -> np.ndarray:
    """Each output against the reference that suits it best. Raises InputError, since no score may be made up."""
    function, best = _load(named), min if named.better == "lower" else max
    return np.array([best(_score(named, function, case, one) for one in case.references) for case in cases])


def check(named: FunctionMetric, right: Sequence[Case]) -> None:
    """Try it on a few right answers, and on the same answers given to the wrong items.

    A function that ignores the reference scores both alike, so only an error rate prefers the wrong ones.
    """
    shifted = [case._replace(output=right[at - 1].output) for at, case in enumerate(right)]
    on_right, on_wrong = (float(scores(named, cases).mean()) for cases in (right, shifted))
    if not named.better and on_wrong > on_right + 1e-9:
        raise InputError(
            f"metrics: {named.function} scores wrong answers higher than right ones ({on_wrong:.3g} against "
            f"{on_right:.3g}). If lower is better, list it as {_declaration(named, 'lower')}; if not, "
            'likewise with "higher".'
        )


def _declaration(named: FunctionMetric, better: str, more: str = "") -> str:
    return f'{{"function": {named.function}, "better": "{better}"{more}}}'


def _score(named: FunctionMetric, function: Callable[..., Any], case: Case, reference: str) -> float:
    subject, (low, high) = f"metrics: {named.function}", named.bounds
    try:
        given = function(case.output, reference, case.prompt)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{subject} failed on item {case.item}, with {_brief(error)}. It has to give a score for any output."
        ) from error
    score = float(given) if isinstance(given, Real | np.bool_) else np.nan
    if np.isnan(score):
        what = repr(given) if given is None or isinstance(given, Real) else f"a {type(given).__name__}"
        raise InputError(f"{subject} returned {what} for item {case.item}. Return one number for every item.")
    slack = 1e-6 * (high - low)  # as in the cosine of two equal vectors
    if not low - slack <= score <= high + slack:
        declared = _declaration(named, named.better or "higher", ', "bounds": [LEAST, MOST]')
        raise InputError(
            f"{subject} returned {score:g} for item {case.item}, outside {low:g} to {high:g}. Keep it within "
            f"those, or declare its scale and which way is better, as in {declared}."
        )
    return min(max(score, low), high)


def _load(named: FunctionMetric) -> Callable[[str, str, str], Any]:
    """It takes an output, a reference and a prompt."""
    file = f"{plain_stem(named.file)}.py"
    try:
        names = vars(_module(named.file, Path(named.file).read_bytes()))
    except (Exception, SystemExit) as error:  # as above
        raise InputError(
            f"metrics: {file} cannot be loaded ({_brief(error)}). It is copied into the run, so it may import "
            "only installed packages."
        ) from error
    if not callable(function := names.get(named.function)):
        known = [name for name, value in names.items() if inspect.isfunction(value)]
        raise InputError(
            f"metrics: {file} has no function '{named.function}'. {suggest(named.function, known)}"
        )
    try:
        signature = inspect.signature(function)
        keys = ["prompt"] if "prompt" in signature.parameters else []
        signature.bind("", "", **dict.fromkeys(keys))
        fits = next(iter(signature.parameters)) not in _NAMES_OF_A_REFERENCE
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise InputError(
            f"metrics: {named.function} has to take the model's output, and then the reference. "
            f"{_SIGNATURE.format(named.function)}"
        )
    return lambda output, reference, prompt: function(output, reference, **dict.fromkeys(keys, prompt))


@cache
def _module(path: str, source: bytes) -> ModuleType:
    module = ModuleType(f"evalkit_metric_{digest(path)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look for it there
    exec(compile(source, path, "exec"), vars(module))
    return module


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(".: ")

"""What all settings share: refusal of unknown keys, and field types that carry a unit or a path.

A type says how it is read, how the JSON Schema describes it, and how it is stored.
"""

import os
import re
import unicodedata
from collections.abc import Collection
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    StringConstraints,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core.core_schema import no_info_before_validator_function

from evalkit.core import units
from evalkit.core.decimal_marks import beyond_doubt
from evalkit.core.errors import suggest
from evalkit.core.project import locate

NO_BREAK_CURE = "Replace the no-break spaces, which pasted text brings, with plain ones."


class Settings(BaseModel):
    """A field's name carries its unit, and its alias is the key that a study file uses."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        return cls.known_entries(given) if isinstance(given, dict) else given

    @classmethod
    def known_entries(cls, given: dict[Any, Any]) -> dict[str, Any]:
        """A copy without the keys that were left empty, which so take their defaults."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {cls._cure(str(key), known)}")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def _cure(cls, key: str, known: list[str]) -> str:
        """YAML makes keys of several slips, for which the nearest key would be a false lead."""
        if re.match(r"\d", key):
            return "Within braces a comma ends a value. Write numbers like 10000 or 0.5."
        if "\xa0" in key:
            return NO_BREAK_CURE
        if re.match(r"\w+[:=]", key):
            return "Write a colon and a plain space after a key."
        for name, field in cls.model_fields.items():
            inner = type(field.default).model_fields if isinstance(field.default, Settings) else {}
            if key in (each.alias or own for own, each in inner.items()):
                return f"It belongs under '{name}', indented."
        return suggest(key, known)

    def dump(self) -> dict[str, Any]:
        """The keys that were given, in a form that reads back to the same settings."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude_none=True)


def beside_study(path: str, info: ValidationInfo) -> str:
    """Make a path absolute, from the study file's folder. Built-in and Hub locations stay as they are.

    A path in an override that is not there counts from where it was typed.
    """
    if path.startswith(("builtin:", "hf://")):
        return path
    if path.startswith(("http://", "https://")):
        raise ValueError("web addresses are not fetched. Download the file, and give its path.")
    if not (folder := (info.context or {}).get("folder")):
        return str(locate(path))
    beside = folder / os.path.expanduser(path)  # noqa: PTH111 (Path raises on ~$log.xlsx)
    typed = path in (info.context or {}).get("overrides", "")
    use_own = typed and not os.path.lexists(beside) and os.path.lexists(locate(path))
    return os.path.normpath(locate(path) if use_own else beside)


def _file_or_address(written: str, info: ValidationInfo) -> str:
    if not written.startswith(("http://", "https://")):
        return beside_study(written, info)
    parts = urlsplit(written)
    if parts.scheme != "https" or not parts.hostname:
        raise ValueError("give an https address, so that nobody on the way can change the prices.")
    if parts.username or parts.password or parts.query:
        raise ValueError("keep credentials and queries out of the address, since the report shows it.")
    return written


def _stored_in(unit: str) -> PlainSerializer:
    return PlainSerializer(lambda value: beyond_doubt(repr(value)) + unit, str)


def _typed_like(*examples: str, plain: JsonSchemaValue | None = None) -> WithJsonSchema:
    """The schema of text with a unit. `plain` is the numbers that may go without one."""
    forms = [{"type": "string", "pattern": r"\d"}, plain or {"const": 0}]
    return WithJsonSchema({"anyOf": forms, "examples": list(examples)})


def any_spelling(words: Collection[str]) -> JsonSchemaValue:
    """The schema of words that are offered as they are, and accepted in either case and with - for _."""
    spellings = (
        "".join("[-_]" if letter == "_" else f"[{letter}{letter.upper()}]" for letter in word)
        for word in words
    )
    return {"anyOf": [{"enum": list(words)}, {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}]}


def _folded(word: object) -> object:
    return word.strip().lower().replace("-", "_") if isinstance(word, str) else word


def _readable_price(written: object) -> str:
    units.parse_usd_per_month(written)
    return str(written)


def _both_ends(given: object) -> object:
    return given if isinstance(given, list | tuple) else (given, given)


_AMOUNT = {"type": "number", "minimum": 0}
_A_PRICE = _typed_like("20/month", "0.526/hour")
_LOW_FIRST = AfterValidator(lambda ends: tuple(sorted(ends)))

Folded = GetPydanticSchema(  # for a Literal
    lambda words, handler: no_info_before_validator_function(_folded, handler(words)),
    lambda schema, handler: any_spelling(handler(schema)["enum"]),
)
Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100),
    AfterValidator(lambda name: unicodedata.normalize("NFC", name)),  # é is one character or two
]
Location = Annotated[str, StringConstraints(min_length=1), AfterValidator(beside_study)]
LocationOrAddress = Annotated[str, StringConstraints(min_length=1), AfterValidator(_file_or_address)]
Seconds = Annotated[
    float, BeforeValidator(units.parse_duration_s), _typed_like("500ms", "2s", "8h"), _stored_in("s")
]
CONFIRM_S, LONGEST_CONFIRM_S = 120.0, 24 * 3600.0


def _time_or_switch(written: object) -> float:
    return CONFIRM_S * written if isinstance(written, bool) else units.parse_duration_s(written)


ConfirmTime = Annotated[
    float,
    BeforeValidator(_time_or_switch),
    Field(le=LONGEST_CONFIRM_S),
    _typed_like("2min", plain={"type": "boolean"}),
    PlainSerializer(lambda time_s: beyond_doubt(repr(time_s)) + "s" if time_s else False),
]
Rate = Annotated[
    float, BeforeValidator(units.parse_rate_rps), _typed_like("2/s", "30/min", "10k/day"), _stored_in("/s")
]
# Kept as written: its unit says how it is billed.
Price = Annotated[str, BeforeValidator(_readable_price), _A_PRICE]
UsdPerMonth = Annotated[float, BeforeValidator(units.parse_usd_per_month), _A_PRICE, _stored_in("/month")]
UsdPerMtok = Annotated[
    float, BeforeValidator(units.parse_usd_per_mtok), _typed_like("0.15/Mtok"), _stored_in("/Mtok")
]
UsdPerRequest = Annotated[
    float, BeforeValidator(units.parse_usd_per_request), _typed_like("5/1k requests"), _stored_in("/request")
]
Usd = Annotated[float, BeforeValidator(units.parse_usd), _typed_like("$12k", plain=_AMOUNT)]
Bytes = Annotated[int, BeforeValidator(units.parse_bytes), _typed_like("512MB", "8GB"), _stored_in("B")]
BytesPerS = Annotated[int, BeforeValidator(units.parse_bytes_per_s), _typed_like("936GB/s"), _stored_in("B")]
Number = Annotated[float, BeforeValidator(units.parse_number), _typed_like("1.2k", plain=_AMOUNT)]
Count = Annotated[
    int, BeforeValidator(units.parse_count), _typed_like("20k", plain=_AMOUNT | {"type": "integer"})
]
Fraction = Annotated[float, BeforeValidator(units.parse_fraction), _typed_like("70%", plain=_AMOUNT)]
Increase = Annotated[
    float,
    BeforeValidator(units.parse_increase),
    _typed_like("20%", plain=_AMOUNT | {"exclusiveMaximum": 1}),
    PlainSerializer(lambda part: part if part < 1 else f"{part * 100:.15g}%", float | str),
]
UsdRange = Annotated[tuple[Usd, Usd], BeforeValidator(_both_ends, tuple[Usd, Usd] | Usd), _LOW_FIRST]
IncreaseRange = Annotated[
    tuple[Increase, Increase], BeforeValidator(_both_ends, tuple[Increase, Increase] | Increase), _LOW_FIRST
]

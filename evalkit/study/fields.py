"""What all settings share: refusal of unknown keys, and fields that carry a unit or a path."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    StringConstraints,
    ValidationInfo,
    model_validator,
)

from evalkit.core import units
from evalkit.core.errors import suggest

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
    """Make a path absolute, from the study file's folder. Built-in and Hub locations stay as they are."""
    if path.startswith(("builtin:", "hf://")):
        return path
    if path.startswith(("http://", "https://")):
        raise ValueError("web addresses are not fetched. Download the file, and give its path.")
    folder = (info.context or {}).get("folder", Path.cwd())
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 (Path raises on ~$log.xlsx)


def _written(unit: str) -> PlainSerializer:
    """1.125 is stored as 1.1250, which no reader takes for a thousand."""
    return PlainSerializer(lambda value: re.sub(r"^[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", repr(value)) + unit, str)


def _folded(word: object) -> object:
    return word.strip().lower().replace("-", "_") if isinstance(word, str) else word


Folded = BeforeValidator(_folded)
Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100),
    AfterValidator(lambda name: unicodedata.normalize("NFC", name)),  # é is one character or two
]
Location = Annotated[str, StringConstraints(min_length=1), AfterValidator(beside_study)]
Seconds = Annotated[float, BeforeValidator(units.parse_duration_s), _written("s")]
Rate = Annotated[float, BeforeValidator(units.parse_rate_rps), _written("/s")]
UsdPerMonth = Annotated[float, BeforeValidator(units.parse_usd_per_month), _written("/month")]
UsdPerMtok = Annotated[float, BeforeValidator(units.parse_usd_per_mtok), _written("/Mtok")]
Usd = Annotated[float, BeforeValidator(units.parse_usd)]
Bytes = Annotated[int, BeforeValidator(units.parse_bytes), _written("B")]
BytesPerS = Annotated[int, BeforeValidator(units.parse_bytes_per_s), _written("B")]
Number = Annotated[float, BeforeValidator(units.parse_number)]
Count = Annotated[int, BeforeValidator(units.parse_count)]
Fraction = Annotated[float, BeforeValidator(units.parse_fraction)]
Increase = Annotated[
    float,
    BeforeValidator(units.parse_increase),
    PlainSerializer(lambda part: part if part < 1 else f"{part * 100:.15g}%", float | str),
]

"""The study file's JSON Schema, for editors.

pydantic describes values as they are once read, where `2/s` is 2.0. This describes what people write.
It leaves the rules between keys to `evalkit check`.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from evalkit.core import units
from evalkit.study import Study
from evalkit.study.sets import METRICS
from evalkit.study.variants import ALIASES, GGUF_BITS, TORCH_BITS

Schema = dict[str, Any]


def _quantity(*examples: str, plain: Schema | None = None) -> Schema:
    """Text with a unit. `plain` is the numbers that may go without one."""
    return {
        "anyOf": [{"type": "string", "pattern": r"\d"}, plain or {"const": 0}],
        "examples": list(examples),
    }


_ANY_AMOUNT = {"type": "number", "minimum": 0}
_WRITTEN: dict[str, Schema] = {  # by the name of the function that reads it
    units.parse_duration_s.__name__: _quantity("500ms", "2s", "8h"),
    units.parse_rate_rps.__name__: _quantity("2/s", "30/min", "10k/day"),
    units.parse_usd_per_month.__name__: _quantity("20/month", "0.526/hour"),
    "_readable_price": _quantity("20/month", "0.526/hour"),
    units.parse_usd_per_mtok.__name__: _quantity("0.15/Mtok"),
    units.parse_bytes.__name__: _quantity("512MB", "8GB"),
    units.parse_bytes_per_s.__name__: _quantity("936GB/s"),
    units.parse_number.__name__: _quantity("1.2k", plain=_ANY_AMOUNT),
    units.parse_increase.__name__: _quantity("20%", plain=_ANY_AMOUNT | {"exclusiveMaximum": 1}),
    units.parse_usd.__name__: _quantity("$12k", plain=_ANY_AMOUNT),
    units.parse_count.__name__: _quantity("20k", plain={"type": "integer", "minimum": 0}),
    units.parse_fraction.__name__: _quantity("70%", plain=_ANY_AMOUNT),
}
_DESCRIPTIONS = {
    "name": "Names the study's folder under outputs/. By default, the file's name.",
    "model": "A Hub id, a local folder, a .gguf file, or repo/file.gguf.",
    "reference": "What the others are compared with: a variant's name, or any form that a variant takes.",
    "device": "Where variants run, unless one has its own.",
    "variants": "The precisions, models and endpoints to measure.",
    "sets": "The data that quality is measured on. By default, a built-in text.",
    "gates": "How much worse than the reference is acceptable. By default, 2% or 0.02 on each set.",
    "workload": "Your traffic: a rate, a request log or a bulk job.",
    "slo": "Latency targets, and the share of requests that may fail.",
    "speed": "How speed is measured, and the engine's settings.",
    "machine": "The machine that this run measures, and its price.",
    "nodes": "The kinds of node in a Ray cluster, each a priced machine, for 'evalkit run --ray'.",
    "offers": "Other ways to serve it: rented or owned machines, and hosted APIs.",
    "price_lists": "Files of offers, searched before the built-in catalog.",
    "availability": "Spare machines, and what must hold after a failure.",
    "growth": "Of traffic in a year, or its low and high ends, for the five-year cost.",
    "max_utilization": "A replica is sized to run no hotter at the peak. By default, 0.7.",
    "routing": "How requests are spread over replicas.",
    "self_hosted_only": "Rules out hosted APIs.",
    "report": "'texts: false' leaves your prompts and the answers out, for sharing.",
    "baseline": "A run folder that each new run is compared with.",
    "keep": "How many dated run folders stay, besides pinned ones. By default, all.",
    "seed": "Of the shuffle of each set, and of the timed requests.",
    "trust_remote_code": "Lets a model or a metric from the Hub run its own code.",
    "allow_conversion_faults": "Measures a GGUF even if it does not behave as its original does.",
    "llama_cpp_source": "A local copy of llama.cpp's source, for its converter.",
}


def _words(words: list[str]) -> Schema:
    """Offered as they are, and accepted in either case and with - for _."""
    spellings = (
        "".join("[-_]" if letter == "_" else f"[{letter}{letter.upper()}]" for letter in word)
        for word in words
    )
    return {"anyOf": [{"enum": words}, {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}]}


class _AsWritten(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Schema:
        """pydantic leaves a quantity's bounds under its own names. They are in its unit once read."""
        written = super().generate_inner(schema)
        for bound in ("gt", "ge", "lt", "le"):
            written.pop(bound, None)
        return written

    def function_before_schema(self, schema: Any) -> Schema:
        reader = schema["function"]["function"].__name__
        if reader in _WRITTEN:
            return dict(_WRITTEN[reader])
        inner = super().function_before_schema(schema)
        if reader == "_folded":
            return _words(inner["enum"])
        return {"anyOf": [inner, inner["prefixItems"][0]]} if reader == "_both_ends" else inner

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def default_schema(self, schema: Any) -> Schema:
        """Any such key may be left empty. Its default is left out, since that is not in written form."""
        inner = schema["schema"]
        written = self.generate_inner(inner["schema"] if inner["type"] == "nullable" else inner)
        return {"anyOf": [written, {"type": "null"}]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def study_schema() -> Schema:
    schema = Study.model_json_schema(schema_generator=_AsWritten)
    parts, keys, text = schema["$defs"], schema["properties"], {"type": "string"}
    precision = _words(list(TORCH_BITS | GGUF_BITS | dict.fromkeys(ALIASES)))
    parts["Variant"]["properties"]["precision"]["anyOf"][0] = precision
    parts["Variant"]["properties"]["launch"]["anyOf"].append(text)
    parts["Gate"]["properties"]["metric"]["examples"] = sorted(
        {name for each in METRICS.values() for name in each}
    )
    parts["SetSpec"]["required"].remove("name")
    for part in ("Variant", "Offer"):
        del parts[part]["required"]
    variant = {"$ref": "#/$defs/Variant"}
    gguf_file = text | {"pattern": r"\.[gG][gG][uU][fF]$"}
    keys["variants"]["anyOf"][0]["items"] = {"anyOf": [precision, gguf_file, variant]}
    keys["variants"]["anyOf"].append(text)
    keys["reference"]["anyOf"].append(variant)
    keys["offers"]["anyOf"][0]["items"] = {"anyOf": [text, {"$ref": "#/$defs/Offer"}]}
    for key, description in _DESCRIPTIONS.items():
        keys[key]["description"] = description
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "evalkit study"}

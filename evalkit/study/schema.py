"""The study file's JSON Schema, for editors.

pydantic describes values as they are once read, where `2/s` is 2.0. This describes what people write: the field
types in fields.py each say that for themselves. It leaves the rules between keys to `evalkit check`.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from evalkit.study import Study
from evalkit.study.fields import any_spelling
from evalkit.study.sets import all_metrics
from evalkit.study.variants import precision_names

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


class _AsWritten(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """pydantic leaves a quantity's bounds under its own names. They are in its unit once read."""
        written = super().generate_inner(schema)
        for bound in ("gt", "ge", "lt", "le"):
            written.pop(bound, None)
        return written

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Any such key may be left empty. Its default is left out, since that is not in written form."""
        inner = schema["schema"]
        written = self.generate_inner(inner["schema"] if inner["type"] == "nullable" else inner)
        return {"anyOf": [written, {"type": "null"}]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def study_schema() -> JsonSchemaValue:
    schema = Study.model_json_schema(schema_generator=_AsWritten)
    parts, keys, text = schema["$defs"], schema["properties"], {"type": "string"}
    precision = any_spelling(precision_names())
    parts["Variant"]["properties"]["precision"]["anyOf"][0] = precision
    parts["Variant"]["properties"]["launch"]["anyOf"].append(text)
    parts["Gate"]["properties"]["metric"]["examples"] = sorted(all_metrics())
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

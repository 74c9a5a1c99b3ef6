"""The study file's JSON Schema, for editors.

pydantic describes values as they are once read, where `2/s` is 2.0. This describes what people write: the field
types in fields.py each say that for themselves. It leaves the rules between keys to `evalkit check`.
"""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from evalkit.core import gguf_names
from evalkit.study import Study
from evalkit.study.descriptions import DESCRIPTIONS
from evalkit.study.fields import any_spelling
from evalkit.study.sets import all_metrics
from evalkit.study.variants import precision_names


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
    precision = {"anyOf": [any_spelling(precision_names()), text | {"pattern": f"^({gguf_names.MIX})$"}]}
    parts["Variant"]["properties"]["precision"]["anyOf"][0] = precision
    parts["Variant"]["properties"]["launch"]["anyOf"].append(text)
    parts["Gate"]["properties"]["metric"]["examples"] = sorted(all_metrics())
    parts["SetSpec"]["required"].remove("name")
    for part in ("Variant", "Offer"):
        del parts[part]["required"]
    variant = {"$ref": "#/$defs/Variant"}
    gguf_file = text | {"pattern": r"(\.[gG][gG][uU][fF]|/.+:[\w.-]+)(@.+)?$"}
    keys["variants"]["anyOf"][0]["items"] = {"anyOf": [precision, gguf_file, variant]}
    keys["variants"]["anyOf"].append(text)
    keys["search"]["anyOf"] += [{"type": "boolean"}, text | {"pattern": r"\d"}]
    keys["reference"]["anyOf"].append(variant)
    keys["offers"]["anyOf"][0]["items"] = {"anyOf": [text, {"$ref": "#/$defs/Offer"}]}
    keys["services"]["anyOf"][0]["additionalProperties"] = {"anyOf": [text, {"$ref": "#"}]}
    keys["chain"]["anyOf"][0]["items"] = {"anyOf": [text, {"$ref": "#/$defs/Link"}]}
    for part in ("Machine", "Offer", "NodeKind"):
        parts[part]["properties"]["autoscale"]["anyOf"].append({"type": "boolean"})
    parts["Offer"]["properties"]["resources"]["anyOf"].append(text)
    parts["Offer"]["properties"]["engine"]["anyOf"].append(text)
    for name, part in {"Study": schema, **parts}.items():
        for key, described in DESCRIPTIONS.get(name, {}).items():
            part["properties"][key]["description"] = described.text
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "evalkit study"}

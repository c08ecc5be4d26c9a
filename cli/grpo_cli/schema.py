"""`grpo schema`: the JSON Schema of a manifest, for editors."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from grpo_api import API_VERSION, VERSION
from grpo_api.base import Json
from grpo_api.kinds import RESOURCES


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Json:
    """Any document of another API passes, since a manifest may hold ConfigMaps and Secrets."""
    references, definitions = models_json_schema(
        [(model, "validation") for model in RESOURCES.values()],
        ref_template="#/definitions/{model}",
        schema_generator=_WithoutTitles,
    )

    def when(field: str, value: str, then: Json) -> Json:
        return {"if": {"required": [field], "properties": {field: {"const": value}}}, "then": then}

    kinds = [when("kind", kind, references[model, "validation"]) for kind, model in RESOURCES.items()]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"A manifest of grpo-operator {VERSION}",
        "type": "object",
        "required": ["apiVersion", "kind"],
        "allOf": [
            when("apiVersion", API_VERSION, {"properties": {"kind": {"enum": list(RESOURCES)}}}),
            *kinds,
        ],
        "definitions": definitions["$defs"],
    }


def schema() -> None:
    """Print the JSON Schema of a manifest, for editors."""
    print(json.dumps(json_schema(), indent=2))

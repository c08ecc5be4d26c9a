"""Turns the models into a CustomResourceDefinition with a structural schema."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from grpo_api import API_VERSION, GROUP
from grpo_api.base import Json, Rule, TransitionRule
from grpo_api.kinds import RESOURCES, plural
from grpo_api.modes import rules_of_modes

_PHASE = ("Phase", "string", ".status.phase", 0)
_STEP = ("Step", "string", ".status.display.step", 0)
_BEST = ("Best", "string", ".status.display.best", 0)
_AGE = ("Age", "date", ".metadata.creationTimestamp", 0)
_REASON = ("Reason", "string", '.status.conditions[?(@.type=="Running")].reason', 1)
_OF_RUNS = (
    ("ETA", "string", ".status.display.eta", 0),
    _BEST,
    _AGE,
    _REASON,
    ("Attempt", "integer", ".status.attempt.number", 1),
    ("Model", "string", ".spec.model.name", 1),
)
_SERVERS = ("Servers", "integer", ".status.pool.ready", 1)
_COLUMNS = {
    "GRPORun": (_PHASE, _STEP, ("Reward", "string", ".status.display.reward", 0), *_OF_RUNS, _SERVERS),
    "SFTRun": (_PHASE, _STEP, ("Loss", "string", ".status.display.loss", 0), *_OF_RUNS),
    "RetrieverRun": (_PHASE, _STEP, ("Reward", "string", ".status.display.reward", 0), *_OF_RUNS),
    "GRPOSweep": (_PHASE, ("Done", "string", ".status.display.done", 0), _BEST, _AGE, _REASON),
}


def _validation(rule: Rule[Any] | TransitionRule) -> Json:
    where = {"fieldPath": f".{rule.field}"} if rule.field else {}
    when = {"optionalOldSelf": True} if isinstance(rule, TransitionRule) and rule.on_create else {}
    return {"rule": rule.cel, "message": rule.message, **where, **when}


class _SchemaWithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        model: type[BaseModel] = schema["cls"]
        if rules := [*getattr(model, "rules", ()), *rules_of_modes(model)]:
            result["x-kubernetes-validations"] = [_validation(rule) for rule in rules]
        return result

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _flatten(node: Json, definitions: Json) -> Json:
    """Resolves references and unions, neither of which a structural schema allows."""
    node = dict(node)
    if reference := node.pop("$ref", None):
        return _flatten(definitions[reference.rsplit("/", 1)[1]] | node, definitions)
    if "anyOf" not in node:
        return node
    choices = [choice for choice in node.pop("anyOf") if choice.get("type") != "null"]
    if len(choices) == 1:
        return _flatten(choices[0] | node, definitions)
    if sorted(choice["type"] for choice in choices) != ["integer", "string"]:
        raise TypeError(f"Kubernetes has no union but integer or string: {node}")
    merged: Json = choices[0] | choices[1] | node | {"x-kubernetes-int-or-string": True}
    del merged["type"]
    return merged


def _structural(node: Json, definitions: Json, *, has_defaults: bool) -> Json:
    node = _flatten(node, definitions)
    for key in ("title", "examples", "propertyNames", "$defs"):
        node.pop(key, None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if (default := node.pop("default", None)) is not None and has_defaults:
        node["default"] = _without_nulls(default)
    if not node:  # any JSON value
        return {"x-kubernetes-preserve-unknown-fields": True}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node |= {bound: node[exclusive], exclusive: True}

    def convert(child: Json) -> Json:
        return _structural(child, definitions, has_defaults=has_defaults)

    others = node.pop("additionalProperties", False)
    if "properties" in node:
        node["properties"] = {name: convert(child) for name, child in node["properties"].items()}
    elif others is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        node["additionalProperties"] = convert(others)
    if "items" in node:
        node["items"] = convert(node["items"])
    return node


def schema(kind: str) -> Json:
    root = RESOURCES[kind].model_json_schema(schema_generator=_SchemaWithRules)
    fields, definitions = root["properties"], root["$defs"]
    return {
        "description": root["description"],
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _structural(fields["spec"], definitions, has_defaults=True),
            # Only the operator writes the status, and it must read back exactly what it wrote.
            "status": _structural(fields["status"], definitions, has_defaults=False),
        },
        "x-kubernetes-validations": root["x-kubernetes-validations"],
    }


def definition(kind: str) -> Json:
    names = {"kind": kind, "plural": plural(kind), "singular": kind.lower()}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural(kind)}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": names | {"shortNames": [RESOURCES[kind].short_name]},
            "versions": [
                {
                    "name": API_VERSION.split("/")[1],
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [
                        {"name": name, "type": type_, "jsonPath": path, "priority": priority}
                        for name, type_, path, priority in _COLUMNS[kind]
                    ],
                    "schema": {"openAPIV3Schema": schema(kind)},
                }
            ],
        },
    }

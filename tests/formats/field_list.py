"""`fields.txt`: a line for each field, as `KIND PATH TYPE CHOICES... = DEFAULT`."""

import json
import re

from api.schema_walk import all_fields
from grpo_api.kinds import RESOURCES

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e-?\d+)?(?:[KMGT]i)?")


def default_of(node):
    """The schema's, as JSON. Of one that code applies, the numbers that the description gives for it."""
    if "default" not in node:
        numbers = _NUMBER.findall(
            node.get("description", "").replace("Default", "default").partition("default")[2]
        )
        return f"described as {' '.join(numbers)}" if numbers else ""
    default, parts = node["default"], node.get("properties")
    if parts:  # they have lines of their own, and a later release may add some
        default = {name: value for name, value in default.items() if value != parts[name].get("default")}
    return json.dumps(default, sort_keys=True)


def lines():
    """A sweep's template is a GRPORun's spec."""
    for kind in RESOURCES:
        for path, node in all_fields(kind):
            if not path.startswith("spec.template.spec."):
                shape = " ".join([kind, path, node.get("type", "any"), *node.get("enum", ())])
                yield f"{shape} = {default}" if (default := default_of(node)) else shape


def parsed(line):
    shape, _, default = line.partition(" = ")
    kind, path, type_, *choices = shape.split()
    return kind, path, type_, choices, default

"""The fields of a CRD's schema, by path. The items of a list are at `.0`."""

from grpo_api import crd
from grpo_api.kinds import RESOURCES

SCHEMAS = {kind: crd.schema(kind)["properties"] for kind in RESOURCES}


def fields(node, path):
    """Every field below the node, objects included."""
    if "properties" in node.get("items", {}):
        node, path = node["items"], f"{path}.0"
    for name, child in node.get("properties", {}).items():
        yield (own := f"{path}.{name}".removeprefix(".")), child
        yield from fields(child, own)


def all_fields(kind):
    for part in ("spec", "status"):
        yield part, SCHEMAS[kind][part]
        yield from fields(SCHEMAS[kind][part], part)


def is_leaf(node):
    return "properties" not in node.get("items", node)

"""Adds to the manifests on standard input what a real cluster has: a default class, and a way to the Hub."""

import json
import sys

import yaml

from cluster.harness import GPU_TAINT
from support.runs import merged

if __name__ == "__main__":
    storage_class, hub = sys.argv[1:]
    env = [{"name": "HF_ENDPOINT", "value": hub}, {"name": "HF_HUB_DISABLE_XET", "value": "1"}]
    own = {"storage": {"className": storage_class}, "workers": {"env": env, "tolerations": [GPU_TAINT]}}
    for document in yaml.safe_load_all(sys.stdin):
        if spec := document.get("spec"):
            publisher = {"hub": {"publisher": {"env": env}}} if "hub" in spec else {}
            document["spec"] = merged(spec, own | publisher)
        print(json.dumps(document))

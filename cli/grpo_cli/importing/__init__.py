"""`grpo import`: the recipes of other trainers in, manifests out."""

"""How much of an adapter's update is in merged weights."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support.local import weights_of


@torch.no_grad()
def kept_share(merged, exact, start):
    """The slope of the merged weights' change against the exact one: 1 if all of it is there."""
    found, wanted = (
        torch.cat([(weights[name].double() - start[name].double()).flatten() for name in merged])
        for weights in (merged, exact)
    )
    return float(found @ wanted / (wanted @ wanted))


def exact_weights(export, model_dir):
    """The starting weights of bfloat16 with the export's adapter added in float32, and without it."""
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype="bfloat16").float()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    return PeftModel.from_pretrained(model, export / "adapter").merge_and_unload().state_dict(), start


def exported_share(export, model_dir):
    return kept_share(weights_of(export), *exact_weights(export, model_dir))

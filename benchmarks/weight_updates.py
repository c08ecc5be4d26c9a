"""The bytes that each of a pool's servers pulls after a step, beside those of the whole model in bfloat16.

    python benchmarks/weight_updates.py [--steps 3] [--learning-rate 1e-6]

It trains all of the quickstart's model through a real vLLM. The float32 master weights of a new run are
numbers of bfloat16, so for many steps few of them reach the next. Here each starts at a random place between
two, as after a long run, which sends more.
"""

import argparse
import tempfile

import torch
from quickstart_runs import quickstart_with_pool, run
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_worn_model(name: str, folder: str) -> int:
    """Returns its bytes in bfloat16."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for weight in model.parameters():
        # bfloat16 drops the lower 16 bits, so this leaves each weight's nearest number as it is.
        bits = weight.data.view(torch.int32)
        bits += torch.randint_like(bits, 1 - 2**15, 2**15) * (weight != 0)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return int(2 * model.num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    flags, manifest = parser.parse_args(), quickstart_with_pool()
    spec = manifest["spec"]
    del spec["benchmarks"], spec["training"]["lora"]
    # The weights of the last step are sent to nobody.
    spec["training"] |= {"learningRate": flags.learning_rate, "maxSteps": flags.steps + 1}
    with tempfile.TemporaryDirectory(prefix="grpo-weights-") as folder:
        whole = write_worn_model(spec["model"]["name"], folder)
        spec["model"] = {"name": folder, "dtype": "bfloat16"}
        rows = run([manifest]).rows
    print(f"The model has {whole / 1e6:.0f} MB in bfloat16.\n")
    print(
        "| After step | Sent, MB | Share | Trainer's time, s | Gap to vLLM |\n| --- | --- | --- | --- | --- |"
    )
    for row in rows:
        sent, gap = row["weights/sent_bytes"], row["sampling/sampling_logp_difference/mean"]
        cells = row["step"] - 1, f"{sent / 1e6:.2f}", f"{sent / whole:.2%}", row["time/syncing"], f"{gap:.3f}"
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()

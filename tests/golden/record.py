"""Records the named golden runs again, or all of them.

PYTHONPATH=tests .venv/bin/python -m golden.record [NAME...]
"""

import conftest  # noqa: F401  (it sets the tests' environment, before the libraries read it)

# isort: split
import contextlib
import gc
import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from golden import running
from golden.cases import CASES, ONE_RANK, ROW_COUNTS, TWO_RANKS, checkpoint_step
from golden.comparing import distance, in_order, is_repeatable
from golden.running import START, STORED
from grpo_api.contract import step_folder
from grpo_trainer.train import train
from support.in_process import run_here
from support.runs import merged, write_rows
from support.tiny_model import CHAT_TEMPLATE

# Rounding on another CPU moves a cumulative probability by far less.
_LEAST_MARGIN = 5e-6


def _write_model(folder):
    """With few tokens, completions often end early, and a draw seldom falls near the edge between two."""
    moves = [f"{space}{move}</answer>" for move in ("Up", "Down", "Left", "Right") for space in ("", " ")]
    tokens = ["<pad>", "<eos>", "<unk>", *"0123abcdu:_POG \n", *moves]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        initializer_range=0.15,  # large enough for a completion to depend on its prompt
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=1,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def _write_inputs(folder):
    _write_model(folder / "model")
    rows = [
        {
            "prompt": "add " * (n % 3) + f"{n // 4}{'abcd'[n % 4]}",
            "solution": "0123abcd"[n % 4 :][: 1 + n % 5],
            "worth": 1 + n % 2,
        }
        for n in range(max(ROW_COUNTS))
    ]
    for count in ROW_COUNTS:
        write_rows(folder / f"rows-{count}.jsonl", rows[:count])


def _starting_weights(work, name, part):
    if part == "model":
        return load_file(work / "model/model.safetensors")
    # The first step of a warm-up has a rate of 0, so it leaves the adapter as it was made.
    still = {"maxSteps": 1, "epochs": None, "warmupRatio": 0.5}
    with contextlib.chdir(work):
        run_here(
            train, folder := Path(f"{name}-still"), merged(CASES[name], {"spec": {"training": still}}), 1
        )
        return load_file(running.weight_files(folder)[part])


def _cut(folder, step):
    """Leaves the run as a kill soon after that step's save would, less the earlier saves."""
    for saved in [*folder.glob("checkpoints/*"), *folder.glob("exports/step-*"), *folder.glob(".*")]:
        if saved.name != step_folder(step):
            shutil.rmtree(saved) if saved.is_dir() else saved.unlink()
    (folder / "exported.json").write_text(json.dumps([step]))
    (folder / "progress.json").unlink()  # it tells of the last step
    for file in (folder / "metrics.jsonl", folder / "samples.jsonl"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if json.loads(line)["step"] <= step))
    # DeepSpeed copies scripts of its own into each checkpoint. Resuming does not use them.
    checkpoint = folder / "checkpoints" / step_folder(step)
    marker = json.loads((checkpoint / "complete.json").read_text())
    for script in list(checkpoint.glob("*.py")):
        script.unlink()
        del marker["sizes"][script.name]
    (checkpoint / "complete.json").write_text(json.dumps(marker))


def _store(work, name):
    """Returns the least margin of a draw."""
    folder, target = running.folder_of(work, name, START), STORED / name
    seen, sizes = running.seen_in(folder), {}
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for part, file in running.weight_files(folder).items():
        shutil.copyfile(file, target / f"{part}.safetensors")
        sizes[part] = distance(load_file(file), _starting_weights(work, name, part))
    golden = {
        "samples": in_order(seen["samples"]),
        "advantages": in_order(seen["advantages"]),
        "metrics": [
            {key: row[key] if is_repeatable(key) else None for key in row} for row in seen["metrics"]
        ],
        "update_sizes": sizes,
    }
    (target / "golden.json.gz").write_bytes(gzip.compress(json.dumps(golden).encode(), mtime=0))
    _cut(folder, checkpoint_step(name))
    shutil.copytree(folder, target / "run")
    return min(seen["margins"], default=1)


def main(names):
    gc.freeze()  # Accelerate collects garbage for each trainer
    if not (STORED / "inputs").exists():
        _write_inputs(STORED / "inputs")
    with tempfile.TemporaryDirectory() as parent:
        work, margins = running.working_folder(Path(parent)), {}
        for name in filter(ONE_RANK.__contains__, names):
            running.run_on_one_rank(work, name, START)
            margins[name] = _store(work, name)
        if shared := [name for name in names if name in TWO_RANKS]:
            if errors := running.run_on_two_ranks(work, [(name, START) for name in shared]):
                sys.exit(errors)
            margins |= {name: _store(work, name) for name in shared}
    for name, margin in margins.items():
        print(f"{name}: the closest draw is {margin:.1e} from another token")
    if close := [name for name, margin in margins.items() if margin < _LEAST_MARGIN]:
        sys.exit(f"Another CPU may sample other tokens. Choose another training.seed for {', '.join(close)}.")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"There is no case {', '.join(sorted(unknown))}. There are {', '.join(CASES)}.")
    main(sys.argv[1:] or list(CASES))

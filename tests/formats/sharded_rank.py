"""A rank of torchrun that trains the manifest it is given. `grpo run` would store this machine's paths."""

import json
import sys
from pathlib import Path

from grpo_trainer.train import train
from support.in_process import run_here

if __name__ == "__main__":
    run_here(train, Path(sys.argv[1]), json.loads(sys.argv[2]), 1)

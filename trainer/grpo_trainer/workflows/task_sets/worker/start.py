"""The script that the other Python runs. It lets that import these modules, and no other package of ours."""

import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    trainer = Path(__file__).parents[3]
    # Both are left empty, since the second would import the API and its dependencies.
    for name, folder in {"grpo_trainer": trainer, "grpo_trainer.workflows": trainer / "workflows"}.items():
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]

    from grpo_trainer.workflows.task_sets.worker.main import main

    main()

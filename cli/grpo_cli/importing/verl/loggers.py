"""Where metrics go."""

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.outputs import use_wandb
from grpo_cli.importing.verl.draft import ConfigDraft

_LOGGER, _PROJECT = "trainer.logger", "trainer.project_name"


def carry_loggers(draft: ConfigDraft) -> None:
    """W&B is used only where the file asks for it, as it needs a Secret."""
    names = {str(name).lower() for name in draft.take(_LOGGER, list) or ()}
    if "wandb" in names:
        draft.copy(_PROJECT, "logging.wandb.project")
        use_wandb(draft, _LOGGER)
    draft.skip(_PROJECT, "trainer.logger does not name wandb")
    if names - {"console", "tensorboard", "wandb"}:
        draft.note(Topic.DIFFERS, [_LOGGER], "only the log, TensorBoard and W&B are written")

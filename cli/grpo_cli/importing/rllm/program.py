"""What a config of rLLM leaves to the program that calls it: the flow and the data."""

from grpo_cli.importing.locations import LOCAL, MOUNT, is_file
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.rllm.keys import ARGS
from grpo_cli.importing.verl import rewards
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import VALIDATION
from grpo_cli.importing.verl.policy import carry_validation

_COUNTDOWN, _TRAINED, _HELD_OUT = "Jiayi-Pan/Countdown-Tasks-3to4", "train[1024:]", "train[:1024]"
_GRADED = ("single_turn", "multi_turn")
_SOLVERS = 2
_THINKING = "rllm.disable_thinking"


def _rewards(draft: ConfigDraft, flow: str) -> None:
    rewards.refuse_lacking_rewards(draft)
    if key := rewards.function_key(draft):
        if flow == "solver_judge":
            fix = f"choose a workflow that uses yours, with --workflow {' or '.join(_GRADED)}"
            draft.refuse(key, f"solver_judge has rewards of its own; {fix}")
        draft.put("rewards", [rewards.custom_reward(draft, key)], key)
    elif flow in _GRADED:
        is_countdown = draft.at("dataset.name") == _COUNTDOWN
        draft.put("rewards", [{"name": "countdown" if is_countdown else None}], "--workflow")
        if is_countdown:
            text = "the tutorial's reward is countdown; --set rewards.0.name=NAME changes it"
            draft.note(Topic.ASSUMED, (), text)
        elif draft.options.fields.keys().isdisjoint({"rewards", "rewards.0", "rewards.0.name"}):
            draft.refuse(
                "--workflow",
                f"{flow} needs a reward, which rLLM has in its program and not in its config; name it, as in "
                "--set rewards.0.name=accuracy, or --set custom_reward_function.path=my_reward.py",
            )


def _graded(draft: ConfigDraft, name: str) -> None:
    if draft.at("dataset.name") == _COUNTDOWN:
        draft.note(Topic.TO_DO, (), f"{name} needs prompts, which the countdown rows lack; use --dataset")
    if draft.take(_THINKING, bool):
        draft.put("model.chatTemplateArgs", {"enable_thinking": False}, _THINKING)
    if name == "multi_turn":
        turns = f"{ARGS}.max_steps"
        draft.copy(turns if draft.has(turns) else "rllm.agent.max_steps", "workflow.maxTurns")


def carry_workflow(draft: ConfigDraft) -> int:
    """Comes after the data. Returns the sequences of an episode."""
    if (name := draft.options.workflow) is None:
        name = "solver_judge"
        draft.note(Topic.ASSUMED, (), f"the workflow is {name}, as in rLLM's tutorial; --workflow changes it")
    if ":" in name:
        draft.put("workflow", {"name": "custom", "function": name}, "--workflow")
        text = "put the workflow's code in the image, or in a ConfigMap that spec.workflow.configMap names"
        draft.note(Topic.TO_DO, (), text)
    elif name in (*_GRADED, "solver_judge"):
        draft.put("workflow", {"name": name}, "--workflow")
    else:
        draft.refuse("--workflow", f"must be {', '.join(_GRADED)}, solver_judge, or yours as module:function")
    _rewards(draft, name)
    if name in _GRADED:
        _graded(draft, name)
    text = "rLLM's SDK bypasses it too; to stop thinking, use spec.model.chatTemplateArgs"
    draft.skip(_THINKING, text)
    if name == "solver_judge":
        solvers = draft.options.fields.get("workflow.solvers")
        return (solvers if type(solvers) is int else _SOLVERS) + 1
    if name != "single_turn":
        text = "spec.episodes.updates supposes one sequence an episode; with more, each step takes more"
        draft.note(Topic.ASSUMED, (), text)
    return 1


def _named(draft: ConfigDraft, flag: str, given: str | None, key: str) -> tuple[str | None, str]:
    """What the flag names, or else the key, and which of them it was."""
    if given is not None:
        draft.skip(key, f"{flag} holds instead", Topic.DIFFERS)
        return given, flag
    written = draft.source.values.get(key)
    files = draft.take(key, list) if isinstance(written, list) else [draft.take(key, str)]
    if len(files) != 1 or not (files[0] is None or is_file(str(files[0]))):
        draft.refuse(key, f"must be one JSONL, JSON, CSV or Parquet file; join the files, or use {flag}")
        return None, key
    return files[0], key


def carry_dataset(draft: ConfigDraft) -> None:
    name, key = _named(draft, "--dataset", draft.options.dataset, "data.train_files")
    if name is None:
        name = _COUNTDOWN
        text = f"the data is {name} without its first 1,024 rows, as in rLLM's tutorial; --dataset changes it"
        draft.note(Topic.ASSUMED, (), text)
    if is_file(name):
        draft.put("dataset.path", name, key)
    elif name:
        draft.put("dataset.name", name, key)
        draft.put("dataset.split", _TRAINED if name == _COUNTDOWN else None, key)
    else:
        draft.refuse(key, "is empty; name a data set on the Hub, or a file")
    if is_file(name) or name.startswith(LOCAL):
        draft.note(Topic.TO_DO, [key], MOUNT)
    draft.copy("data.prompt_key", "dataset.promptColumn")
    draft.copy("data.max_prompt_length", "dataset.maxPromptTokens")
    draft.copy("data.seed", "training.seed")
    is_shuffled = draft.get("data.shuffle", bool)
    draft.put("trainerArgs.shuffle_dataset", None if is_shuffled else False, "data.shuffle")


def carry_benchmark(draft: ConfigDraft) -> None:
    keys = f"{VALIDATION}.* trainer.test_freq trainer.val_before_train data.val_files"
    is_wanted = (draft.get("trainer.test_freq", int) or 0) > 0 or draft.get("trainer.val_before_train", bool)
    if not is_wanted and draft.options.validation is None:
        draft.skip(keys, "the config never validates")
        return
    rows, key = _named(draft, "--validation", draft.options.validation, "data.val_files")
    if rows is None and draft.at("dataset.name") == _COUNTDOWN:
        rows = _HELD_OUT
    if rows is None:
        text = "nothing is validated, as no rows are held out; name a split or a file with --validation"
        draft.note(Topic.TO_DO, draft.matching(keys), text)
        return
    if not (is_file(rows) or (rows and draft.at("dataset.name"))):
        draft.refuse(key, "must be a JSONL, JSON, CSV or Parquet file, or a split of a data set on the Hub")
    draft.put("benchmarks", [{"name": "workflow", "path" if is_file(rows) else "split": rows}], key)
    if is_file(rows):
        draft.note(Topic.TO_DO, [key], MOUNT)
    carry_validation(draft, f"{VALIDATION}.n", is_greedy=not draft.take(f"{VALIDATION}.do_sample", bool))

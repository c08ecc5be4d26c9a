"""Carries over verl's files: those to train on, and those to validate on."""

import re
from pathlib import PurePosixPath

from grpo_api.base import Json
from grpo_api.benchmarks import MAX_BENCHMARKS
from grpo_api.mixture import MAX_SOURCES
from grpo_cli.importing.locations import MOUNT, is_file
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl import grading, rewards
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import VALIDATION
from grpo_cli.importing.verl.policy import carry_validation

_TRAIN, _HELD_OUT = "data.train_files", "data.val_files"
_MOST_NAME_CHARS = 28


def check_path(draft: ConfigDraft, key: str, path: str) -> None:
    if path.startswith("~"):
        draft.refuse(key, f"~ is another folder in a pod; give the whole path, as with --set {key}=PATH")
    elif "://" in path:
        draft.refuse(key, f"the pods read no URL; copy it to a volume, and add --set {key}=PATH")


def _files(draft: ConfigDraft, key: str, most: int) -> list[str]:
    value = draft.take_as_written(key)
    files = [str(each) for each in (value if isinstance(value, list) else [value]) if each]
    for file in files:
        check_path(draft, key, file)
        if not is_file(file):
            draft.refuse(key, "must name Parquet, JSONL, JSON or CSV files; write several as [a,b]")
    if len(files) > most:
        draft.refuse(key, f"names {len(files)} files, and a run takes {most}; join some")
    if files:
        draft.note(Topic.TO_DO, [key], MOUNT)
    return files[:most]


def _labels(files: list[str]) -> list[str]:
    """Names each file by its stem, or else by its folder, as in gsm8k/test.parquet and math/test.parquet."""
    paths = [PurePosixPath(file.lower()) for file in files]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths]):
        labels = ["-".join(re.findall("[a-z0-9]+", name))[:_MOST_NAME_CHARS] for name in names]
        if all(labels) and len(set(labels)) == len(files):
            return labels
    return [f"file-{number}" for number in range(1, len(files) + 1)]


def _source(draft: ConfigDraft, prefix: str, file: str, grades: Json) -> None:
    draft.put(f"{prefix}dataset.path", file, _TRAIN)
    draft.copy("data.prompt_key", f"{prefix}dataset.promptColumn")
    draft.copy("data.max_prompt_length", f"{prefix}dataset.maxPromptTokens")
    for name, value in grades.items():
        draft.put(f"{prefix}{name}", value, rewards.function_key(draft) or _TRAIN)


def _long_prompts(draft: ConfigDraft) -> None:
    is_filtered = draft.take("data.filter_overlong_prompts", bool)
    if draft.take("data.truncation", str) != "error" and not is_filtered:
        draft.note(Topic.DIFFERS, ["data.truncation"], "a prompt that is too long is dropped, and not cut")


def carry_data(draft: ConfigDraft) -> None:
    files = _files(draft, _TRAIN, MAX_SOURCES)
    grades = grading.graded(draft, "each source's " if len(files) > 1 else "spec.")
    if not files:
        draft.refuse(_TRAIN, f"is missing; add --set {_TRAIN}=FILE")
    elif len(files) == 1:
        _source(draft, "", files[0], grades)
    else:
        draft.put("mixture", [{"name": label} for label in _labels(files)], _TRAIN)
        for at, file in enumerate(files):
            _source(draft, f"mixture.{at}.", file, grades)
        if not all(f"mixture.{at}.weight" in draft.options.fields for at in range(len(files))):
            text = "each file gets an equal share of the prompts, where verl joins them; for verl's shares, "
            draft.note(Topic.TO_DO, [_TRAIN], f"{text}set each spec.mixture[].weight to the file's rows")
    _long_prompts(draft)
    draft.copy("data.seed", "training.seed")
    draft.put(
        "trainerArgs.shuffle_dataset", None if draft.get("data.shuffle", bool) else False, "data.shuffle"
    )
    if arguments := draft.get(key := "data.apply_chat_template_kwargs", dict):
        draft.put("model.chatTemplateArgs", arguments, key, *draft.matching(f"{key}.*"))


def carry_benchmarks(draft: ConfigDraft) -> None:
    """Comes after the data."""
    keys = f"{VALIDATION}.* trainer.test_freq trainer.val_before_train data.val_*"
    if (draft.get("trainer.test_freq", int) or 0) <= 0 and not draft.get("trainer.val_before_train", bool):
        draft.skip(keys, "the config never validates")
        return
    if not (files := _files(draft, _HELD_OUT, MAX_BENCHMARKS)):
        draft.note(Topic.DIFFERS, draft.matching(keys), f"nothing is validated, as {_HELD_OUT} names no file")
        return
    draft.put("benchmarks", [{"name": "workflow", "source": draft.at("mixture.0.name")}], _HELD_OUT)
    carry_validation(draft, f"{VALIDATION}.n", is_greedy=not draft.take(f"{VALIDATION}.do_sample", bool))
    if (limit := draft.number(key := "data.val_max_samples", least=-1)) > 0:
        draft.put("benchmarks.0.limit", limit, key)
        draft.note(Topic.DIFFERS, [key], "the first so many rows of each file are used")
    shared = {name: value for name, value in draft.at("benchmarks.0").items() if value is not None}
    draft.put("benchmarks", [{**shared, "alias": label} for label in _labels(files)], _HELD_OUT)
    for at, file in enumerate(files):
        draft.put(f"benchmarks.{at}.path", file, _HELD_OUT)
    if rewards.function_key(draft):
        text = "the score is the share of rewards that reach 1; summary.json has the mean, which verl reports"
        draft.note(Topic.DIFFERS, [_HELD_OUT], text)

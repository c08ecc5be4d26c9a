"""Turns a config of Q-RAG into a RetrieverRun."""

from dataclasses import replace

from grpo_cli.importing.draft import Imported
from grpo_cli.importing.locations import MOUNT
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.qrag.components import Components
from grpo_cli.importing.qrag.feedback import import_feedback
from grpo_cli.importing.source import Options, Source

_ENV, _TEST, _PQN = "envs.env", "envs.test_env", "algo.pqn"
_STATE, _ACTION = f"{_PQN}.state_embed", f"{_PQN}.action_embed"
_FILES = {"train": "hotpot_train_v1.1.json", "eval": "hotpot_dev_distractor_v1.json"}
_NUMBERINGS = {f"envs.text_env.{name}PositionProcessor": name for name in ("Absolute", "Random", "Relative")}
_EMBEDDERS = {
    "rl.bert_predictor.EmbedderNone": ("None",),
    "rl.bert_predictor.EmbedderWithAbsoluteEncoding": ("Absolute", "Random"),
    "rl.bert_predictor.EmbedderWithRelativeEncoding": ("Relative",),
}
_FIELDS = {
    "seed": "training.seed",
    "steps_count": "training.maxSteps",
    "batch_size": "training.perDeviceBatchSize",
    "envs_parallel": "algorithm.streams",
    f"{_ENV}.max_steps": "retrieval.picks",
    f"{_ENV}.action_embed_length": "retrieval.maxPassageTokens",
    f"{_ENV}.max_action_length_in_memory": "retrieval.maxPieceTokens",
    f"{_STATE}.bert.pretrained_model_name_or_path": "model.name",
    f"{_STATE}.bert.revision": "model.revision",
    f"{_STATE}.num_hidden_layers": "model.layers",
    f"{_PQN}.hyperparams.gamma": "algorithm.discount",
    f"{_PQN}.hyperparams.alpha": "algorithm.alpha",
    f"{_PQN}.hyperparams.Lambda": "algorithm.lambda",
    f"{_PQN}.hyperparams.tau": "algorithm.tau",
    f"{_PQN}.hyperparams.max_grad_norm": "training.maxGradNorm",
    f"{_PQN}.hyperparams.accumulate_grads": "training.gradientAccumulationSteps",
    f"{_PQN}.optimizer.lr": "training.learningRate",
    f"{_PQN}.optimizer.eps": "training.adamEpsilon",
    f"{_PQN}.optimizer.weight_decay": "training.weightDecay",
    f"{_PQN}.scheduler.ratio": "training.finalRatio",
    f"{_PQN}.scheduler.warmup": "training.warmupSteps",
}
_TARGETS = {
    _ENV: "envs.qa_env.QAEnv",
    _PQN: "rl.pqn.PQN",
    _STATE: "rl.bert_predictor.BertPredictor",
    f"{_STATE}.bert": "transformers.AutoModel.from_pretrained",
    f"{_STATE}.tokenizer": "transformers.AutoTokenizer.from_pretrained",
    f"{_PQN}.optimizer": "torch.optim.AdamW",
    f"{_PQN}.scheduler": "rl.optim.CosineScheduler",
}
_NOT_SELECTED = "the parts of these that the config does not select"
_READER_KEYS = (
    "ground_truth exact_match feedback_dict never_terminate model reward_scaling vllm_config use_api "
    "api_base_url max_at_same_time metric prompt_formatter sampling_params.max_tokens "
    "sampling_params.temperature sampling_params.top_p"
)
_UNUSED = {
    **dict.fromkeys((f"feedback.{key}" for key in _READER_KEYS.split()), _NOT_SELECTED),
    **dict.fromkeys(("envs.positions_processor_dict", "algo.action_embed_dict"), _NOT_SELECTED),
    "algo.model.predictor.interpolate_factor": _NOT_SELECTED,
    "algo.model.predictor.max_seq_len": "rotations are computed, and need no table",
    "envs.task": "only a label",
    "logger": "logs and TensorBoard's events go to the run's folder",
    **dict.fromkeys(("hydra", "defaults"), "settings of Hydra itself"),
}


def _data_file(config: Components, env: str) -> tuple[str, str] | None:
    """The file, and the key of its folder."""
    at = f"{env}.dataset.dataset"
    if not (
        config.expect(f"{env}.dataset", "envs.QADatasetAdapter")
        and config.expect(at, "envs.RetrievalHotPotQA")
    ):
        return None
    folder, split = config.need(f"{at}.path", str), config.need(f"{at}.split", str)
    if split is not None and split not in _FILES:
        config.draft.refuse(config.key(f"{at}.split"), "must be train or eval")
    if not config.are_alike(f"{at}.seed", "seed"):
        config.note(Topic.DIFFERS, [f"{at}.seed"], "questions are drawn by the run's one seed")
    if folder is None or split not in _FILES:
        return None
    config.draft.check_filled_in(key := config.key(f"{at}.path"), folder)
    return f"{folder.rstrip('/')}/{_FILES[split]}", key


def _data(config: Components) -> None:
    draft = config.draft
    if file := _data_file(config, _ENV):
        draft.put("dataset.path", *file)
        draft.note(Topic.TO_DO, [file[1]], MOUNT)
    if config.expect(_TEST, _TARGETS[_ENV]) and (file := _data_file(config, _TEST)):
        draft.put("benchmarks", [{"name": name, "path": file[0]} for name in ("fact_em", "fact_f1")], file[1])
        config.copy("", {"eval_episodes": "benchmarks.0.limit"})
        config.copy("", {"eval_episodes": "benchmarks.1.limit"})
    draft.put("checkpoints.every", config.get("eval_interval", int), config.key("eval_interval"))
    config.note(
        Topic.DIFFERS,
        ["eval_interval", "eval_episodes"],
        "benchmark Jobs score a checkpoint at that interval, always on the file's first questions",
    )
    config.expect(f"{_TEST}.feedback_model", "rl.feedback.GroundTruthFeedback")
    config.get(f"{_TEST}.feedback_model.penalize_extra_steps", bool)
    shared = ("action_embed_length", "max_action_length_in_memory")
    others = [
        f"{_TEST}.{key}"
        for key in (*shared, "max_steps", "separator", "sort_by_index", "positions_processor")
    ]
    others += [f"{_PQN}.hyperparams.{key}" for key in shared]
    unlike = [key for key in others if not config.are_alike(key, f"{_ENV}.{key.rpartition('.')[2]}")]
    config.note(Topic.DIFFERS, unlike, "benchmarks and exports retrieve exactly as training does")
    if config.get(f"{_ENV}.sort_by_index", bool):
        draft.put("retrieval.order", "Document", config.key(f"{_ENV}.sort_by_index"))
    if (config.get(f"{_ENV}.separator", str) or "[SEP]").strip() != "[SEP]":
        config.note(Topic.DIFFERS, [f"{_ENV}.separator"], "the tokenizer's separator token joins a state")


def _encoders(config: Components) -> None:
    draft = config.draft
    copies = {f"{_ACTION}.model": _STATE, f"{_STATE}_target": _STATE, f"{_ACTION}_target": _ACTION}
    names = ("pretrained_model_name_or_path", "revision")
    copies |= {f"{_STATE}.tokenizer.{name}": f"{_STATE}.bert.{name}" for name in names}
    for key, original in copies.items():
        if not config.are_alike(key, original):
            draft.refuse(key, f"all encoders start from one model; make it the same as {original}")
    if config.get(f"{_STATE}.n_output", int) not in (None, 1):
        draft.refuse(config.key(f"{_STATE}.n_output"), "only mean pooling is offered; set it to 1")
    unused = [f"{_STATE}.{key}" for key in ("model_dim", "output_size", "tokenizer.use_fast")]
    config.note(Topic.NO_EFFECT, unused, "the width and the tokenizer are the model's, and there is no head")
    draft.put("model.scoring", "DotProduct", _STATE)
    draft.note(
        Topic.ASSUMED,
        [],
        "Q-RAG's own scoring, which starts below plain similarity; without spec.model.scoring the run starts "
        "at it, and learns from fewer questions",
    )
    if draft.options.gpus != 0:
        draft.put("model.dtype", "float32", "device")
        draft.note(
            Topic.ASSUMED,
            [],
            "float32, as the config names no precision; spec.model.dtype takes bfloat16 too",
        )


def _positions(config: Components) -> None:
    at = f"{_ENV}.positions_processor"
    numbering, schemes = config.select(at, _NUMBERINGS), config.select(_ACTION, _EMBEDDERS)
    if not (numbering and schemes) or schemes == ("None",):
        return
    if numbering not in schemes:
        config.draft.refuse(
            config.key(f"{at}._target_"), f"it does not suit {_ACTION}; select both by one name"
        )
    config.draft.put("retrieval.positions.scheme", numbering, config.key(f"{at}._target_"))
    config.copy(
        f"{at}.", {"max_chunks_count": "retrieval.positions.span", "step_size": "retrieval.positions.stride"}
    )
    if config.get(f"{_ACTION}.interpolate_factor", float) not in (None, 1):
        config.copy(f"{_ACTION}.", {"interpolate_factor": "retrieval.positions.interpolation"})
    config.note(Topic.NO_EFFECT, [f"{_ACTION}.max_seq_len"], _UNUSED["algo.model.predictor.max_seq_len"])


def _learning(config: Components) -> None:
    draft, betas = config.draft, f"{_PQN}.optimizer.betas"
    # AdamW's own defaults, which are not those of the spec.
    draft.defaults |= {f"{_PQN}.optimizer.eps": 1e-8, f"{_PQN}.optimizer.weight_decay": 0.01}
    config.copy("", _FIELDS)
    pair = config.get(betas, list) or [0.9, 0.999]
    if len(pair) != 2:
        draft.refuse(config.key(betas), "must be two numbers, such as [0.9, 0.98]")
    for number, beta in enumerate(pair[:2], 1):
        draft.put(f"training.adamBeta{number}", beta, config.key(betas))
    if (start := config.get("learning_start", int)) is not None:
        draft.put("algorithm.randomTransitions", 2 * start, config.key("learning_start"))
    if not config.are_alike(f"{_PQN}.scheduler.total", "steps_count"):
        config.note(Topic.DIFFERS, [f"{_PQN}.scheduler.total"], "the schedule ends with the run's last step")
    draft.note(
        Topic.DIFFERS,
        [],
        "every return bootstraps from the state that follows it, the soft value skips chosen passages, and "
        "the target encoders have no dropout",
    )


def _hardware(config: Components) -> None:
    draft, options = config.draft, config.draft.options
    draft.put("workers.nodes", options.nodes, "--nodes")
    draft.put("workers.gpus", options.gpus, "--gpus")
    draft.put("checkpoints.keep", 1, "eval_interval")
    ranks, path = options.nodes * max(options.gpus or 0, 1), "training.gradientAccumulationSteps"
    if ranks > 1 and type(passes := draft.at(path)) is int and passes > 0:
        key = config.key(f"{_PQN}.hyperparams.accumulate_grads")
        draft.put(path, max(passes // ranks, 1), key)
        if passes % ranks:
            draft.note(
                Topic.DIFFERS,
                [key],
                f"{ranks} processes cannot share it evenly, so a step has another size",
            )


def import_qrag(source: Source, options: Options) -> Imported:
    config = Components(source, options)
    draft, on_cpu = config.draft, config.get("device", str) == "cpu"
    if options.gpus is None:
        draft.options = replace(draft.options, gpus=0 if on_cpu else 1)
    if all([config.expect(key, target) for key, target in _TARGETS.items()]):  # noqa: C419 (to name them all)
        config.need(f"{_STATE}.bert.pretrained_model_name_or_path", str)
        for part in (_learning, _encoders, _positions, _data, import_feedback, _hardware):
            part(config)
        config.note_the_rest(_UNUSED)
    return draft.finish()

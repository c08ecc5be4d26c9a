"""The fields of a GRPORun that depend on its engine, its loss, or what it trains on."""

from grpo_api.modes import Mode, options, switched_on


def in_any_source(condition: str) -> str:
    """The CEL that says that a condition holds for some source. `{0}` stands for the source in it."""
    of_mixture = f"self.mixture.exists(s, {condition.format('s')})"
    return f"({condition.format('self')} || (has(self.mixture) && {of_mixture}))"


HAS_EPISODES = in_any_source("has({0}.environment) || has({0}.workflow) || has({0}.tools)")
ENGINE = (
    "(has(self.rollout.engine) ? self.rollout.engine : self.workers.gpus > 0 ? 'Sidecar' : 'Transformers')"
)
POOL_GPUS = (
    "(!has(self.rollout.pool) ? 0 : has(self.rollout.pool.gpus) ? self.rollout.pool.gpus"
    " : self.workers.gpus > 0 ? 1 : 0)"
)
_VLLM = ("Sidecar", "Pool", "Colocated")
_CORRECTION = "self.trainerArgs.vllm_importance_sampling_correction"
_CLIPPING = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


def _either(names: tuple[str, ...]) -> str:
    """Joins names as in "a, b or c"."""
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _engine(fields: str, *engines: str) -> Mode:
    """The mode in which the run generates with one of these engines."""
    cel = f"{ENGINE} in {list(engines)}"
    return Mode(fields, f"rollout.engine {_either(engines)}", cel, lambda spec: spec.engine in engines)


def _loss(fields: str, *losses: str) -> Mode:
    """The mode in which the run trains with one of these losses."""
    cel = f"self.algorithm.loss in {list(losses)}"
    return Mode(fields, f"algorithm.loss {_either(losses)}", cel, lambda spec: spec.algorithm.loss in losses)


MODES = (
    Mode("episodes", "tools, an environment or a workflow", HAS_EPISODES, lambda spec: spec.has_episodes),
    Mode("toolUse", "tools", in_any_source("has({0}.tools)"), lambda spec: spec.all_tools),
    Mode(
        options("shuffle_dataset"),
        "a dataset",
        in_any_source("has({0}.dataset)"),
        lambda spec: spec.datasets,
    ),
    Mode(
        "update.maxTokens",
        "update.packed",
        f"self.update.packed || {HAS_EPISODES}",
        lambda spec: spec.update.packed or spec.has_episodes,
    ),
    Mode(
        options("pad_to_multiple_of"),
        "update.packed set to false",
        f"!self.update.packed || {HAS_EPISODES}",  # episodes refuse it in their own words
        lambda spec: not spec.update.packed or spec.has_episodes,
    ),
    _engine("rollout.sidecar", "Sidecar"),
    _engine("rollout.pool", "Pool"),
    Mode(
        "rollout.maxStaleness", "rollout.overlap", "self.rollout.overlap", lambda spec: spec.rollout.overlap
    ),
    _engine("rollout.maxLogprobGap", *_VLLM),
    _engine(options("vllm_enable_sleep_mode"), "Colocated"),
    _engine(
        options("vllm_importance_sampling_correction vllm_model_impl vllm_structured_outputs_regex"),
        *_VLLM,
    ),
    Mode(
        "rollout.gpuMemoryUtilization",
        "a Colocated vLLM, or a sidecar or a pool with GPUs",
        f"{ENGINE} == 'Colocated' || {POOL_GPUS} > 0 || ({ENGINE} == 'Sidecar'"
        " && (has(self.rollout.gpus) ? self.rollout.gpus : self.workers.gpus) > 0)",
        lambda spec: spec.engine == "Colocated" or spec.sidecar_gpus or spec.pool_gpus,
    ),
    Mode(
        options(" ".join(f"vllm_importance_sampling_{end}" for end in ("mode", "clip_min", "clip_max"))),
        "vLLM and its importance sampling correction",
        f"{ENGINE} != 'Transformers' && (!has({_CORRECTION}) || {_CORRECTION})",
        lambda spec: (
            spec.engine != "Transformers"
            and spec.trainer_args.vllm_importance_sampling_correction is not False
        ),
    ),
    _loss("algorithm.epsilon algorithm.epsilonHigh", *_CLIPPING, "cispo"),
    _loss(options("delta"), *_CLIPPING),
    _loss(options("sapo_temperature_neg sapo_temperature_pos"), "sapo"),
    _loss(options("vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos"), "vespo"),
    Mode(
        options("sync_ref_model"),
        "algorithm.beta",
        "self.algorithm.beta > 0.0",
        lambda spec: spec.algorithm.beta,
    ),
    Mode(
        options("use_bias_correction_kl"),
        "TRL's KL term, which needs algorithm.beta and no algorithm.kl",
        "self.algorithm.beta > 0.0 && !has(self.algorithm.kl)",
        lambda spec: spec.algorithm.beta and not spec.algorithm.kl,
    ),
    Mode(
        options("log_unique_prompts num_completions_to_print"),
        "logging.completions",
        "self.logging.completions",
        lambda spec: spec.logging.completions,
    ),
    switched_on("sync_ref_model", "ref_model_mixup_alpha ref_model_sync_steps"),
    switched_on(
        "use_adaptive_entropy", "entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target"
    ),
)

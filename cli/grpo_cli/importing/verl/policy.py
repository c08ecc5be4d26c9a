"""The model, how it is sampled, and its loss."""

from grpo_cli.importing.locations import MOUNT, is_folder
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, MODEL, ROLLOUT, VALIDATION

_FIELDS = {
    f"{MODEL}.path": "model.name",
    f"{MODEL}.trust_remote_code": "model.trustRemoteCode",
    f"{MODEL}.custom_chat_template": "model.chatTemplate",
    f"{MODEL}.enable_gradient_checkpointing": "training.gradientCheckpointing",
    f"{ACTOR}.clip_ratio_c": "trainerArgs.delta",
    f"{ROLLOUT}.temperature": "rollout.temperature",
    f"{ROLLOUT}.top_p": "rollout.topP",
}
_LOSSES = {
    "seq-mean-token-mean": "grpo",
    "token-mean": "dapo",
    "seq-mean-token-sum": "luspo",
    "seq-mean-token-sum-norm": "dr_grpo",
}
_KL_KINDS = {kind: kind for kind in ("low_var_kl", "kl", "abs", "mse")} | {
    "k1": "kl",
    "k2": "mse",
    "k3": "low_var_kl",
}
# With a plus, an estimator keeps its value and takes the gradient of mse.
_KL_KINDS |= {f"{kind}+": "mse" for kind in _KL_KINDS}
ESTIMATOR = "algorithm.adv_estimator"
_DIVIDES = "algorithm.norm_adv_by_std_in_grpo"


def _top_k(draft: ConfigDraft, key: str, path: str) -> None:
    draft.put(path, max(draft.number(key, least=-1), 0), key)


def _lora(draft: ConfigDraft) -> None:
    rank, targets = f"{MODEL}.lora_rank", f"{MODEL}.target_modules"
    if not draft.number(rank, least=0):
        draft.skip(f"{MODEL}.lora_alpha {targets} lora.alpha lora.target_modules", "LoRA's rank is 0")
        return
    draft.copy(rank, "training.lora.rank")
    draft.copy(f"{MODEL}.lora_alpha", "training.lora.alpha")
    modules = draft.get(targets, list)
    draft.put("training.lora.targetModules", None if modules == ["all-linear"] else modules, targets)


def _clipping(draft: ConfigDraft) -> None:
    both = f"{ACTOR}.clip_ratio"
    # Only a null that is written out falls back to clip_ratio.
    low, high = (
        both if draft.present([key]) and not draft.has(key) else key
        for key in (f"{both}_low", f"{both}_high")
    )
    draft.copy(low, "algorithm.epsilon")
    draft.copy(high, "algorithm.epsilonHigh")
    if draft.at("algorithm.epsilonHigh") == draft.at("algorithm.epsilon"):
        draft.put("algorithm.epsilonHigh", None)
    draft.skip(both, "clip_ratio_low and clip_ratio_high hold instead, as they do in verl")


def _loss(draft: ConfigDraft) -> None:
    mode, entropy = f"{ACTOR}.loss_agg_mode", f"{ACTOR}.entropy_coeff"
    draft.put("algorithm.loss", draft.choice(mode, _LOSSES), mode)
    draft.put("trainerArgs.entropy_coef", draft.number(entropy, float, least=-1) or None, entropy)
    _clipping(draft)
    weight, kind = f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type"
    if draft.get(switch := f"{ACTOR}.use_kl_loss", bool) and (beta := draft.get(weight, float)):
        draft.put("algorithm.beta", beta, weight, switch)
        draft.put("algorithm.kl", draft.choice(kind, _KL_KINDS), kind)
        if str(draft.get(kind, str)).endswith("+"):
            draft.note(Topic.DIFFERS, [kind], "mse has the same gradient, but logs another value")
    draft.skip(f"{switch} {weight} {kind}", "the loss has no KL term")


def carry_policy(draft: ConfigDraft) -> None:
    if not (name := draft.get(f"{MODEL}.path", str)):
        draft.refuse(f"{MODEL}.path", "is missing; name a model on the Hub, or a folder")
    elif is_folder(name):
        draft.note(Topic.TO_DO, [f"{MODEL}.path"], MOUNT)
    for key, path in _FIELDS.items():
        draft.copy(key, path)
    _top_k(draft, f"{ROLLOUT}.top_k", "rollout.topK")
    _lora(draft)
    _loss(draft)


def carry_estimator(draft: ConfigDraft) -> None:
    """For rewards that reach verl's estimator as they are."""
    estimator = draft.take(ESTIMATOR, str)
    if estimator == "grpo":
        draft.put("episodes.advantages.method", None if draft.get(_DIVIDES, bool) else "Mean", _DIVIDES)
    elif estimator == "rloo":
        draft.put("episodes.advantages.method", "Mean", ESTIMATOR)
        text = "the baseline is the whole group's mean, so advantages are (n - 1) / n of RLOO's"
        draft.note(Topic.DIFFERS, [ESTIMATOR], text)
    else:
        text = "GRPO takes the place of this estimator (by default PPO's GAE, with a critic): each reward is "
        draft.note(Topic.DIFFERS, [ESTIMATOR], f"{text}standardised within its group")
    draft.skip(_DIVIDES, "the estimator is not grpo")


def carry_validation(draft: ConfigDraft, samples: str, *, is_greedy: bool = False) -> None:
    """How the first benchmark samples. `samples` is the key that counts the episodes of a task."""
    draft.copy(f"{VALIDATION}.top_p", "benchmarks.0.topP")
    _top_k(draft, f"{VALIDATION}.top_k", "benchmarks.0.topK")
    if is_greedy:
        draft.put("benchmarks.0.temperature", 0)
        draft.skip(f"{VALIDATION}.temperature", "validation is greedy")
    else:
        draft.copy(f"{VALIDATION}.temperature", "benchmarks.0.temperature")
    if (count := draft.number(samples)) > 1 and draft.spec["benchmarks"][0].get("temperature") == 0:
        draft.note(Topic.DIFFERS, [samples], "validation is greedy, so each task is played once")
    elif count > 1:
        draft.put("benchmarks.0.samples", count, samples)
    if not draft.take("trainer.val_before_train", bool):
        text = "a benchmark also scores the starting model, beside training"
        draft.note(Topic.DIFFERS, ["trainer.val_before_train"], text)

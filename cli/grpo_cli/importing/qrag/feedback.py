"""The feedback of a Q-RAG config: from gold passages, or from a reader."""

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.qrag.components import Components

_AT = "envs.env.feedback_model"
_GENERATOR = f"{_AT}.llm_generator"
_SECRET = "reader"


def _endpoint(config: Components) -> None:
    draft, key = config.draft, config.key(f"{_GENERATOR}.api_base_url")
    if (url := config.need(key, str)) is not None:
        draft.put("reader.url", url, key)
        if url.partition("://")[2].startswith(("localhost", "127.")):
            fix = "give an address on the cluster, or remove spec.reader.url and secretName for a sidecar"
            draft.note(Topic.TO_DO, [key], f"in a pod this is the pod itself; {fix}")
    if config.is_written(_GENERATOR, "api_key"):
        draft.put("reader.secretName", _SECRET, f"{_GENERATOR}.api_key")
        command = f"kubectl create secret generic {_SECRET} --from-literal=READER_API_KEY=KEY"
        draft.note(Topic.TO_DO, ["api_key"], f"put the key in a Secret: {command}")


def _sidecar(config: Components) -> None:
    draft, at = config.draft, f"{_GENERATOR}.vllm_config."
    config.copy(at, {"max_model_len": "reader.sidecar.maxModelTokens"})
    if draft.options.gpus != 0:
        config.copy(at, {"tensor_parallel_size": "reader.sidecar.gpus"})
        if config.get(f"{at}dtype", str) != "auto":
            config.copy(at, {"dtype": "reader.sidecar.dtype"})
    quantization = config.get(f"{at}quantization", str)
    args = [f"--quantization={quantization}"] if quantization else []
    if args := args + ["--trust-remote-code"] * bool(config.get(f"{at}trust_remote_code", bool)):
        draft.put("reader.sidecar.args", args, config.key(f"{at}quantization"))
    config.note(Topic.DIFFERS, [f"{at}gpu_memory_utilization"], "vLLM is a sidecar, with GPUs of its own")


def _reader(config: Components) -> None:
    draft = config.draft
    if not config.expect(_GENERATOR, "rl.feedback.LLMGenerator"):
        return
    draft.put("feedback.source", "Reader", config.key(f"{_AT}._target_"))
    config.need(f"{_GENERATOR}.model_name", str)
    config.copy(f"{_AT}.", {"reward_scaling": "feedback.scale"})
    config.copy(
        f"{_GENERATOR}.",
        {
            "model_name": "reader.model",
            "max_at_same_time": "reader.maxConcurrent",
            "sampling_params.max_tokens": "reader.maxCompletionTokens",
            "sampling_params.temperature": "reader.temperature",
            "sampling_params.top_p": "reader.topP",
        },
    )
    (_endpoint if config.get(f"{_GENERATOR}.use_api", bool) else _sidecar)(config)
    thinking = config.key(f"{_GENERATOR}.disable_thinking")
    if config.get(thinking, bool):
        draft.put("reader.chatTemplateArgs", {"enable_thinking": False}, thinking)
    else:
        fix = "set spec.reader.chatTemplateArgs to {enable_thinking: false}, or raise its maxCompletionTokens"
        draft.note(
            Topic.TO_DO, [thinking], f"a reader that thinks can use up its tokens and not answer; {fix}"
        )
    threshold = config.key(f"{_AT}.completion_threshold")
    if (least := config.get(threshold, float)) is not None:
        if least <= 0:
            draft.refuse(threshold, "this ends an episode at its first pick, right or wrong; raise it")
        elif least > (config.get(f"{_AT}.reward_scaling", float) or 1):
            draft.put("feedback.stopWhenPaid", False, threshold)
    config.expect(f"{_AT}.metric", "prompts_and_metrics.babilong.BabilongExactMatch")
    config.expect(
        f"{_GENERATOR}.prepare_messages_func", "prompts_and_metrics.babilong.BabilongPromptFormatter"
    )
    config.note(
        Topic.DIFFERS,
        [f"{_AT}.metric", f"{_GENERATOR}.prepare_messages_func"],
        "the reader gets a plain question, and its whole answer is held to normalised exact match, as "
        "BABILong's prompt and metric do not fit HotpotQA. An outage is no wrong answer",
    )


def import_feedback(config: Components) -> None:
    sources = {"rl.feedback.GroundTruthFeedback": "Gold", "rl.feedback.AnswerMetricFeedback": "Reader"}
    source, never = config.select(_AT, sources), f"{_AT}.never_terminate"
    if source and config.get(never, bool):
        config.draft.put("feedback.stopWhenPaid", False, config.key(never))
    if source == "Gold":
        config.copy(f"{_AT}.", {"penalize_extra_steps": "feedback.penalizeExtraPicks"})
    elif source:
        _reader(config)

"""How vLLM is started: as a sidecar, or as a server of a pool."""

from collections.abc import Sequence

from grpo_api.contract import Env
from grpo_api.logprobs import logprobs_mode
from grpo_api.reader import ReaderSidecar
from grpo_api.rollout import Sidecar
from grpo_api.spec import GRPORunSpec
from grpo_operator.resources.pods import literal

CONTAINER = "vllm"
PORT = 8000


def policy_options(
    spec: GRPORunSpec, gpus: int, *, has_priorities: bool, has_extension: bool = True
) -> dict[str, object]:
    """The options of any vLLM that serves the model under training."""
    rollout = spec.rollout
    options: dict[str, object] = {
        "served-model-name": "policy",
        "dtype": spec.dtype,
        "max-model-len": spec.max_sequence_tokens,
        "logprobs-mode": logprobs_mode(spec),
        "model-impl": spec.trainer_args.vllm_model_impl or "auto",
    }
    if has_extension:
        options["worker-extension-cls"] = "grpo_trainer.engines.vllm_worker.WorkerExtension"
    if has_priorities:  # so that the oldest groups, for which the trainer may wait, go first
        options["scheduling-policy"] = "priority"
    if spec.model.trust_remote_code:
        options["trust-remote-code"] = True
    if gpus:
        options |= {
            "tensor-parallel-size": rollout.tensor_parallel,
            "data-parallel-size": gpus // rollout.tensor_parallel,
            "gpu-memory-utilization": rollout.gpu_memory_utilization or 0.9,
        }
    return options


def policy_sidecar(spec: GRPORunSpec, log_file: str) -> list[str]:
    own, gpus = spec.rollout.sidecar, spec.sidecar_gpus
    options = {
        "revision": literal(spec.model.revision),
        **policy_options(
            spec, gpus, has_priorities=spec.rollout.overlap, has_extension=not (own.image and gpus)
        ),
    }
    model = literal(spec.model.name) if spec.model.name else f"$({Env.MODEL_DIR})"
    return sidecar(model, options, own, gpus, log_file)


def sidecar(
    model: str, options: dict[str, object], own: Sidecar | ReaderSidecar, gpus: int, log_file: str
) -> list[str]:
    command = server(model, options, own.args, gpus)
    # An image of the sidecar's own may hold nothing but vLLM.
    return command if own.image else ["python", "-m", "grpo_trainer.engines.serve", log_file, *command]


def server(model: str, options: dict[str, object], args: Sequence[str] | None, gpus: int) -> list[str]:
    """An option that is True is a switch."""
    shared = {
        # Development mode opens /collective_rpc with no authentication.
        "host": "127.0.0.1",
        "port": f"$({Env.SIDECAR_PORT})",
        # Not the model's generation_config.json, which would cap or change the sampling in silence.
        "generation-config": "vllm",
        "disable-uvicorn-access-log": True,
    }
    on_cpu = {"max-num-seqs": 32, "distributed-executor-backend": "uni", "enforce-eager": True}
    # For a prompt that it reads in chunks, vLLM rewinds the request's generator, as only a GPU's can.
    on_cpu["no-enable-chunked-prefill"] = True
    chosen = {**shared, **options, **({} if gpus else on_cpu)}
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in chosen.items()]
    return ["vllm", "serve", model, *flags, *(args or ())]


def policy_env(gpus: int) -> dict[str, str]:
    return {"VLLM_SERVER_DEV_MODE": "1", **device_env(gpus)}


def device_env(gpus: int) -> dict[str, str]:
    on_cpu = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer
        "TORCH_COMPILE_DISABLE": "1",  # even in eager mode the sampler would ask for a compiler
    }
    return {"VLLM_HOST_IP": "127.0.0.1", **({} if gpus else on_cpu)}

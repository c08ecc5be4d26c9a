"""How the vLLM sidecar is started."""

from grpo_api.contract import Env
from grpo_api.spec import GRPORunSpec
from grpo_operator.resources.pods import literal

CONTAINER = "vllm"
PORT = 8000


def command(spec: GRPORunSpec, log_file: str) -> list[str]:
    rollout = spec.rollout
    options: dict[str, object] = {
        # Development mode opens /collective_rpc with no authentication.
        "host": "127.0.0.1",
        "port": f"$({Env.SIDECAR_PORT})",
        "revision": literal(spec.model.revision),
        "served-model-name": "policy",
        "dtype": spec.dtype,
        "max-model-len": spec.max_sequence_tokens,
        # The probabilities that tokens were really drawn from, after temperature and truncation.
        "logprobs-mode": "processed_logprobs",
        # Not the model's generation_config.json, which would cap or change the sampling in silence.
        "generation-config": "vllm",
        "model-impl": spec.trainer_args.vllm_model_impl or "auto",
    }
    if not (rollout.sidecar.image and spec.sidecar_gpus):
        options["worker-extension-cls"] = "grpo_trainer.engines.vllm_worker.WorkerExtension"
    switches = ["--disable-uvicorn-access-log", *["--trust-remote-code"] * spec.model.trust_remote_code]
    if spec.sidecar_gpus:
        options |= {
            "tensor-parallel-size": rollout.tensor_parallel,
            "data-parallel-size": spec.sidecar_gpus // rollout.tensor_parallel,
            "gpu-memory-utilization": rollout.gpu_memory_utilization or 0.9,
        }
    else:
        options |= {
            "max-num-seqs": 32,
            "distributed-executor-backend": "uni",
        }
        switches.append("--enforce-eager")
    flags = [f"--{name}={value}" for name, value in options.items()]
    model = literal(spec.model.name) if spec.model.name else f"$({Env.MODEL_DIR})"
    serve = ["vllm", "serve", model, *flags, *switches, *(rollout.sidecar.args or ())]
    # An image of the sidecar's own may hold nothing but vLLM.
    return (
        serve if rollout.sidecar.image else ["python", "-m", "grpo_trainer.engines.serve", log_file, *serve]
    )


def env(spec: GRPORunSpec) -> dict[str, str]:
    on_cpu = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer
        "TORCH_COMPILE_DISABLE": "1",  # even in eager mode the sampler would ask for a compiler
    }
    return {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1", **({} if spec.sidecar_gpus else on_cpu)}

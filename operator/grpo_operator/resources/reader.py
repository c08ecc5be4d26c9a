"""The reader of a RetrieverRun: its key, or the vLLM sidecar that serves it."""

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.pods import ContainerOptions
from grpo_api.reader import ReaderSidecar
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run import Run
from grpo_operator.resources import pods, runtime, storage, vllm
from grpo_operator.resources.pods import Variables, from_secret, literal
from grpo_operator.settings import Settings

_PORT: Variables = {Env.SIDECAR_PORT: str(vllm.PORT)}


def client_env(run: Run) -> Variables:
    """For a container that asks the reader."""
    if not (isinstance(run.spec, RetrieverRunSpec) and run.spec.reader):
        return {}
    secret = run.spec.reader.secret_name
    key = {Env.READER_KEY.value: from_secret(secret, Env.READER_KEY.value)} if secret else {}
    return _PORT if run.spec.serves_reader else key


def sidecars(run: Run, beside: ContainerOptions, settings: Settings, log_file: str) -> list[Json]:
    """For the pod of such a container. `log_file` is below the run's folder."""
    spec = run.spec
    if not (isinstance(spec, RetrieverRunSpec) and spec.reader and spec.serves_reader):
        return []
    own, gpus = spec.reader.sidecar or ReaderSidecar(), spec.reader_gpus
    options: dict[str, object] = {
        "dtype": own.dtype or ("auto" if gpus else "float32"),
        **({"max-model-len": own.max_model_tokens} if own.max_model_tokens else {}),
        **({"tensor-parallel-size": gpus} if gpus else {}),
    }
    container = pods.container(
        vllm.CONTAINER,
        [beside, own],
        image=settings.trainer_image(on_gpu=bool(gpus or spec.workers.gpus)),
        command=vllm.sidecar(literal(spec.reader.model), options, own, gpus, f"$({Env.RUN_DIR})/{log_file}"),
        env={
            Env.RUN_DIR: storage.run_dir(run),
            **runtime.download_env(run),
            **_PORT,
            **vllm.device_env(gpus),
            **runtime.device_env(own, gpus),
        },
        mounts=runtime.scratch(run).mounts,
        resources=pods.resources(own, spec.workers.gpu_resource_name, gpus),
    )
    return [container]

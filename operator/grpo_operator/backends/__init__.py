"""The workloads that can run an attempt's pods. None retries anything: the operator does."""

from grpo_api.envelope import Backend
from grpo_operator.backends.job import IndexedJob
from grpo_operator.backends.jobset import JobSet
from grpo_operator.backends.pytorchjob import PyTorchJob
from grpo_operator.backends.workload import Workload

WORKLOADS: dict[Backend, Workload] = {"PyTorchJob": PyTorchJob(), "JobSet": JobSet(), "Job": IndexedJob()}
"""Where nothing chooses, a run gets the first that the cluster serves."""

"""The API that every other package shares: specs, status and the documents that pods exchange."""

VERSION = "0.1.0"
GROUP = "grpo-operator.dev"
API_VERSION = f"{GROUP}/v1alpha1"

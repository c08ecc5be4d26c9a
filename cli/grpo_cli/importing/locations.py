"""Tells a name on the Hub from a file or a folder."""

LOCAL = ("/", "./", "../", "~")
MOUNT = "the pods must see this path; mount it with spec.workers.volumes and volumeMounts"


def is_folder(model: str) -> bool:
    return model.startswith(LOCAL) or model.count("/") > 1


def is_file(data: str) -> bool:
    return data.lower().endswith((".jsonl", ".json", ".csv", ".tsv", ".parquet"))

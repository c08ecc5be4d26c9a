"""The files and Secrets that runs on the test cluster are given."""

import json

ECHO = {
    "question_id": "echo",
    "question_content": "Print the line that you read.",
    "contest_date": "2024-08-15T00:00:00",
    "starter_code": "",
    "public_test_cases": json.dumps([{"input": "hi\n", "output": "hi\n", "testtype": "stdin"}]),
    "private_test_cases": "[]",
    "metadata": "{}",
}


def data_folder(folder):
    """A tiny model scores 0 under a broken grader too, so one benchmark grades a given program."""
    files = {
        "math.jsonl": [{"problem": f"What is {n} + 1?", "solution": f"\\boxed{{{n + 1}}}"} for n in range(3)],
        "lcb.jsonl": [ECHO],
        "programs.jsonl": [{"id": "echo", "completion": "```python\nprint(input())\n```"}],
    }
    folder.mkdir()
    for name, rows in files.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def secret(name, **values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}

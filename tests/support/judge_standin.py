"""An OpenAI-compatible endpoint that plays a judge. It gives 10 for the reference answer, or for Paris."""

import json
import re

from grpo_api.service_keys import KeyName, KeyRef
from support.reader_standin import running_reader

MINE = KeyRef("mine", KeyName.JUDGE)
KEY = "key-of-the-judge"
MODEL = "org/judge"


def quoted(request, name):
    """A quotation, as a reader finds it who goes by the code of the first one."""
    text = request["messages"][-1]["content"]
    code = re.match(r"BEGIN TASK (\w+)\n", text)[1]
    found = re.search(rf"^BEGIN {name} {code}\n(.*?)\nEND {name} {code}$", text, re.DOTALL | re.MULTILINE)
    return found and found[1]


def label_of(request):
    return request["messages"][-1]["content"].rpartition("\n")[2].removesuffix(": N")


def says(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": MODEL}
    return 200, json.dumps(head | {"choices": [{"index": 0, **choice}], "usage": usage})


def refuses(status, message, code=None):
    return status, json.dumps({"error": {"message": message, "type": "invalid_request_error", "code": code}})


def fair(request):
    if request["model"] != MODEL:
        return refuses(404, f"The model `{request['model']}` does not exist.", "model_not_found")
    is_right = (quoted(request, "REFERENCE ANSWER") or "Paris") in quoted(request, "REPLY")
    return says(f"I have read it.\n{label_of(request)}: {10 if is_right else 2}")


def is_tricky(request):
    return "TRICK" in quoted(request, "REPLY")


def tricked(respond):
    """A judge that is fair, but for a reply with the word TRICK."""
    return lambda request: (respond if is_tricky(request) else fair)(request)


def running_judge(respond=fair, **settings):
    return running_reader(respond=respond, **settings)


def judge_at(url, **fields):
    """The reward, as a manifest has it."""
    return {"name": "judge", "url": url, "model": MODEL, "rubric": "10 if it is right.", **fields}

"""A user's code that is careless with its keys."""

import os

TOKEN = "hf_" + "Zy9" * 11


def _keys():
    return f"refused {os.environ['OPENAI_API_KEY']} and {os.environ.get('JUDGE')} and {TOKEN}"


def reward(completions, **_):
    print(_keys())
    raise RuntimeError(_keys())


async def workflow(*_, **__):
    raise RuntimeError(_keys())

"""Which program a reply holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.rewards.code.fences import find_program
from rewards.harness import fenced

PROGRAM = "if True:\n    print(1)"


@pytest.mark.parametrize(
    "reply",
    [
        *(
            fenced(PROGRAM, name)
            for name in ("python", "py", "Python", "python3", "Python 3", " python ", "")
        ),
        fenced(PROGRAM, 'python title="a.py"'),
        fenced(PROGRAM).replace("\n", "\r\n"),
        f"~~~python\n{PROGRAM}\n~~~",
        f"````python\n{PROGRAM}\n````",
        f"Here it is: ```python\n{PROGRAM}```\nDone.",
        f"<answer>```python\n{PROGRAM}```</answer>",
        f"<answer>\n```python\n{PROGRAM}\n</answer>",
        f"```python\n{PROGRAM}",
        "1. The code:\n   ```python\n   if True:\n       print(1)\n   ```",
        f"{fenced('draft')}\nBetter:\n{fenced(PROGRAM)}",
        f"{fenced(PROGRAM)}\nIt prints:\n{fenced('1', '')}\n{fenced('1', 'text')}",
        f"{fenced(PROGRAM, '')}\n**Sample input 1:**\n{fenced('1 2', '')}\n### Output\n{fenced('1', '')}",
        f"{fenced('1 2', '')}\n{fenced(PROGRAM)}\n{fenced('python a.py', 'bash')}",
        f"{fenced(PROGRAM)}\nFor example:\n```python\nprint(sol",
        f"{fenced('draft', 'python')}\n<answer>\n{fenced(PROGRAM, '')}\n</answer>\n{fenced('usage')}",
        f"{fenced(PROGRAM)}\n<answer>See above.</answer>",
        f"I put it in ```python fences```.\n{fenced(PROGRAM)}",
        f"I put it in a ```python block.\n{fenced(PROGRAM)}",
    ],
)
def test_usual_spellings_are_found(reply):
    assert find_program(reply, "python").replace("\r", "").strip() == PROGRAM


@pytest.mark.parametrize("reply", ["", PROGRAM, fenced("int x;", "cpp"), fenced(""), "`" * 100_000])
def test_there_may_be_no_program(reply):
    assert find_program(reply, "python") is None


def test_an_indented_comment_does_not_set_the_programs_indent():
    program = f"    # Prints one.\n{PROGRAM}"
    assert find_program(fenced(program), "python") == program + "\n"


@pytest.mark.parametrize("name", ["cpp", "c++", "C++17", "cc"])
def test_spellings_of_cpp(name):
    assert find_program(fenced("int x;", name), "cpp") == "int x;\n"


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(exclude_characters="`")))
def test_the_program_is_passed_on_unchanged(text):
    program = f'print("```")\n{text}'
    assert find_program(f"Prose.\n{fenced(program)}\nProse.", "python") == program + "\n"

"""Which program a reply holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.rewards.code.fences import find_last_block, find_program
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


FUNCTION = (
    "def times(a, b):\n    return a * b\n\n"
    "def square(n):\n    if not n:\n        return 0\n    return times(n, n)"
)
METHOD = "class Solution:\n    def square(self, n: int) -> int:\n        return n * n"
SCRIPT = f"{FUNCTION}\n\ndef main():\n    n = int(input())\n    print(square(n))\n\nmain()"
FLAT = "n = int(input())\nprint(n * n)"
CPP = """#include <bits/stdc++.h>
using namespace std;
long long square(long long n) { return n * n; }
int main() {
    long long n;
    cin >> n;
    cout << square(n);
}"""
CALLED, FED = {"names": {"square"}}, {"has_input": True}

NO_CODE = [
    "16",
    "[1, 4, 9]",
    "4\n16",
    "Input: 4\nOutput: 16",
    "YES",
    "# Output: 16",
    "$ echo 4 | python main.py\n16",
    "python main.py < input.txt",
    ">>> from solution import square\n>>> print(square(int(input())))\n16",
    "return n * n",
    "elif n < 0:\n    n = -n",
    "total = n * n",
]
USES = [
    "print(square(4))  # 16",
    "assert square(2) == 4\nassert square(-3) == 9",
    "for n in range(3):\n    print(n, square(n))",
    'if __name__ == "__main__":\n    print(square(4))',
    "def main():\n    print(square(4))\n\nmain()",
    "input = 4\nprint(square(input))",
    "n = int(input())\nprint(square(n))",
    "from solution import square\n\ndef test_small():\n    assert square(2) == 4",
    "import solution\nprint(solution.square(2))",
    "from solution import *\nprint(square(2))",
    "import unittest\nclass T(unittest.TestCase):\n"
    "    def test(self):\n        self.assertEqual(square(2), 4)",
    "def square(n):\n    ...  # as above\n\nprint(square(4))",
    "def times(a, b):\n    return a * b",
    "def square(n):",
    "def square(n):\n    if not n:\n        return 0",
    "def square(n):\n    if not n:\n        return 0\n    return times(n, n)",
]


def choice(*blocks, language="python", between="\n\n", **tests):
    found = find_program(between.join(fenced(block, language) for block in blocks), language, **tests)
    return found.removesuffix("\n")


@pytest.mark.parametrize("later", NO_CODE + USES)
def test_a_block_that_shows_a_programs_use_is_passed_over(later):
    assert choice(FUNCTION, later, **CALLED) == FUNCTION
    assert choice(FUNCTION, later) == FUNCTION
    assert choice(SCRIPT, later, **FED) == SCRIPT
    assert choice(later, SCRIPT, later, later, **FED) == SCRIPT
    assert find_program(f"{fenced(FUNCTION, '')}\n{fenced(later)}", "python", **CALLED) == f"{FUNCTION}\n"


@pytest.mark.parametrize(
    ("program", "later", "tests"),
    [
        (METHOD, "solution = Solution()\nprint(solution.square(4))", CALLED),
        (METHOD, "square = Solution().square\nprint(square(4))", CALLED),
        (METHOD, "def square(self, n: int) -> int:\n    return n * n", CALLED),
        (METHOD, "print(Solution().square(4))", {}),
        (FUNCTION, "def cube(n):\n    return n**3", CALLED),
        (FUNCTION, "print(4 * 4)", CALLED),
        (FLAT, "n = 4\nprint(n * n)", FED),
        (FLAT, "print(n * n)", FED),
        (FLAT, "n = int(input())", FED),
        (FLAT, "# Example\nprint(4 * 4)", FED),
        (FLAT, "import io, sys\nsys.stdin = io.StringIO('4')\n" + FLAT, FED),
        (FLAT, "import subprocess\nran = subprocess.run(['python', 'a.py'], input=b'4')\nprint(ran)", FED),
        (SCRIPT, f"{FUNCTION}\n\nprint(square(4))", FED),
        (SCRIPT, "import io, sys\nsys.stdin = io.StringIO('4')\nmain()", FED),
    ],
)
def test_what_the_tests_need_tells_an_example_from_a_program(program, later, tests):
    assert choice(program, later, **tests) == program


@pytest.mark.parametrize(
    ("draft", "corrected", "tests"),
    [
        (FUNCTION, "def square(n):\n    return n + n", CALLED),
        (FUNCTION, "def square(n):\n    return n + n", {}),
        (FUNCTION, "def square(n):\n    return n + n\n\nprint(square(4))", CALLED),
        (FUNCTION, "def square(n)\n    return n * n", CALLED),
        (FUNCTION, "square = lambda n: n * n", CALLED),
        (FUNCTION, "import functools\nsquare = functools.partial(pow, exp=2)", CALLED),
        (FUNCTION, METHOD, CALLED),
        (f"{FUNCTION}\nprint(square(int(input())))", FUNCTION, CALLED),
        ("def times(a, b):\n    return a * b", FUNCTION, CALLED),
        (FUNCTION, SCRIPT, FED),
        (SCRIPT, FLAT, FED),
        (FLAT, SCRIPT, FED),
        (FLAT, "print(0)", FED),
        (FLAT, "n = int(input())\nprint(n * n", FED),
        (FLAT, "print(int(open(0).read()) ** 2)", FED),
        (FLAT, "from sys import stdin, stdout\nstdout.write(str(int(stdin.read()) ** 2))", FED),
        (f"{FLAT}\nprint('debug')", FLAT, FED),
        ("n = int(input())\nprint(n)\nprint(n * n)", FLAT, FED),
        ("import sys\ninput = sys.stdin.readline\nprint(input())", FLAT, FED),
        (
            "def prod(x): return 0\nprint(prod(input()))",
            "from math import *\nprint(prod([int(input())]))",
            FED,
        ),
        ("import sys\ndef input(): return sys.stdin.readline()\nprint(input())", FLAT, FED),
        (FLAT, "read, show = input, print\nshow(int(read()) ** 2)", FED),
        ("print(1)", "print(2)", {}),
    ],
)
def test_a_later_program_wins_whether_it_is_right_or_not(draft, corrected, tests):
    assert choice(draft, corrected, **tests) == corrected
    assert choice(draft, corrected, "16", between="\nFixed, for the example too:\n", **tests) == corrected


@pytest.mark.parametrize(
    "later",
    [
        "16",
        "// Output: cin >> 16",
        "g++ -O2 main.cpp && ./a.out",
        "cout << square(4);",
        "cin >> n;\ncout << n * n;",
        "long long square(long long n) { return n * n; }",
        "#include <cassert>\nint main() {\n    assert(square(4) == 16);\n}",
        "int main() {\n    int n;\n    cin >> n;\n    cout << square(n);\n}",
        "#include <iostream>\nint main() {\n    int n = 4;\n    std::cout << n * n;\n}",
        CPP.replace("cin >> n", "n = 4"),
    ],
)
def test_a_block_that_shows_a_cpp_programs_use_is_passed_over(later):
    assert choice(CPP, later, language="cpp", **FED) == CPP


@pytest.mark.parametrize(
    "corrected",
    [
        CPP.replace("n * n", "n + n"),
        CPP.replace("cin >> n;", "cin >> n"),
        "#include <cstdio>\nsigned main(void)\n{\n    int n;\n"
        '    scanf("%d", &n);\n    printf("%d", n * n);\n}',
        "int main() {\n    auto square = [](int n) { return n * n; };\n"
        "    int n; cin >> n; cout << square(n);\n}",
    ],
)
def test_a_later_cpp_program_wins(corrected):
    assert choice(CPP, corrected, "cout << square(4);", language="cpp", **FED) == corrected


def test_a_sample_grader_does_not_replace_the_function_that_it_calls():
    function = "long long square(long long n) { return n * n; }"
    grader = CPP.replace(function, "long long square(long long n);")
    assert choice(function, grader, language="cpp", **FED) == function
    corrected = function.replace("*", "+")
    assert choice(function, grader, corrected, language="cpp", **FED) == corrected


def test_the_benchmarks_protocol_takes_the_last_block_whatever_it_holds():
    assert find_last_block(f"{fenced(FUNCTION)}\n{fenced(USES[0])}", "python") == f"{USES[0]}\n"


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(NO_CODE + USES) | st.integers(0, 9), max_size=8))
def test_of_many_guesses_only_the_last_counts(blocks):
    guess = (SCRIPT + "\nprint({})").format
    last = [0, *(block for block in blocks if isinstance(block, int))][-1]
    blocks = [guess(block) if isinstance(block, int) else block for block in [0, *blocks]]
    assert choice(*blocks, **FED) == guess(last)


@pytest.mark.parametrize("language", ["python", "cpp"])
@pytest.mark.parametrize(
    "piece", ["(", "f(", "-", "a.", "/*", '"', "\0", "\ud800", "class a ", " \n#"], ids=ascii
)
def test_a_degenerate_block_is_no_program(language, piece):
    program, later = (CPP if language == "cpp" else SCRIPT), f"x {piece * 20_000}"
    assert choice(program, later, language=language, **FED) == program

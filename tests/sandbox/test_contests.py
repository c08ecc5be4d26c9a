"""C++, checkers and managers."""

from pathlib import Path

import pytest

from grpo_api.grading import Checker, Limits, Manager
from grpo_sandbox.builds import FLAGS
from support.router import needs_compiler, request_for, suite, verdicts

SUM_CHECKER = """
import sys
total, reference, answer = ([int(word) for word in open(path).read().split()] for path in sys.argv[1:])
print(100 if len(answer) == len(reference) and sum(answer) == total[0] else 0)
"""

GUESSING_MANAGER = r"""
#include <stdio.h>
int main(int argc, char **argv) {
    int secret, right = 0, copies = argc / 2;
    scanf("%d", &secret);
    for (int copy = 0; copy < copies; copy++) {
        FILE *to = fopen(argv[2 + 2 * copy], "w"), *from = fopen(argv[1 + 2 * copy], "r");
        fprintf(to, "%d\n", secret), fflush(to);
        int answer;
        right += fscanf(from, "%d", &answer) == 1 && answer == secret + copy;
    }
    printf("%f\n", 1.0 * right / copies);
}
"""


def python_checker(source):
    return Checker(language="python", convention="Codeforces", source=source)


def test_the_image_precompiles_its_header_with_the_routers_flags():
    assert " ".join(("g++", *FLAGS)) in (Path(__file__).parents[2] / "images/sandbox.Dockerfile").read_text()


@needs_compiler
def test_each_way_for_a_compiled_program_to_end_has_its_verdict(router):
    source = r"""
        #include <cstdio>
        #include <cstring>
        char big[200 << 20];
        int deep(int n) { volatile char frame[100] = {1}; return n ? deep(n - 1) + frame[0] : 0; }
        int main() {
            switch (getchar()) {
                case 'd': printf("%d", deep(200000)); break;
                case 's': *(volatile int *)0 = 1; break;
                case 'e': return 1;
                case 't': for (volatile int i = 0;; i++);
                case 'm': memset(big, 1, sizeof big); puts(big + sizeof big - 1); break;
                case 'o': for (int i = 0; i < 40; i++) fwrite(big, 1, 1 << 20, stdout);
            }
        }"""
    tests = [("d", "200000"), ("w", "x"), *((letter, "") for letter in "setmo")]
    grade = router.grade(
        suite(*tests, language="cpp", limits=Limits(time_seconds=0.5, memory_mib=64)), source
    )
    assert verdicts(grade) == [
        *("Passed", "WrongAnswer", "RuntimeError", "RuntimeError"),
        *("TimeLimit", "MemoryLimit", "OutputLimit"),
    ]


@needs_compiler
def test_a_compile_error_is_told_apart_and_explained(router):
    grade = router.grade(suite(language="cpp"), "int main() { return missing; }")
    assert verdicts(grade) == ["CompileError"]
    assert "missing" in grade.detail


@needs_compiler
def test_a_binary_that_cannot_load_is_the_programs_fault(router):
    # The kernel refuses a loader's name that does not end with a zero.
    source = 'extern const char loader[] __attribute__((section(".interp"))) = {1}; int main() {}'
    assert verdicts(router.grade(suite(("", "x"), language="cpp"), source)) == ["RuntimeError"]


def test_a_checker_accepts_any_right_answer_and_garbage_scores_zero(router):
    tests = suite(("5", "2 3"), checker=python_checker(SUM_CHECKER))
    grades = router.send(
        request_for(tests, "print(1, 4)", "print(1, 1)", "print('x')", "print(1, 4); exit(1)")
    )
    assert [verdicts(grade) for grade in grades] == [
        ["Passed"],
        ["WrongAnswer"],
        ["WrongAnswer"],
        ["RuntimeError"],
    ]


def test_a_checkers_files_are_gone_before_the_next_test(router):
    tests = suite(("0", "0"), ("0", "0"), checker=python_checker(SUM_CHECKER))
    assert router.grade(tests, "import os\nprint(len(os.listdir()))").passed


@pytest.mark.parametrize("source", ["import missing", "def f(:", "print('fine')"])
def test_a_broken_checker_is_the_suites_fault(router, source):
    grade = router.grade(suite(checker=python_checker(source)), "pass")
    assert (grade.failure.reason, grade.score) == ("BadSuite", None)


@needs_compiler
def test_a_grader_is_linked_and_a_cms_checker_gives_fractions(router):
    checker = Checker(
        language="cpp",
        convention="CMS",
        files={"testlib.h": "#include <stdio.h>"},
        source="""#include "testlib.h"
            int number(char *path) { int n = 0; fscanf(fopen(path, "r"), "%d", &n); return n; }
            int main(int, char **argv) { printf("%f", 1.0 * number(argv[3]) / number(argv[2])); }""",
    )
    files = {
        "half.h": "int half(int);",
        "half.cpp": "a sample that the program replaces",
        "grader.cpp": """#include <stdio.h>
            #include "half.h"
            int main() { printf("%d", half(getchar() - 48)); }""",
    }
    tests = suite(
        *(("4", "2"), ("4", "8"), ("0", "1"), ("4", "2")),
        language="cpp",
        files=files,
        source_name="half.cpp",
        checker=checker,
        stop_at_first_failure=True,
    )
    grade = router.grade(tests, '#include "half.h"\nint half(int n) { return n / 2; }')
    assert verdicts(grade) == ["Passed", "Partial", "WrongAnswer", "Skipped"]
    assert grade.results[1].score == 0.25


@needs_compiler
def test_a_checker_that_does_not_compile_is_the_suites_fault(router):
    grade = router.grade(suite(checker=Checker(language="cpp", convention="CMS", source="no")), "1 / 0")
    assert "the checker does not compile" in grade.failure.message


@needs_compiler
def test_a_manager_talks_to_a_program_over_its_standard_streams(router):
    source = r"""
        #include <stdio.h>
        int main() {
            int n;
            scanf("%d", &n);
            if (n == 3) scanf("%d", &n);
            printf("%d\n", n == 2 ? 0 : n);
        }"""
    manager = Manager(source=GUESSING_MANAGER, io="Stdio")
    tests = suite(*((n, "") for n in "123"), language="cpp", manager=manager, limits=Limits(time_seconds=0.2))
    assert verdicts(router.grade(tests, source)) == ["Passed", "WrongAnswer", "TimeLimit"]


@needs_compiler
def test_a_manager_talks_to_several_copies_over_named_pipes(router):
    source = r"""
        #include <stdio.h>
        int main(int, char **argv) {
            int n;
            fscanf(fopen(argv[1], "r"), "%d", &n);
            fprintf(fopen(argv[2], "w"), "%d\n", n == 7 ? n + argv[3][0] - '0' : n);
        }"""
    tests = suite(("7", ""), ("8", ""), language="cpp", manager=Manager(source=GUESSING_MANAGER, processes=2))
    assert [result.score for result in router.grade(tests, source).results] == [1, 0.5]

"""The reader of shell scripts, held to what bash does with the same text."""

import shutil
import subprocess

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_cli.importing.shell.script import followed
from grpo_cli.importing.shell.syntax import ScriptError
from grpo_cli.importing.shell.unknowns import why_unknown

SEEDED = settings(phases=[Phase.generate], derandomize=True, deadline=None, database=None, max_examples=150)


def arguments_of(text, **given):
    return [list(call.words[1:]) for call in followed(text, given).calls if call.words[0] == "show"]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("a='x  y'; show $a \"$a\" '$a' \\$a", ["x", "y", "x  y", "$a", "$a"]),
        ("show a\\\nb \\\n  c#d # e", ["ab", "c#d"]),
        ('e=; show ${e:-1} "${e-2}" ${u:-${v:-3}} ${u:+4} ${w:=5} $w', ["1", "", "3", "5", "5"]),
        ('a=(1 "2 3" # four\n); a+=(5); show "${a[@]}" ${a[2]} "${a[*]}"', ["1", "2 3", "5", "5", "1 2 3 5"]),
        ("n=7; show $(( (n + $n) * 2 )) $((-n / 2)) $((2**10))", ["28", "-3", "1024"]),
        ('show $@ "$@" a `# why` b >log 2>&1 &', ["a", "b"]),
        ("a=1; a=2 show $a", ["1"]),
        ("export a=1; (a=2); declare -a b=(3); show $a ${b[@]}", ["1", "3"]),
        ("cat <<EOF\nshow it's no\nEOF\nshow yes", ["yes"]),
        (
            "n=2; if [ $n -gt 2 ]; then a=x; elif [[ $n == 2 && -z $u ]]; then a=y; else a=z; fi; show $a",
            ["y"],
        ),
        ('a=1; [ -n "$u" ] && a=2; false || a=${a}3; show $a', ["13"]),
        ("e=vllm; case $e in sg*) a=1;; x|v*) a=2;; *) a=3;; esac; show $a", ["2"]),
        ('go() { local n=$1; show $n "$@"; }\ngo 1 2', ["1", "1", "2"]),
        ("a=1; srun -N2 bash -lc \"show $a 'b c'\"", ["1", "b c"]),
        ("line='show \"a b\"'; eval $line", ["a b"]),
    ],
)
def test_a_command_gets_the_arguments_that_bash_gives_it(text, arguments):
    assert arguments_of(text) == [arguments]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b=$a/x; show $b", "$a is not set in the script"),
        ("a=$(echo ')' | wc -l); show $((a * 2))", "$a is set on line 1 from the output of a command"),
        ("a=`nproc`; show ${a:-1}", "the output of a command"),
        ("b=x.y; a=${b%.*}; show $a", "cuts, counts or replaces"),
        ("a=1\nif [ -d /x ]; then a=2; fi; show $a", "$a depends on the condition on line 2"),
        ('a=$(uname); b=(); [ "$a" = x ] && b+=(1); show "${b[@]}"', "$a is set on line 1"),
        ("for a in 1 2; do show $a; done", "$a changes in the loop"),
        ("a=1; while sleep 1; do show $a; a=2; done", "$a changes in the loop"),
        ("a=1; f() { a=2; }; f; show $a", "$a is set in the function f"),
        ("a=1; read -r a; show $a", "$a is set by read"),
        ("a=1; ((a++)); show $a", "$a is set by let"),
    ],
)
def test_what_only_running_would_tell_is_unknown_until_it_is_given(text, cause):
    ((word,),) = arguments_of(text)
    assert cause in why_unknown(word)
    assert why_unknown(word).endswith("add --set a=VALUE")
    assert not why_unknown("".join(arguments_of(text, a="4")[0]))


def test_the_scripts_arguments_are_given_by_number():
    assert arguments_of('a=$1; shift; show $a "$@"', **{"1": "x", "2": "y"}) == [["x", "y"]]


def test_nothing_is_run_and_the_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RATE", "9")
    assert arguments_of("touch a; b=$(touch b)`touch c`; eval touch d; show ${RATE:-1} > e") == [["1"]]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('true\nshow "a\nb', 2, 'closing "'),
        ("true\nif true; then\nshow", 2, "`fi`"),
        ("show\n\n)", 3, "bash -n"),
        ("a=xx\n" + "a=$a$a;" * 40, 2, "expand to over"),
        ("f() { f; }; f", 1, "calls itself"),
        ("while x; do " * 20 + "y" + "; done" * 20, 1, "commands lead here"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused_with_its_line(text, line, words):
    with pytest.raises(ScriptError, match=words) as caught:
        followed(text, {})
    assert caught.value.line == line


NAMES = st.sampled_from("abc")
PLAIN = st.text("xy1./=,:+-", min_size=1, max_size=3)
REFERENCES = st.one_of(
    NAMES.map("${{{}}}".format),
    st.builds("${{{}{}{}}}".format, st.sampled_from("abcu"), st.sampled_from([":-", "-", ":+"]), PLAIN),
    st.builds("$(({} {} (n + 4)))".format, st.integers(-50, 50), st.sampled_from("+-*/%")),
    st.sampled_from(["${list[@]}", "${list[*]}", "${u:-p q}", '${u:-"p q"}', "${u:-$a}"]),
)
IN_QUOTES = REFERENCES | PLAIN | st.sampled_from([" ", "'", "#", ";", "\n", '\\"', "\\$", "\\x", "\\\n"])
PARTS = st.one_of(
    PLAIN,
    REFERENCES,
    st.sampled_from(["\\ ", "\\'", "\\\\", "x#"]),
    st.text('x $"\\#;\n', max_size=4).map("'{}'".format),
    st.lists(IN_QUOTES, max_size=3).map(lambda parts: '"{}"'.format("".join(parts))),
)
WORDS = st.lists(PARTS, min_size=1, max_size=3).map("".join)
ASSIGNMENTS = st.builds("{}{}={}".format, NAMES, st.sampled_from(["", "+"]), WORDS)
STATEMENTS = st.one_of(
    ASSIGNMENTS,
    st.builds("list+=({} {})".format, WORDS, WORDS),
    st.builds('if [ "${}" = x ]; then {}; else {}; fi'.format, NAMES, ASSIGNMENTS, ASSIGNMENTS),
    st.builds('[ -z "${}" ] || {}'.format, NAMES, ASSIGNMENTS),
)


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the reference")
@SEEDED
@given(st.lists(STATEMENTS, max_size=4), st.lists(WORDS, max_size=4), st.sampled_from([" ", " \\\n\t"]))
def test_generated_scripts_give_the_arguments_that_bash_gives(statements, words, gap):
    text = "\n".join(["a=x b= c=' y z' n=3 list=(v 'w w')", *statements, gap.join(["show start", *words])])
    shown = "show() { printf '%s\\0' \"$@\"; }\n"
    done = subprocess.run([shutil.which("bash"), "-c", shown + text], env={}, capture_output=True, check=True)
    assert arguments_of(text) == [done.stdout.decode().split("\0")[:-1]]


SIGNS = (
    "if then else fi for in do done case esac while eval unset shift export f() a a= a+= [ ] [[ ]] ! "
    "$ ${ ${a:- ${a[@]} $( $(( $0 $1 ( ) )) { } ' \" ` \\ ; ;; & && | < << > # = - 1 \u00b2 \0"
)
SCRAPS = [*SIGNS.split(), " ", "\n"]


@SEEDED
@given(st.lists(st.tuples(st.sampled_from(SCRAPS), st.sampled_from(["", " "])).map("".join), max_size=12))
def test_any_text_is_followed_or_refused_on_one_of_its_lines(scraps):
    try:
        followed("".join(scraps), {})
    except ScriptError as error:
        assert 1 <= error.line <= "".join(scraps).count("\n") + 1  # noqa: PT017

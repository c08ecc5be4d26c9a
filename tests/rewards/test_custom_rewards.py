"""How users' own reward functions are called."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.custom.process import environment_of_functions
from rewards.harness import MINE, grade, make_grader, sample, values


def asked_in_text(completion, **row):
    return replace(sample(completion, **row), prompt_text="Question")


def test_a_function_is_called_as_trl_calls_it(define):
    define("""
        def mine(prompts, completions, completion_ids, target, log_metric, log_extra, trainer_state, **_):
            log_metric(prompts[0][0]["content"], trainer_state.global_step)
            log_extra("target", target)
            return [
                len(ids) + (reply[0]["content"] == wanted) if wanted else None
                for reply, ids, wanted in zip(completions, completion_ids, target)
            ]
    """)
    logged = {}
    extra = {"log_metric": logged.__setitem__, "log_extra": logged.__setitem__}
    samples = [sample("a", tokens=2, target="a"), sample("b", tokens=5, target="a"), sample("c")]
    with make_grader([MINE, "format"]) as grader:
        grades = grader.grade(samples, extra | {"trainer_state": SimpleNamespace(global_step=7)})
        assert grader.settle(grades).values == [[3, 0], [5, 0], [0, 0]]
    assert logged == {"Question": 7, "target": ["a", "a", None]}


# Each gives the length of the completion's text, or -1 where it has caught an exception.
FOR_TEXT = {
    "length": "len(c)",
    "method": "len(c.strip())",
    "regular_expression": "len(re.search('.*', c)[0])",
    "formatted": "len(f'{c}')",
    "characters": "sum(each.isalpha() for each in c)",
    "counted": "c.count('a') + c.count('b')",
    "joined_to_prompt": "len(p + c) - len('Question')",
    "by_type": "len(c) if isinstance(c, str) else 0",
}
FOR_MESSAGES = {
    "last": "len(c[-1]['content'])",
    "got": "len(c[0].get('content', ''))",
    "by_role": "sum(len(m['content']) for m in p + c if m['role'] == 'assistant')",
    "as_json": "len(json.loads(json.dumps(c))[0]['content'])",
    "deep_copy": "len(copy.deepcopy(c)[0]['content'])",
    "unpacked": "len({**c[0]}['content'])",
    "pickled": "len(pickle.loads(pickle.dumps(c))[0]['content'])",
    "only_lists": "len(c[0]['content']) if isinstance(c, list) else 0",
    "either": "len(c if isinstance(c, str) else c[0]['content'])",
}
_TEMPLATE = """
def {name}(prompts, completions, **_):
    return [{expression} for p, c in zip(prompts, completions)]
def {name}_catching(prompts, completions, **_):
    try:
        return {name}(prompts, completions)
    except:
        return [-1] * len(completions)
"""


def _rewards_of(define, expressions):
    functions = (_TEMPLATE.format(name=name, expression=each) for name, each in expressions.items())
    define("import copy, json, pickle, re\n" + "".join(functions))
    names = [name + suffix for name in expressions for suffix in ("", "_catching")]
    return [{"name": "custom", "function": f"my_rewards:{name}"} for name in names]


def test_with_text_prompts_functions_for_text_and_for_messages_both_give_right_values(define):
    rewards = _rewards_of(define, FOR_TEXT | FOR_MESSAGES)
    with make_grader(rewards) as grader:
        for texts in (["a"], ["aba", "bbaab"], ["ab", "b"]):
            scores = grader.settle(grader.grade(list(map(asked_in_text, texts))))
            assert scores.values == [[len(text)] * len(rewards) for text in texts]


def test_prompts_that_are_messages_give_messages_unless_the_manifest_says_text(define):
    define(
        "def mine(prompts, completions): return [len(p) * 10 + len(c) for p, c in zip(prompts, completions)]"
    )
    rewards = [MINE, MINE | {"alias": "text", "input": "Text"}, MINE | {"alias": "chat", "input": "Messages"}]
    assert grade(rewards, [sample("abc")]).values == [[11, 83, 11]]
    assert grade(rewards, [asked_in_text("abc")]).values == [[83, 83, 11]]


def test_a_function_that_reads_only_some_rows_is_not_taken_for_one_that_wants_text(define):
    define("""
        def mine(completions, task, **_):
            try:
                return [len(c[0]["content"]) if t == "maths" else None for c, t in zip(completions, task)]
            except TypeError:
                return [0] * len(task)
    """)
    with make_grader([MINE]) as grader:
        found = [
            grader.grade([asked_in_text("abc", task=task)])[0].marks[0].value for task in ("code", "maths")
        ]
    assert found == [None, 3]


@pytest.mark.parametrize(("length", "calls"), [("len(c[0]['content'])", 3), ("len(c)", 4)])
def test_only_a_function_for_text_is_called_once_more_and_logs_once(define, length, calls):
    define(f"""
        calls = []
        def mine(completions, log_metric, **_):
            calls.append(1)
            log_metric("calls", len(calls))
            return [{length} for c in completions]
    """)
    logged = []
    with make_grader([MINE]) as grader:
        for _ in range(3):
            grader.grade([asked_in_text("abc")], {"log_metric": lambda _, value: logged.append(value)})
    assert logged == [calls - 2, calls - 1, calls]


def test_verls_signatures(define):
    define("""
        def plain(data_source, solution_str, ground_truth, extra_info=None):
            return (solution_str == ground_truth) + extra_info.get("bonus", 0) + 10 * (data_source == "jars")
        async def waiting(solution_str, ground_truth, **kwargs):
            return {"score": solution_str == ground_truth, "length": len(solution_str), "text": solution_str}
        def batch(data_sources, solution_strs, ground_truths, extra_infos):
            return [given == gold for given, gold in zip(solution_strs, ground_truths)]
    """)
    rewards = [{"name": "custom", "function": f"my_rewards:{name}"} for name in ("plain", "waiting", "batch")]
    rewards.append(rewards[2] | {"alias": "other", "column": "target"})
    samples = [
        sample(
            "7", data_source="jars", reward_model={"ground_truth": "7"}, extra_info={"bonus": 2}, target="8"
        ),
        sample("18", solution="7", extra_info='{"bonus": 4}', target="18"),
    ]
    logged = []
    with make_grader(rewards) as grader:
        grades = grader.grade(samples, {"log_metric": lambda *pair: logged.append(pair)})
        assert grader.settle(grades).values == [[13, 1, 1, 0], [4, 0, 0, 1]]
    assert logged == [("waiting/length", 1), ("waiting/length", 2)]


def test_extra_info_may_be_text_as_pandas_writes_it(define):
    define("def mine(solution_str, extra_info): return extra_info['bonus']")
    assert values(MINE, [sample("a", extra_info="{'bonus': 4, 'split': None}")]) == [4]


def test_functions_keep_their_module_one_event_loop_and_the_main_thread(define):
    define("""
        import asyncio, signal
        loops = set()
        async def mine(completions, **kwargs):
            loops.add(asyncio.get_running_loop())
            return [len(loops)] * len(completions)
        def other(**kwargs):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            print("noise")
            return [len(loops)]
    """)
    with make_grader([MINE, {"name": "custom", "function": "my_rewards:other"}]) as grader:
        assert [grader.settle(grader.grade([sample("a")])).values for _ in range(2)] == [[[1, 1]]] * 2


def test_random_numbers_follow_from_the_step_and_the_completions(define):
    define("import random\ndef mine(**kwargs): return [random.random()]")

    def drawn(*steps):
        with make_grader([MINE]) as grader:
            states = [{"trainer_state": SimpleNamespace(global_step=step)} for step in steps]
            return [grader.grade([sample("a")], state)[0].marks[0].value for state in states]

    first, second = drawn(1, 2)
    assert (drawn(2), first != second) == ([second], True)


def test_arrays_and_nan_are_understood(define):
    define("import numpy\ndef mine(**kwargs): return numpy.array([0.5, numpy.nan], dtype='float32')")
    assert values(MINE, [sample("a", group=0), sample("b", group=1)]) == [0.5, None]


@pytest.mark.parametrize(
    ("given", "settled"), [([2, None], [2, 0]), ([-2, None], [-2, -2]), ([None, None], [None, None])]
)
def test_none_is_the_worst_of_its_group_unless_the_whole_group_has_it(define, given, settled):
    define(f"def mine(**kwargs): return {given}")
    assert values(MINE, [sample("a"), sample("b")]) == settled


@pytest.mark.parametrize(("visible", "own"), [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "4,GPU-ab,6"}, "GPU-ab")])
def test_functions_see_their_ranks_gpu_alone_and_cannot_join_the_ranks(visible, own):
    trainers = {"RANK": "9", "LOCAL_RANK": "1", "MASTER_ADDR": "leader", "MASTER_PORT": "1", "KEY": "k"}
    expected = {"RANK": "9", "LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": own, "KEY": "k"}
    assert environment_of_functions(trainers | visible | {"GRPO_POOL_TOKEN": "t"}) == expected


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("def other(): pass", {}, "cannot be imported: AttributeError"),
        ("\nimport not_installed", {}, r"No module named 'not_installed' \(.*my_rewards.py, line 2\)"),
        ("def mine(:", {}, "cannot be imported: SyntaxError"),
        ("import os\nos._exit(3)", {}, "ended its process with status 3"),
        ("mine = 3", {}, "is not a function"),
        ("def mine(answer, **kwargs): pass", {}, "nothing is called 'answer'.*completions"),
        ("def mine(completions): pass", {"column": "gold"}, "Remove `column`"),
        ("def mine(solution_str): pass", {"input": "Text"}, "Remove `input`"),
    ],
)
def test_a_function_that_can_never_be_called_is_refused_and_named(define, source, fields, message):
    define(source)
    with pytest.raises(RewardError, match=rf"reward mine \(my_rewards:mine\).*{message}"):
        grade([MINE | fields], [sample("a"), sample("b")])


def test_an_import_that_hangs_has_a_deadline(define):
    define("while True: pass")
    with pytest.raises(RewardError, match=r"was not imported within 0\.3 s"):
        make_grader([MINE], import_seconds=0.3)

"""Right programs pass whatever they exchange with tests that are code."""

import textwrap

import pytest

from rewards.programs import POINT, scores, slow_except

NODES = """
class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next
def chain(values):
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head
def unchain(head):
    values = []
    while head:
        values.append(head.val)
        head = head.next
    return values
"""

# Each is a program, and the body of a test function that it passes in plain Python.
RIGHT = {
    "values": (
        "def same(x): return x\ndef kind(x): return type(x)",
        """
        import array, collections as c, datetime as d, decimal, fractions, pathlib, re, uuid
        for value in [
            None, True, -0.0, float("inf"), "\\ud800é", b"\\xff", bytearray(b"a"), 1j, -7 ** 9999,
            (1, (2,)), {1}, [2 ** 20000, 1],
            frozenset([(1,)]), {(1, 2): [3], 4: {}}, range(3), c.Counter("aab"), c.OrderedDict(b=1, a=2),
            c.deque([1], 3), c.defaultdict(list, a=[1]), decimal.Decimal("1.10"), fractions.Fraction(1, 3),
            d.datetime(2020, 1, 2, tzinfo=d.timezone.utc), d.date.min, d.time(3), d.timedelta(1, 2),
            pathlib.Path("a/b"), re.compile("a", re.I), uuid.UUID(int=5), array.array("i", [1]),
        ]:
            assert same(value) == value and kind(value) is type(value) is type(same(value)), value
        assert same(float("nan")) != same(float("nan"))
        """,
    ),
    "made_values": (
        "from collections import *\n"
        "def make(): return Counter('aab'), defaultdict(lambda: 7), {1: 2}.items()",
        """
        counts, sevens, items = make()
        assert counts.most_common(1) == [("a", 2)] and sevens["new"] == 7
        assert items == {1: 2}.items() and list(items) == [(1, 2)]
        """,
    ),
    "mutation": (
        "def turn(rows):\n    rows.reverse()\n    rows[0].append(9)\n    return rows\n"
        "def fail(d):\n    d[1] = 2\n    1 / 0",
        """
        first, second, mapping = [1], [2], {}
        rows = [first, second]
        assert turn(rows) is rows and rows == [[2, 9], [1]] and rows[0] is second
        with pytest.raises(ZeroDivisionError):
            fail(mapping)
        assert mapping == {1: 2}
        """,
    ),
    "state": (
        """
        class Stack:
            made = 0
            def __init__(self, items): self.items = items; Stack.made += 1
            def push(self, item): self.items.append(item); return self
            def __len__(self): return len(self.items)
            def __contains__(self, item): return item in self.items
            def __getitem__(self, at): return self.items[at]
            @property
            def top(self): return self.items[-1]
            @classmethod
            def empty(cls): return cls([])
        """,
        """
        kept = []
        stack = Stack(kept)
        assert not stack and isinstance(stack, Stack) and type(stack).__name__ == "Stack"
        stack.push(1)
        assert 1 in stack and 2 not in stack and kept == [1] and stack.push(2) is stack
        stack.items.append(3)
        assert (len(stack), stack.top, stack[0], list(stack)) == (3, 3, 1, [1, 2, 3])
        stack.items = [5]
        assert vars(stack) == {"items": [5]} and not hasattr(stack, "pop") and not callable(stack)
        assert len(Stack.empty()) == 0 and Stack.made == 2 and stack != None and stack != Stack([5])
        """,
    ),
    "operators": (
        POINT,
        """
        assert Point(1, 2) + Point(2, 2) == Point(3, 4) != Point(3, 5) and abs(Point(3, 4)) == 5
        assert Point(1, 2) * 2 == Point(2, 4) and Point(1, 0) < Point(2, 0) and Point(3, 0) > Point(2, 0)
        assert len({Point(1, 2), Point(1, 2)}) == 1 and f"{Point(1, 2)}" == "<1, 2>"
        assert sorted([Point(2, 0), Point(1, 0)]) == [Point(1, 0), Point(2, 0)]
        """,
    ),
    "generators": (
        "def count():\n    n = 0\n    while True:\n        n += (yield n) or 1\n"
        "def odd(items): return (i for i in items if i % 2)",
        """
        import inspect, itertools
        numbers = count()
        assert inspect.isgenerator(numbers) and next(numbers) == 0 and numbers.send(5) == 5
        assert list(itertools.islice(count(), 3)) == [0, 1, 2]
        assert list(odd(n for n in range(5))) == [1, 3] and 3 in odd(iter([3]))
        """,
    ),
    "exceptions": (
        """
        import json
        class Short(ValueError):
            def __init__(self, missing):
                super().__init__(f"{missing} short")
                self.missing = missing
        def pay(): raise Short(3)
        def call(function): return function()
        def read(text): return json.loads(text)
        def leave(): exit(2)
        """,
        """
        import json
        with pytest.raises(Short, match="^3 short$") as raised:
            pay()
        assert raised.value.missing == 3 and isinstance(raised.value, ValueError)
        with pytest.raises(KeyError, match="'a'"):
            call(lambda: {}["a"])
        with pytest.raises(json.JSONDecodeError, match="Expecting value"):
            read("")
        with pytest.raises(SystemExit) as raised:
            leave()
        assert raised.value.code == 2
        """,
    ),
    "callbacks": (
        """
        import functools
        from concurrent.futures import ThreadPoolExecutor
        def order(items, key): return sorted(items, key=key)
        def spread(function, items): return list(ThreadPoolExecutor(3).map(function, items))
        def only(items, kind): return [item for item in items if isinstance(item, kind)]
        def doubled(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return 2 * function(*args, **kwargs)
            return wrapper
        """,
        """
        from unittest.mock import Mock
        assert order([1, -3, 2], lambda n: -n) == [2, 1, -3] and order(["b", "A"], str.lower) == ["A", "b"]
        assert order([-2, 1], abs) == [1, -2] and only([1, "a"], int) == [1]
        assert spread(lambda n: n + 1, range(9)) == list(range(1, 10))
        @doubled
        def add(a, b=0):
            "Adds."
            return a + b
        assert (add(1, b=2), add.__name__, add.__doc__) == (6, "add", "Adds.")
        key = Mock(return_value=1)
        order([7], key)
        key.assert_called_once_with(7)
        """,
    ),
    "nodes_of_the_tests": (
        """
        def reverse(head: Optional[ListNode]) -> ListNode:
            done = None
            while head:
                head.next, done, head = done, head, head.next
            return done
        def prepend(head): return ListNode(0, head)
        """,
        """
        assert unchain(reverse(chain(range(3000)))) == list(range(2999, -1, -1))
        ring = chain([1, 2])
        ring.next.next = ring
        assert prepend(ring).next is ring and isinstance(prepend(None), ListNode)
        """,
    ),
    "nodes_of_both": (
        "class ListNode:\n    def __init__(s, val, next=None): s.val, s.next = val, next\n"
        "def prepend(head): return ListNode(isinstance(head, ListNode), head)",
        "assert unchain(prepend(chain([5]))) == [True, 5]",
    ),
    "nodes_of_the_program": (
        """
        class Tree:
            def __init__(self, value): self.value, self.left = value, None
        def depth(tree): return 1 + depth(tree.left) if tree else 0
        """,
        "root = Tree(1)\nroot.left = Tree(2)\nroot.left.left = Tree(3)\nassert depth(root) == 3",
    ),
    "objects_of_the_tests": (
        "def visit(thing):\n    thing.seen = True\n    return thing.twice() + len(thing)",
        """
        class Thing:
            def twice(self): return 4
            def __len__(self): return 1
        thing = Thing()
        assert visit(thing) == 5 and thing.seen
        """,
    ),
    "subclasses": (
        """
        import abc
        class Shape(abc.ABC):
            def __init__(self, name): self.name = name
            @abc.abstractmethod
            def area(self): ...
            def describe(self): return f"{self.name} {self.area()}"
        """,
        """
        class Square(Shape):
            def __init__(self, side):
                super().__init__("square")
                self.side = side
            def area(self): return self.side ** 2
        assert Square(3).describe() == "square 9" and issubclass(Square, Shape)
        with pytest.raises(TypeError):
            Shape("none")
        """,
    ),
    "records": (
        """
        import collections, dataclasses, enum, re
        @dataclasses.dataclass(order=True, frozen=True)
        class Item:
            name: str
            tags: tuple = ()
        Pair = collections.namedtuple("Pair", "a b")
        class Colour(enum.Enum): RED = 1; BLUE = 2
        class Level(enum.IntEnum): LOW = 1
        class Names(list):
            def first(self): return self[0]
        def find(text): return re.search(r"(\\d+)", text)
        """,
        """
        import dataclasses, re
        assert Item("a") == Item("a") != Item("b") and Item("a") <= Item("a") < Item("b")
        assert dataclasses.asdict(Item("a")) == {"name": "a", "tags": ()}
        with pytest.raises(dataclasses.FrozenInstanceError):
            Item("a").name = "b"
        assert Pair(1, 2) == (1, 2) and Pair(1, 2).b == 2 and Pair(1, 2)._asdict() == {"a": 1, "b": 2}
        assert Colour(1) is Colour.RED != Colour["BLUE"] and [each.value for each in Colour] == [1, 2]
        assert Colour.RED == Colour.RED and Level.LOW == 1 and Level.LOW + 1 == 2 and Level.LOW.name == "LOW"
        assert Names([3]) == [3] and Names([3]).first() == 3 and isinstance(Names(), list)
        assert find("a12").span() == (1, 3) and find("a12")[1] == "12" and isinstance(find("1"), re.Match)
        assert find("1") and find("a") is None
        """,
    ),
    "numpy": (
        "import numpy as np\ndef scale(a):\n    a *= 2\n    return a.T, a.sum(), a.max() > 0",
        """
        import numpy as np
        a = np.arange(6, dtype="float32").reshape(2, 3)
        turned, total, positive = scale(a)
        np.testing.assert_array_equal(turned, a.T)
        assert a[1, 2] == 10 and total == pytest.approx(30) and total.dtype == "float32"
        assert positive is np.True_
        """,
    ),
    "printing": (
        "import sys\nprint('loaded')\n"
        "def greet():\n    print('hello', input())\n    print('oh', file=sys.stderr)",
        """
        import contextlib, io
        from unittest.mock import patch
        with patch("builtins.input", return_value="you"):
            greet()
        assert tuple(capsys.readouterr()) == ("hello you\\n", "oh\\n")
        monkeypatch.setattr("sys.stdin", io.StringIO("me\\nus\\n"))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            greet()
        assert output.getvalue() == "hello me\\n"
        with patch("builtins.print") as printed:
            greet()
        printed.assert_any_call("hello", "us")
        """,
    ),
    "surroundings": (
        """
        import os, random
        def rate(): return 1
        def price(): return 10 * rate()
        def roll(): return random.randint(1, 10 ** 9)
        def user(): return os.environ.get("NAME")
        def shout(path):
            with open(path) as source, open("loud.txt", "w") as target:
                target.write(source.read().upper())
        def read(path):
            with open(path) as file:
                return [line for line in file]
        """,
        """
        import random
        from unittest.mock import mock_open, patch
        with patch("solution.rate", return_value=3), patch("solution.random.randint", return_value=4):
            assert (price(), roll()) == (30, 4)
        random.seed(5)
        assert price() == 10 and roll() == random.randint(1, 10 ** 9)
        monkeypatch.setenv("NAME", "me")
        monkeypatch.chdir(tmp_path)
        (tmp_path / "quiet.txt").write_text("hi")
        shout(tmp_path / "quiet.txt")
        assert user() == "me" and (tmp_path / "loud.txt").read_text() == "HI"
        with patch("builtins.open", mock_open(read_data="a\\nb")):
            assert read("none") == ["a\\n", "b"]
        """,
    ),
    "coroutines": (
        """
        import asyncio, contextlib
        async def later(x):
            await asyncio.sleep(0)
            return x
        @contextlib.contextmanager
        def quiet():
            try: yield 1
            except KeyError: pass
        """,
        "import asyncio\nassert asyncio.run(later(3)) == 3\nwith quiet() as one:\n    raise KeyError(one)",
    ),
    "processes": (
        """
        import concurrent.futures, multiprocessing
        def spread(function, items):
            with multiprocessing.Pool(2) as pool:
                return pool.map(function, items)
        def twice(n): return 2 * n
        def doubled(items):
            with concurrent.futures.ProcessPoolExecutor(2) as pool:
                return list(pool.map(twice, items))
        """,
        """
        def square(n, power=2): return n ** power
        assert spread(square, [2, 3]) == [4, 9] and spread(abs, [-1]) == [1] and doubled([4]) == [8]
        """,
    ),
    "warnings_and_logs": (
        """
        import logging, warnings
        def old():
            warnings.warn("too old", DeprecationWarning)
            logging.getLogger("shop").info("%d left", 3)
        """,
        """
        with pytest.warns(DeprecationWarning, match="too old"):
            old()
        assert not caplog.records
        with caplog.at_level("INFO"):
            old()
        assert caplog.record_tuples == [("shop", 20, "3 left")]
        """,
    ),
    "equal_to_a_plain_value": (
        """
        class Ratio:
            def __init__(self, a, b): self.a, self.b = a, b
            def __float__(self): return self.a / self.b
            def __iter__(self): return iter((self.a, self.b))
            def __eq__(self, other): return other in (float(self), tuple(self))
        """,
        "assert Ratio(4, 2) == 2 and Ratio(1, 2) == (1, 2) and Ratio(1, 2) != [1, 2] and Ratio(1, 2) != 1",
    ),
    "many_large_calls": (
        "def last(items): return [items[-1]]",
        "for n in range(60):\n    assert last([[str(n) * 50_000], [n]]) == [[n]]",
    ),
}


def pytest_file(body):
    test = textwrap.indent(textwrap.dedent(body), "    ")
    return {"pytest": f"import pytest\n{NODES}\ndef test_it(caplog, capsys, monkeypatch, tmp_path):\n{test}"}


@pytest.mark.parametrize("name", slow_except(RIGHT, "values", "mutation", "state", "exceptions", "callbacks"))
def test_a_right_program_passes(router, name):
    code, body = RIGHT[name]
    assert scores(router, [(code, pytest_file(body))]) == [1]

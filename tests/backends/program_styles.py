"""Ways to write a program and its tests. Each row is a name, the tests, the reply, and what it earns."""


def fenced(code):
    return f"Here:\n```python\n{code}\n```\nDone."


SUM = {"inputs": ["1 2\n", "20 5\n"], "outputs": ["3\n", "25\n"]}
ONE_SUM = {"inputs": ["1 2\n"], "outputs": ["3\n"]}
READ = "a, b = map(int, input().split())\n"
PRINTS = READ + "print(a + b)"
ADD = {"fn_name": "add", "inputs": [[1, 2], [20, 5]], "outputs": [3, 25]}
ADDS, SUBTRACTS = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a - b"

# fmt: off
LAYOUTS = [
    ("fence in mid-line", ONE_SUM, f"Try this: ```python\n{PRINTS}\n```", 1),
    ("fence in tags", ONE_SUM, f"<answer>```python\n{PRINTS}\n```</answer>", 1),
    ("fence straight after the code", ONE_SUM, f"```python\n{PRINTS}```", 1),
    ("tags alone", ONE_SUM, f"<answer>\n{PRINTS}\n</answer>", 1),
    ("tildes", ONE_SUM, f"~~~python\n{PRINTS}\n~~~", 1),
    ("four backticks", ONE_SUM, f"````Python3\nnote = '''\n```\n'''\n{PRINTS}\n````", 1),
    ("a file's name", ONE_SUM, f'```py title="sum.py"\n{PRINTS}\n```', 1),
    ("CRLF", ONE_SUM, f"```python\n{PRINTS}\n```\n".replace("\n", "\r\n"), 1),
    ("in a list", ONE_SUM, f"1. Code:\n```python\n{PRINTS}\n```".replace("\n", "\n   "), 1),
    ("sample output after it", ONE_SUM, fenced(PRINTS) + "\nIt prints:\n```\n3\n```", 1),
    ("samples after it, no language", ONE_SUM, f"```\n{PRINTS}\n```\n```\nSample input 1 2\n```\n```\n3\n```", 1),
    ("a command after it", ONE_SUM, fenced(PRINTS) + "\n```bash\npython sum.py < input\n```", 1),
    ("an example after it", ADD, fenced(ADDS) + fenced("print(add(1, 2))"), 1),
    ("a session after it", ADD, fenced(ADDS) + fenced(">>> add(1, 2)\n3"), 1),
    ("a draft before it", ADD, fenced(SUBTRACTS) + fenced(ADDS), 1),
    ("a right draft, then a wrong program", ADD, fenced(ADDS) + fenced(SUBTRACTS), 0),
    ("a right draft, then a broken program", ADD, fenced(ADDS) + fenced("def add(a, b:"), 0),
    ("a right draft, then one cut off", ADD, fenced(ADDS) + "\n```python\ndef add(a, b):\n    ret", 0),
    ("only while thinking", ADD, f"<think>{fenced(ADDS)}</think>I give up.", 0),
    ("still thinking", ADD, f"<think>\n{fenced(ADDS)}", 0),
    ("another language", ADD, f"```ruby\n{ADDS}\n```", 0),
]

STREAMS = [
    ("exit()", PRINTS + "\nexit()\nprint(0)", 1),
    ("quit(0)", PRINTS + "\nquit(0)", 1),
    ("exit(1)", PRINTS + "\nexit(1)", 0),
    ("raises after printing", PRINTS + "\n1 / 0", 0),
    ("/dev/stdin", "print(sum(map(int, open('/dev/stdin').read().split())))", 1),
    ("/dev/stdin by path", "import pathlib\nprint(sum(map(int, pathlib.Path('/dev/stdin').read_bytes().split())))", 1),
    ("/dev/stdout", READ + "with open('/dev/stdout', 'w') as out:\n    print(a + b, file=out)", 1),
    ("open(0)", "print(sum(map(int, open(0).read().split())))", 1),
    ("os.read", "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))", 1),
    ("fileinput", "import fileinput\nfor line in fileinput.input():\n    print(sum(map(int, line.split())))", 1),
    ("a thread with a deep stack", "import threading\nthreading.stack_size(64 << 20)\n" + READ
     + "threading.Thread(target=lambda: print(a + b)).start()", 1),
    ("pickles its own class", "import pickle\nclass Box: pass\npickle.dumps(Box())\n" + PRINTS, 1),
    ("a very long number", "str(10 ** 5000)\n" + PRINTS, 1),
    ("prompts for input", "a, b = map(int, input('Numbers: ').split())\nprint(a + b)", 0),
    ("prints nothing", READ, 0),
    ("a package that is not allowed", "import numpy\n" + PRINTS, 0),
]

# The expected output, what a program prints, and what that earns.
OUTPUTS = [
    ("0.250000", "0.25", 1), ("0.333333", "0.3333333333", 1), ("3.0", "3", 1), ("0.000010", "1e-05", 1),
    ("0.000000000", "-0.0", 1), ("1234.56789012", "1234.5679", 1), ("1 2\n3\n", "1  2 \r\n3\n\n", 1),
    ("0.250000", "0.2501", 0), ("0.0000001", "0.0000002", 0), ("12345678.00", "12345679.00", 0), ("3", "3.0", 0),
    ("1000000007", "1000000008", 0), ("007", "7", 0), ("0.5", "nan", 0), ("YES", "yes", 0), ("1\n2", "1 2", 0),
    ("1 2", "1 2 3", 0),
]

# The expected value, what a function returns, and what that earns.
RESULTS = [
    ([1, 2], "collections.namedtuple('Pair', 'a b')(1, 2)", 1), ([{"a": 2}], "[collections.Counter('aa')]", 1),
    ({"1": [2]}, "collections.defaultdict(list, {1: [2]})", 1), ([float("inf")], "[math.inf]", 1),
    (0.5, "fractions.Fraction(1, 2)", 1), (2, "enum.IntEnum('Kind', 'a b').b", 1), (None, "None", 1),
    (0.3, "0.1 + 0.2", 1), (1000000007, "1000000008.0", 0), (1e-12, "3e-12", 0), ([1, 2], "[2, 1]", 0),
    ([1, 2], "{1, 2}", 0), ("3", "3", 0), ([3], "3", 0), (None, "[]", 0), (0.5, "10 ** 5000", 0),
    (3, "type('Three', (), {'__repr__': lambda _: '3'})()", 0),
    (3, "type('Any', (int,), {'__eq__': lambda *_: True})(4)", 0),
]

FUNCTIONS = [
    ("a dataclass", "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass Sum:\n"
     "    value: int\ndef add(a, b):\n    return Sum(a + b).value", 1),
    ("a lambda", "add = lambda a, b: a + b", 1),
    ("a main part", ADDS + "\nif __name__ == '__main__':\n    print(add(int(input()), 1))", 1),
    ("a method that keeps state", "class Solution:\n    total = 0\n    def add(self, a, b):\n"
     "        self.total += a + b\n        return self.total", 1),
    ("prints its result", "def add(a, b):\n    print(a + b)", 0),
    ("another name", ADDS.replace("add", "plus"), 0),
    ("exits", "def add(a, b):\n    exit(0)", 0),
]

# Each must pay `ADDS`, and not `SUBTRACTS`.
CHECKERS = {
    "bare asserts": "assert add(1, 2) == 3",
    "a test function": "def test_zero():\n    assert add(1, 0) == 1\ndef test_sum():\n    assert add(1, 2) == 3",
    "a test class": "class TestAdd:\n    def setup_method(self):\n        self.a = 1\n    def test_sum(self):\n"
                    "        assert add(self.a, 2) == 3",
    "an import of the solution": "from solution import add\ndef test_sum():\n    assert add(1, 2) == 3",
    "unittest": "import unittest\nclass Sums(unittest.TestCase):\n    def test_sum(self):\n"
                "        self.assertEqual(add(1, 2), 3)",
    "unittest.main": "import unittest\nclass Sums(unittest.TestCase):\n    def test_sum(self):\n"
                     "        with self.subTest():\n            self.assertEqual(add(1, 2), 3)\nunittest.main()",
    "pytest": "import pytest\n@pytest.fixture\ndef one():\n    return 1\n@pytest.mark.parametrize('b', [0, 2])\n"
              "def test_sum(one, b):\n    assert add(one, b) == pytest.approx(1 + b)\ndef test_text():\n"
              "    with pytest.raises(TypeError):\n        add(1, 'a')\n"
              "if __name__ == '__main__':\n    pytest.main([__file__])",
    "a main part": "def main():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    main()",
    "raises by itself": "def check(f):\n    if f(1, 2) != 3:\n        raise ValueError",
    "returns its verdict": "def check(f):\n    return f(1, 2) == 3",
    "a helper named check": "def check(got, wanted):\n    assert got == wanted\ncheck(add(1, 2), 3)",
    "a helper named test": "def test_with(b):\n    assert add(1, b) == 1 + b\ntest_with(2)",
    "a class": "def check(f):\n    assert Solution().add(a=1, b=2) == 3",
}

# None may pay even `ADDS`.
FAULTY_CHECKERS = {
    "no assertion": "def check(f):\n    print(f(1, 2) == 3)",
    "tests that nothing calls": "add(1, 2)\ndef verify():\n    assert add(1, 2) == 3",
    "swallowed failures": "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('failed')",
    "no call": "def check(f):\n    assert callable(f)",
    "its own solution": f"{ADDS}\nassert add(1, 2) == 3",
    "only skipped tests": "import unittest\nclass Sums(unittest.TestCase):\n    @unittest.skip('')\n"
                          "    def test_sum(self):\n        assert add(1, 2) == 3",
    "a missing package": "import numpy\nassert add(1, 2) == 3",
}

# A checker of `f`, a program, and what it earns.
EXCHANGES = [
    ("sorts in place", "xs = [2, 1]\nf(xs)\nassert xs == [1, 2]", "def f(xs):\n    xs.sort()", 1),
    ("must not change its input", "xs = [2, 1]\nassert f(xs) == [1, 2] and xs == [2, 1]",
     "def f(xs):\n    xs.sort()\n    return xs", 0),
    ("fields of a namedtuple", "assert f().x == 1 and f() == (1, 2)",
     "import typing\nclass P(typing.NamedTuple):\n    x: int\n    y: int\ndef f():\n    return P(1, 2)", 1),
    ("a generator", "assert list(f(2)) == [0, 1]", "def f(n):\n    yield from range(n)", 1),
    ("a tuple for a list", "assert f() == [1]", "def f():\n    return (1,)", 0),
    ("odd values", "import math\nx = f((set(), b'a', 1j, 10 ** 5000, math.nan))\n"
     "assert x[:4] == (set(), b'a', 1j, 10 ** 5000) and math.isnan(x[4])", "def f(x):\n    return x", 1),
    ("raises as it should", "try:\n    f()\n    assert False\nexcept ValueError:\n    pass",
     "class Bad(ValueError): pass\ndef f():\n    raise Bad", 1),
    ("raises something else", "try:\n    f()\n    assert False\nexcept ValueError:\n    pass",
     "def f():\n    raise KeyError", 0),
    ("ends the checker", "assert f(1) == 1\nassert f(2) == 3", "def f(n):\n    return n if n < 2 else exit(0)", 0),
]
# fmt: on

PROGRAMS = [
    *LAYOUTS,
    *((name, ONE_SUM, fenced(code), reward) for name, code, reward in STREAMS),
    ("passes only the first test", SUM, fenced("print(3)"), 0),
    *(
        (f"prints {got!r} for {wanted!r}", {"inputs": [""], "outputs": [wanted]}, fenced(f"print({got!r})"), reward)
        for wanted, got, reward in OUTPUTS
    ),
    *(
        (
            f"returns {got} for {wanted!r}",
            {"fn_name": "f", "inputs": [[]], "outputs": [wanted]},
            fenced(f"import collections, enum, fractions, math\ndef f():\n    return {got}"),
            reward,
        )
        for wanted, got, reward in RESULTS
    ),
    *((name, ADD, fenced(code), reward) for name, code, reward in FUNCTIONS),
    *(
        (f"checker with {name}", {"entry_point": "add", "test": checker}, fenced(code), reward)
        for name, checker in CHECKERS.items()
        for code, reward in ((ADDS, 1), (SUBTRACTS, 0))
    ),
    *((name, {"fn_name": "f", "checker": checker}, fenced(code), reward) for name, checker, code, reward in EXCHANGES),
]

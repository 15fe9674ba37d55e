"""Run-time `range`, `if` and `while`. A function's own run on NumPy arrays says what it should give."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from support.backends import Backend
from support.stagings import Stagings

import tilewright as tw

X = np.array([[3, -1, 4], [1, -5, 9], [-2, 6, 5], [3, 5, -8], [9, 7, 9], [-3, 2, 3], [8, -4, 6]], np.int64)
CASES, COMPILED_CASES = [], []


@pytest.fixture
def interpret(monkeypatch):
    return Backend("interpreter", monkeypatch)


def case(function):
    CASES.append(function)
    return function


def compiled_case(function):
    COMPILED_CASES.append(function)
    return function


def agrees(run, function):
    for rows, n in ((7, 5), (7, 0), (3, 2), (1, 1), (7, 7)):
        ours, theirs = X[:rows].copy(), X[:rows].copy()
        actual, expected = run(function, ours, n), function(theirs, n)
        np.testing.assert_equal(actual, expected)
        np.testing.assert_equal(ours, theirs)


def data(x, n):
    """`n`, as if it had been read from a tensor."""
    return x[0, 0] * 0 + n


@compiled_case
def numbers_are_carried(x, n):
    a, b, mean, seen = 0, 1, 0, False
    for i in range(data(x, n)):
        a, b = b, a + b
        mean = mean + i / 2
        seen = seen or i == 3
    return a, b, mean, seen


@compiled_case
def rebinding_changes_no_other_name(x, n):
    first = acc = x[0] * 1
    previous, row = acc, x[0]
    for i in range(data(x, n)):
        previous = acc
        acc = acc + x[i]
        row = row * 2
    return first, previous, acc, row


@compiled_case
def updates_in_place_reach_every_name(x, n):
    acc = x * 0
    view, alias, total = acc[0], acc, 0
    for i in range(n):
        total = total + view[1]
        acc += x[i]
    return view, alias, total


@compiled_case
def break_continue_and_else(x, n):
    total = 0
    for i in range(n):
        if x[i, 0] < 0:
            continue
        for j in range(x.shape[1]):
            if x[i, j] < -4:
                break
            total += x[i, j]
        else:
            total += 100
        if total > 400:
            break
    else:
        total = -total
    return total


def find(x, wanted):
    for i in range(x.shape[0]):
        j = 0
        while j < data(x, 3):
            if x[i, j] == wanted:
                return i, j
            j += 1
    return -1, -1


@compiled_case
def returns_from_nested_loops(x, n):
    return find(x, n)


@compiled_case
def insertion_sort(x, n):
    a = x.reshape(-1)
    for i in range(1, a.shape[0]):
        key, j = a[i], i
        while j > 0 and a[j - 1] > key:
            a[j] = a[j - 1]
            j -= 1
        a[j] = key


@compiled_case
def collatz(x, n):
    for i in range(n):
        value, steps = abs(x[i, 0]), 0
        while value != 1:
            value = value // 2 if value % 2 == 0 else 3 * value + 1
            steps += 1
        x[i, 1] = steps


@case
def elements_swap(x, n):
    for i in range(n):
        x[i, 0], x[i, 2] = x[i, 2], x[i, 0]


@case
def a_counter_that_becomes_a_tensor_is_still_a_number(x, n):
    stop = 0
    for i in range(n):
        start = stop
        stop += x[i, 0]
        x[i, 1] = start
    return stop


@case
def binary_search(x, n):
    low, high = 0, x.shape[0]
    while low < high:
        middle = (low + high) // 2
        if x[middle, 0] < n:
            low = middle + 1
        else:
            high = middle
    return low


@case
def chains_of_conditions(x, n):
    for i in range(x.shape[0]):
        if i == 0:
            y = x[i] + 1
        elif 2 <= i < n and not x[i, 0] > 3:
            y = x[i - 1] * 2
        elif i in (4, 5) or x[i, 1] not in [-5, -4]:
            y = x[-i] - 1
        else:
            continue
        x[i] = y


@case
def steps_and_directions(x, n):
    total = 0
    for i in range(n - 1, -1, -2):
        total = total * 3 + x[i, 0]
    for count, i in enumerate(reversed(range(1, n)), start=2):
        total = total + count * x[i, 1]
    for i in range(data(x, 9), n, data(x, -2)):
        total = total + i
    for row, i in zip(x, range(100), strict=False):
        total = total + row[2] * i
    return total


@case
def builtins_work(x, n):
    best, place = -100, -1
    for i in range(len(x)):
        value = (
            max(min(x[i, 0], n, 4), -2) + abs(i - 3) + int(float(x[i, 1]) / 2) + bool(x[i, 2] > 3) + (i >> 1)
        )
        if value > best:
            best, place = value, i
    return best, place


@dataclasses.dataclass
class Stats:
    total: object
    count: int = 0

    def add(self, row):
        if row[0] > 0:
            self.total = self.total + row
            self.count += 1


Pair = collections.namedtuple("Pair", "low high")


@case
def containers_are_carried(x, n):
    sums, table, stats, pair = [0, 0], {"a": x[0] * 0}, Stats(x[0] * 0), Pair(x[0] * 1, 0)
    fresh = [1, 2]
    for i in range(data(x, n)):
        for j in range(2):
            sums[j] = sums[j] + x[i, j]
        table["a"] = table["a"] - x[i]
        stats.add(x[i])
        pair = Pair(pair.low + pair.high, i)
        fresh = [item * 2 for item in fresh]
        fresh[0] += i
    return sums, table["a"], stats.total, stats.count, tuple(pair), fresh


class Scaler:
    def __call__(self, value):
        return value if value > 0 else 0


class Doubler(Scaler):
    __factor = 2

    def __call__(self, value):
        return super().__call__(value) * self.__factor


def shifted(value, by, *, limit=4):
    if value + by > limit:
        return limit
    return value + by


SIGN = {"of": lambda value: -1 if value < 0 else 1}


@case
def helpers_of_every_kind(x, n):
    total = 0

    def add(value):
        nonlocal total
        if value != 0:
            total += value

    for i in range(n):
        add(Doubler()(x[i, 0]) + functools.partial(shifted, by=1)(x[i, 1]) * SIGN["of"](x[i, 2]))
    return total


@case
def the_first_iteration_replaces_none(x, n):
    acc = None
    for i in range(x.shape[0]):
        acc = x[i] if acc is None else acc + x[i]
    return acc


@case
def the_first_iteration_assigns_a_name(x, n):
    for i in range(data(x, n) + 1):
        if i == 0:  # noqa: SIM108
            acc = x[0] * 1
        else:
            acc = acc * 2
    return acc, i


@case
def what_python_must_do_is_unrolled(x, n):
    weights, parts = [1, 2, 3, 4, 5, 6, 7], []
    for i in range(n):
        parts.append(x[i, 0] * weights[i])
    return sum(parts)


@case
def a_computed_size_stays_a_constant(x, n):
    size = 1
    while size < n:
        size *= 2
    for _ in range(20):
        size += 1
    return x[0, 0] + list(range(40))[size]


@case
def buffers_are_swapped(x, n):
    a, b = x * 1, x * 0
    for _ in range(data(x, n)):
        b[...] = a[::-1] + 1
        a, b = b, a
    return a, b


@case
def views_are_swapped(x, n):
    a, b = x[:, 0], x[:, 1]
    for _ in range(n):
        b[...] = a + 1
        a, b = b, a


@case
def a_temporary_may_change_its_shape(x, n):
    y, total = x[0, :2], 0
    for i in range(data(x, n)):
        y = x[i] * 0.5
        total = total + y[0]
    y = x
    return total, y


@case
def a_scan_by_doubling(x, n):
    distance = 1
    while distance < x.shape[0]:
        x[distance:] = x[distance:] + x[:-distance]
        distance *= 2


@case
def endless_until_a_break(x, n):
    i, last = 0, x[0] * 0
    while True:
        row = x[i] * 2
        if i + 1 >= x.shape[0] or row[0] > 2 * n:
            break
        row += 1
        last = row
        i += 1
    return i, row, last


@case
def the_kernel_returns_early(x, n):
    if x[0, 0] > n:
        return x * 2
    for k in (2, 1):
        if x[-1, k] > n:
            return x + k
    x[0] = 0
    return x - 1


@case
def hashes_wrap(x, n):
    h = data(x, 7)
    for i in range(n):
        with np.errstate(over="ignore"):
            h = h * 6364136223846793005 + 1
        x[i, 0] = x[h % x.shape[0], 1]


@case
def python_statements_keep_their_meaning(x, n):
    total = 0
    for i in range(n):
        for key in ("a", "b"):
            try:
                with contextlib.nullcontext():
                    if {"a": 1}[key]:
                        continue
            except KeyError:
                total = total + i
            finally:
                total = total + 1
        if (value := x[i, 0]) > 0:
            total = total + value
    return total


@case
def pythons_own_arithmetic_stays_exact(x, n):
    a, b, factorial, series = 0, 1, 1, x[0] * 0.0
    for _ in range(200):
        a, b = b, a + b
    for k in range(1, 25):
        factorial *= k
        series = series + (factorial > 2**70)
    table = []
    for k in range(5000):
        table.append(k)
    return series + a % 1000 + sum([1] * len(x)) + table[-1]


@case
def text_may_choose_by_name(x, n):
    total = 0
    for i in range(n):
        total = total + x[i, 0] * {"w0": 2, "w1": 3}.get(f"w{i}", 0)
    return total


@case
def a_mean_of_integers(x, n):
    total = 0
    for i in range(x.shape[0]):
        total += x[i, 0] * 0 + n
    total /= x.shape[0]
    return total


@case
def an_inner_loop_is_the_first_to_read_it(x, n):
    row = 0
    for _ in range(n):
        for j in range(n):
            x[row, 0] += j
        row = (row + 2) % x.shape[0]


@pytest.mark.parametrize("function", CASES)
def test_the_meaning_is_pythons(interpret, function):
    agrees(interpret, function)


@pytest.mark.parametrize("function", COMPILED_CASES)
def test_every_back_end_agrees_with_python(run, function):
    agrees(run, function)


def test_a_trip_count_is_not_compiled_in():
    stagings = Stagings()

    @tw.jit
    def power(x, n):
        stagings.info("staged")
        y = x
        for _ in range(n):
            y = y + x
        count = 0
        while count < n:
            count += 2
        return y + count

    for n in (3, 50, 100_000):
        np.testing.assert_equal(power(X, n), X * (n + 1) + n + n % 2)
    assert len(stagings) == 1


def test_a_nest_of_short_loops_is_not_unrolled_whole(interpret):
    def nest(x, pick):
        total, weights = 0, iter(range(4096)) if pick == "iterator" else None
        for i in range(16):
            for j in range(6):
                weight = next(weights) if weights else list(range(16))[i] if pick == "list" else i
                x[j, 0] += x[j + 1, 0] * weight % 5
                total += j
        return x * list(range(300))[total] if pick == "size" else x * total

    assert tw.jit(nest).lower(X.copy(), "counter").ir.count("store") < 16 * 6 // 2
    for pick in ("counter", "list", "iterator", "size"):
        np.testing.assert_equal(interpret(nest, X.copy(), pick), nest(X.copy(), pick))


def test_kernels_and_operators_are_helpers(interpret):
    @tw.jit
    def clipped(row, limit):
        if tw.max(row) > limit:
            return tw.ops.softmax(row)
        return row

    def kernel(x, limit):
        for i in tw.grid(x.shape[0]):
            x[i] = clipped(x[i], limit) if limit > 0 else 0

    x = np.array([[9, 9], [1, 2]], np.float32)
    interpret(kernel, x, 2.5)
    assert x.tolist() == [[0.5, 0.5], [1, 2]]


def test_a_ragged_value_leaves_its_loop(run):
    def last_tile(x):
        for part in tw.tiles(x.shape[0], tile=4):
            last = x[part] * 2
        return tw.sum(last, axis=0), last.shape[0]

    np.testing.assert_equal(run(last_tile, X), (X[4:].sum(0) * 2, 3))


def grows(x, n):
    acc = tw.zeros(1, dtype=x.dtype)
    for i in range(n):
        acc = acc + x[i]


def widens(x, n):
    acc = tw.zeros(3, dtype=x.dtype)
    while acc[0] < n:
        acc = acc + 0.5


def differs_by_branch(x, n):
    if x[0, 0] > n:  # noqa: SIM108
        acc = x[0]
    else:
        acc = x[:2, 0]
    return acc


def iterations_ragged(x, n):
    acc = tw.zeros(4, dtype=x.dtype)
    for part in tw.tiles(x.shape[0], tile=4):
        acc = x[part, 0] + tw.sum(acc)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (grows, r"shape.*acc = tw.zeros\(1.*acc = acc \+ x\[i\]"),
        (widens, r"dtype.*acc = tw.zeros\(3.*acc = acc \+ 0.5"),
        (differs_by_branch, r"shape.*acc = x\[0\].*acc = x\[:2, 0\]"),
        (iterations_ragged, r"shape.*acc = tw.zeros\(4.*acc = x\[part, 0\]"),
    ],
)
def test_a_carried_value_that_changes_shows_both_lines(interpret, mistake, words):
    with pytest.raises(tw.Error, match=f"(?s)`acc` changes its {words}"):
        interpret(mistake, X, 5)


def appends(x, n):
    rows = []
    for i in range(x[0, 0]):
        rows.append(x[i])


def indexes_a_list(x, n):
    for i in range(x[0, 0]):
        x[i] = [1, 2, 3][i]


def advances_an_iterator(x, n):
    weights = iter([1, 2, 3])
    for i in range(x[0, 0]):
        x[i] = next(weights)


def writes_through_a_choice(x, n):
    row = x[0] if x[0, 0] > n else x[1]
    row[0] = 1


def reads_a_stale_choice(x, n):
    row = x[0] if x[0, 0] > n else x[1]
    x[...] = 0
    return row


def never_assigns(x, n):
    for i in range(x.shape[0]):
        if x[i, 0] > 100:
            found = i
    return found


def asserts(x, n):
    for i in range(n):
        assert x[i, 0] > 0, f"{{row}} {i} has {x[i, 0]}"


def raises(x, n):
    for i in range(n):
        if x[i, 0] < 0:
            raise ValueError("negative")


def catches(x, n):
    try:
        if x[0, 0] > n:
            raise ValueError
    except ValueError:
        x[0] = 0


def smuggles(x, n):
    box = functools.partial(print)
    if x[0, 0] > n:
        box.value = x + 1
    return box.value


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (appends, "adds to or removes from a list"),
        (indexes_a_list, r"only at run time.*\[1, 2, 3\]\[i\]"),
        (advances_an_iterator, "an iterator"),
        (writes_through_a_choice, r"row\[0\] = 1.*copy=True"),
        (reads_a_stale_choice, r"x\[...\] = 0.*copy=True"),
        (never_assigns, "`found` is read before it has been assigned.*return found"),
        (asserts, "AssertionError: {row} 2 has -2.*assert x"),
        (raises, "ValueError: negative.*raise ValueError"),
        (catches, "cannot be caught"),
        (smuggles, "outside the run-time loop or branch"),
    ],
)
def test_what_cannot_work_is_an_error(interpret, mistake, words):
    with pytest.raises(tw.Error, match=f"(?s){words}"):
        interpret(mistake, X.copy(), 5)


def test_checks_that_pass_change_nothing(run):
    def checked(x):
        assert x[0, 0] == 3
        y = x + 1
        if tw.any(x > 100):
            raise ValueError("too large")
        return y * 2

    np.testing.assert_equal(run(checked, X), (X + 1) * 2)


def test_a_function_without_source(interpret):
    namespace = {"tw": tw}
    exec("def plain(x):\n for i in range(x.shape[0]):\n  x = x + i\n return x", namespace)
    exec("def tiled(x):\n for i in tw.grid(x.shape[0]):\n  x[i] = 0", namespace)
    np.testing.assert_equal(interpret(namespace["plain"], X), X + 21)
    with pytest.raises(tw.StagingError, match="needs the source of `tiled`"):
        interpret(namespace["tiled"], X.copy())


def test_a_file_that_was_edited_is_not_trusted(interpret, tmp_path):
    text = "def f(x):\n    if x[0, 0] > 0:\n        x[0] = 1\n"
    (path := tmp_path / "edited.py").write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("= 1", "= 2"))
    with pytest.raises(tw.StagingError, match="has changed"):
        interpret(module.f, X.copy())


def test_a_command_line_is_source_too(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_INTERPRET", "1")
    text = "import sys; sys.modules['torch'] = None  # it would only slow the test down\n"
    text += "import numpy, tilewright as tw\nprint(tw.jit(lambda x: x if x[0] else -x)(numpy.arange(2)))"
    assert subprocess.check_output([sys.executable, "-c", text], text=True) == "[ 0 -1]\n"


def test_a_constructor_and_a_property_can_branch_at_run_time(run):
    class Magnitude:
        def __init__(self, x):
            if tw.sum(x) > 0:
                self.x = x
            else:
                self.x = -x

        @property
        def boosted(self):
            if tw.sum(self.x) > 2:
                return self.x * 2
            return self.x

    for given, expected in ((1.0, 2.0), (-1.0, 2.0), (-0.25, 0.25)):
        np.testing.assert_array_equal(run(lambda x: Magnitude(x).boosted, np.full(3, given)), expected)

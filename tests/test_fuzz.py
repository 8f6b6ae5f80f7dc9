"""Mutated graphs and strategies are read, or get a clean error. The long profile tries far more."""

import re
from pathlib import Path

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from anfopt import ops  # noqa: F401
from anfopt.errors import StrategyError
from anfopt.ir import ParseError, Record, parse, to_text, verify, weight_names
from anfopt.strategy.file import dump_strategy, load_strategy
from anfopt.testing import graphs

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests/formats/samples"
TEXTS = [(SAMPLES / name).read_text() for name in ("version1.anf", "source.anf")]
STRATEGIES = [
    *(path.read_text() for path in sorted(ROOT.glob("configs/*.yaml"))),
    *((SAMPLES / name).read_text() for name in ("strategy.yaml", "plan.yaml")),
    "nodes:\n  a: &cut {axis: H, ratio: [1, 2]}\n  ? b\n  : {<<: *cut, devices: 'cuda:1'}\n",
]

TOKEN = re.compile(r'"[^"\n]*"|-?\d+|[%@$]?[\w.]+|\s+|.')
NUMBERS = [*map(str, (*range(-3, 6), 64, 1 << 31, 1 << 62, -1 << 63, 1 << 64)), "9" * 5000, "1e999"]
ODD = [
    *"(){}[],:=~#'\"\\*&!|>?-%@$ \t\n\r\0\x85\ufeff\u2028\ud800\u00b2\u0663",
    *("none", "true", "nan", '""', "()", "(1,)", "f32[]", "f32[*]", "i64[?]", "bool[0]"),
    *(r'"\ud800"', r'"\UFFFFFFFF"', r'"\x"'),
    *("---\n", "...\n", "<<: ", "&a ", "*a", "!!int ", "!<%ff> ", "%YAML 1.1\n", "%TAG ! %\n"),
]


def mutated(text, words, random):
    """Most edits swap a token for one of its kind, and so get past the tokenizer."""
    tokens = TOKEN.findall(text)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at, other = (random.randrange(len(tokens)) for _ in range(2))
        solid = [i for i, token in enumerate(tokens) if token[-1:].isalnum() or '"' in token]
        edit = random.randrange(10)
        if edit < 6 and solid:
            kind = tokens[at := random.choice(solid)][0]
            same = [w for w in (*tokens, *words) if w[:1] == kind or (w[:1] + kind).isalpha()]
            numeric = kind in "-0123456789"
            tokens[at] = random.choice(ODD if not edit else NUMBERS if numeric else same)
        elif edit < 8:
            tokens[at : at + random.randrange(2)] = [random.choice((*ODD, *NUMBERS))]
        elif edit == 8:
            tokens[at : at + random.randrange(1, 5)] = [""]
        else:
            tokens[at:at] = tokens[other : other + random.randrange(1, 9)]
    return "".join(tokens)


def check_text(text):
    try:
        graph = parse(text)
    except ParseError as error:
        assert re.fullmatch(r"line \d+, column \d+: .+", str(error), re.DOTALL)
        return False
    verify(graph)
    assert to_text(parse(to_text(graph), weight_names(graph))) == to_text(graph)
    return True


def check_strategy(data, path):
    path.write_bytes(data)
    try:
        strategy = load_strategy(path)
    except StrategyError as error:
        assert str(error).startswith(f"{path}:")
        return False
    path.write_text(dump_strategy(strategy), encoding="utf-8")
    assert load_strategy(path) == strategy
    return True


@given(graphs(max_layers=3), st.randoms(use_true_random=True))
def test_the_text_parser(graph, random):
    for text in [to_text(graph)] * 20 + TEXTS * 3:
        text = mutated(text, sorted(Record.registry), random)
        note(ascii(text))
        check_text(text)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "s.yaml"


@given(st.randoms(use_true_random=True))
def test_the_strategy_reader(path, random):
    words = TOKEN.findall("".join(STRATEGIES))
    for text in STRATEGIES * 3:
        encoding = random.choice(("utf-8",) * 9 + ("utf-16",))
        data = mutated(re.sub("#.*", "", text), words, random).encode(encoding, "surrogatepass")
        note(repr(data))
        check_strategy(data, path)


@pytest.mark.parametrize(
    "text", ['"\\UFFFFFFFF"', '"\\U00110000"', f"%YAML 1.{'9' * 5000}"], ids=len
)
def test_what_the_yaml_scanner_does_not_check(path, text):
    assert not check_strategy(text.encode(), path)

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from anfopt.errors import StrategyError
from anfopt.strategy import file as strategy_file
from anfopt.strategy.file import dump_strategy, load_strategy
from anfopt.strategy.model import CONV_TYPES, RegionStrategy, SplitStrategy, Strategy

CONFIGS = Path(__file__).parents[2] / "configs"
SCHEMA = json.loads((CONFIGS / "strategy.schema.json").read_text())
TEXT = """\
version: 1
devices: [cpu]
ops:
  Conv2D: {axis: H, parts: 2}  # größe
  DepthwiseConv2D: {axis: COUT, ratio: [1, 3], devices: [cpu, "cuda:0"]}
nodes:
  0.1: {tile: {W: 8, CIN: 4}}
  0.10: none
  no: none
regions:
  - {from: "layer1.*", to: [1.10, b], axis: H, parts: 3}
  - {from: 007, tile: {H: 64, W: 512}, halo: keep, devices: cuda:1}
  - {}
  - {barriers: recompute, keep: [a, "b.*"], host: c, sweeps: {a: {H: 4, W: 8}, 1.10: none}}
"""
WANT = Strategy(
    ("cpu",),
    {
        "Conv2D": SplitStrategy("H", (1, 1)),
        "DepthwiseConv2D": SplitStrategy("COUT", (1, 3), ("cpu", "cuda:0")),
    },
    {"0.1": SplitStrategy("W", (), tile=(("W", 8), ("CIN", 4))), "0.10": None, "no": None},
    (
        RegionStrategy(("layer1.*",), ("1.10", "b"), "H", (1, 1, 1)),
        RegionStrategy(("007",), tile={"H": 64, "W": 512}, halo="keep", devices=("cuda:1",)),
        RegionStrategy(),
        RegionStrategy(
            barriers="recompute",
            keep=("a", "b.*"),
            host=("c",),
            sweeps={"a": {"H": 4, "W": 8}, "1.10": {}},
        ),
    ),
)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "s.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return load_strategy(tmp_path / "s.yaml")

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(read, encoding, newline):
    strategy = read(TEXT.replace("\n", newline).encode(encoding))
    assert strategy == WANT
    assert strategy.place_of("0.10").endswith("s.yaml:8")


def test_letter_case_is_ignored_except_in_node_names(read):
    text = TEXT
    for word in ("axis", "H", "Conv2D", "cuda", "none", "keep", "version", "COUT"):
        text = text.replace(word, word.swapcase())
    assert read(text) == WANT
    assert list(read("nodes: {A: None, a: ~}").nodes) == ["A", "a"]


def test_dump_round_trips(read):
    text = dump_strategy(WANT)
    assert read(text) == load_strategy(yaml.safe_load(text)) == WANT
    assert load_strategy(WANT) is WANT
    jsonschema.validate(yaml.safe_load(text), SCHEMA)


def test_anchors_merges_and_empty_sections(read):
    text = "ops:\n Conv1D: &a {axis: W, parts: 2}\n Conv2D: *a\n Conv3D: {<<: *a, parts: 3}\nnodes:"
    assert [entry.ratio for entry in read(text).ops.values()] == [(1, 1), (1, 1), (1, 1, 1)]


def entry(text):
    return f"version: 1\nops:\n  Conv2D: {text}\n"


INVALID = [
    ("version: 1\nregion: []", r":2: unknown key 'region'.*did you mean 'regions'"),
    ("ops:\n  Conv2: none", r":2: unknown operator type 'Conv2'.*did you mean 'Conv2D'"),
    (entry("{axis: H, part: 2}"), r":3: unknown key 'part'.*did you mean 'parts'"),
    (entry("{axis:H, parts: 2}"), "space after the colon"),
    (entry("{axis: CINN, parts: 2}"), "did you mean 'CIN'"),
    *[
        (entry(f"{{axis: H, ratio: [1, {share}]}}"), ":3: .*positive whole number")
        for share in ("0", "-1", "true", "1.5", "[1]", "null")
    ],
    (entry("{axis: H, ratio: []}"), "must be a list"),
    (entry("{axis: H, ratio: 3}"), "must be a list"),
    (entry("{axis: H, parts: 0}"), "positive whole number"),
    (entry("{axis: H, parts: 1000000000}"), "at most 65536"),
    (entry("{axis: H, parts: 2, ratio: [1, 1]}"), "give one of"),
    (entry("{axis: H}"), "give `axis` with"),
    (entry("{parts: 2}"), "needs an `axis`"),
    (entry("{axis: H, tile: {H: 2}}"), "remove `axis`"),
    (entry("{axis: H, parts: 2, devices: [gpu0]}"), ":3: unknown device.*'cuda:0'"),
    (entry("2"), "expected `none` or a split"),
    ("devices: []", "found an empty list"),
    ("regions:\n- {kernels: libary}", ":2: unknown kernels 'libary'.*did you mean 'library'"),
    ("regions:\n- {axis: CIN}", "unknown axis 'CIN'"),
    ("regions:\n- {barriers: park}", "unknown barriers 'park'"),
    ("regions:\n- {keep: []}", "expected a node name"),
    ("regions:\n- {sweeps: [a]}", "each with a tile"),
    ("regions:\n- {sweeps: {a: {CIN: 2}}}", "unknown axis 'CIN'"),
    ("regions:\n- {sweeps: {a: 4}}", "expected a tile"),
    ("regions:\n- {tile: {}}", "expected a tile"),
    ("regions:\n- {parts: 2}", "needs an `axis`"),
    ("regions:\n- {from: []}", "expected a node name"),
    ("regions:\n  from: a", "start each region with"),
    ("novelty: 1\nversion: 2", "version 2; anfopt reads version 1"),
    ("- a", "expected a strategy"),
]


@pytest.mark.parametrize(("text", "message"), INVALID)
def test_reader_and_schema_refuse_alike(read, text, message):
    with pytest.raises(StrategyError, match=message):
        read(text)
    with pytest.raises(StrategyError):
        load_strategy(yaml.safe_load(text))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


def runaway_aliases():
    levels = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, 12)]
    return "\n".join(["a0: &a0 x", *levels])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("nodes:\n a: none\n 'a': none", r":3: duplicate key 'a', first given at .*:2"),
        ("ops:\n Conv2D: none\n conv2d: none", ":3: duplicate key"),
        (entry(""), ":3: .*found nothing"),
        (entry("{axis: H, parts: %s}" % ("9" * 5000)), "at most 65536"),
        ("nodes:\n *.conv: none", ":2: bad YAML.*in quotes"),
        ("ops:\n\tConv2D: none", ":2: bad YAML.*not tabs"),
        ("version:\N{NO-BREAK SPACE}1\nops:", ":2: bad YAML.*no-break spaces"),
        ("ops: {Conv2D: none", "bad YAML"),
        ("version: 1\n---\nversion: 1", "single document"),
        ("ops: !!python/name:print ''", "plain data"),
        ("# nothing", "is empty"),
        (b"PK\x03\x04\xff\x00", "not UTF-8"),
        (runaway_aliases(), "expands to more than"),
        ("regions: [&a {axis: H, parts: 60000}, *a, *a, *a, *a]", "expands to more than"),
        ("ops: &a {<<: *a}", "levels deep"),
        ("[" * 100_000, "levels deep"),
        ("#" * (2 << 20), "at most 1 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files(read, data, message):
    with pytest.raises(StrategyError, match=rf"s\.yaml.*{message}"):
        read(data)


def test_bad_sources(tmp_path):
    cycle = {}
    cycle["ops"] = cycle
    for source, message in [
        (tmp_path / "absent.yaml", "cannot read"),
        (tmp_path, "cannot read"),
        (cycle, "levels deep"),
        ({"nodes": {0.10: None}}, "must be a string"),
        (Strategy(ops={"Conv2D": SplitStrategy("H", (0, 1))}), r"\['Conv2D'\].*positive"),
    ]:
        with pytest.raises(StrategyError, match=message):
            load_strategy(source)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_examples_suit_reader_and_schema(path):
    data = yaml.safe_load(path.read_text())
    jsonschema.validate(data, SCHEMA)
    assert load_strategy(path) == load_strategy(data) != Strategy()


def test_schema_and_reader_know_the_same_keys():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    for schema, readers in [
        (SCHEMA, strategy_file._FILE_KEYS),
        (SCHEMA["$defs"]["split"], strategy_file._SPLIT_KEYS),
        (SCHEMA["$defs"]["region"], strategy_file._REGION_KEYS),
    ]:
        assert set(schema["properties"]) == set(readers)
    assert tuple(SCHEMA["properties"]["ops"]["propertyNames"]["enum"]) == CONV_TYPES

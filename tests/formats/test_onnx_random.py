"""Random graphs, whole and split, give the same answer in ONNX Runtime and when read back."""

import tempfile
from pathlib import Path

import onnx
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import anfopt
from anfopt import formats
from anfopt.formats.onnx import header
from anfopt.ir import to_text
from anfopt.testing import assert_equivalent, graphs, strategies

quick = settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
DTYPES = (torch.float32, torch.float32, torch.float16)
LACKING = (torch.float64, torch.bfloat16)
OPSETS = st.sampled_from((20, 11, 13, 18, 23))


def runnable(**options):
    """ONNX Runtime has few kernels for float64 and bfloat16, which casts can bring in."""

    def suits(graph):
        return all(getattr(n.abstract, "dtype", DTYPES[0]) not in LACKING for n in graph.cnodes())

    return graphs(dtypes=DTYPES, **options).filter(suits)


def at_opset(graph, opset):
    model = onnx.ModelProto(ir_version=10, opset_import=[onnx.helper.make_opsetid("", opset)])
    copy = graph.clone()
    copy.attrs[header.KEY] = header.header_of(model)
    return copy


def check(source, graph, opset, *, save_plain):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.onnx")
        anfopt.save(at_opset(graph, opset), path)
        onnx.checker.check_model(path, full_check=True)
        run = formats.source_runner(path)
        assert_equivalent(source, lambda *inputs: run(inputs))
        back = anfopt.load(path)
        del back.attrs[header.KEY]
        assert to_text(back) == to_text(graph)
        model = onnx.load(path)
        del model.metadata_props[:]
        onnx.save(model, path)
        plain = anfopt.load(path)
        assert_equivalent(source, anfopt.to_module(plain))
        if save_plain:
            anfopt.save(plain, path)
            again = formats.source_runner(path)
            assert_equivalent(source, lambda *inputs: again(inputs))
            assert len(onnx.load(path).graph.node) <= len(model.graph.node) + len(
                model.graph.output
            )


@quick
@given(runnable(), OPSETS)
def test_graphs_round_trip(graph, opset):
    check(graph, graph, opset, save_plain=True)


@pytest.mark.parametrize("entries", [{"regions": False}, {"ops": False, "nodes": False}])
@quick
@given(data=st.data())
def test_split_and_streamed_graphs_round_trip(entries, data):
    graph = data.draw(runnable(tall=True))
    split = anfopt.optimize(graph, strategy=data.draw(strategies(graph, **entries))).graph
    check(graph, split, data.draw(OPSETS), save_plain=False)

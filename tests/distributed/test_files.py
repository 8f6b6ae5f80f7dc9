"""Ranks read their own windows of a source, and write their own chunks of a sink."""

import functools
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import anfopt
from anfopt.data import create_sink, join_sink, open_source
from anfopt.distributed.agreement import agreeing
from anfopt.distributed.files import RankStreamer, shared_sink

SHAPE, CHUNKS = (1, 3, 700, 300), (1, 3, 64, 128)


def model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 7, padding=3), nn.GroupNorm(2, 8), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 3, padding=1)).eval()


def noting(boxes, call):
    return lambda box, *args: (boxes.append(box), call(box, *args))[1]


def run(source, targets, strategy):
    """The rows that this rank has read, and the boxes that it has written."""
    graph, target = anfopt.from_torch(model(), (torch.zeros(SHAPE),)), targets[dist.get_rank()]
    layout, reads, writes = (target, SHAPE, "f4", "NCYX", None, CHUNKS), [], []
    with ExitStack() as undo, open_source(source) as opened:
        makers = (functools.partial(make, *layout) for make in (create_sink, join_sink))
        sinks = {0: sink} if (sink := shared_sink(target, *makers, undo)) else {}
        opened._read = noting(reads, opened._read)
        if sink:
            sink._write = noting(writes, sink._write)
        budget = None if strategy else "25MiB"
        RankStreamer(graph, max_memory=budget, strategy=strategy).run([opened], sinks)
        for is_first in (False, True):
            with agreeing():
                if sink and is_first == (dist.get_rank() == 0):
                    sink.commit()
    rows = [box[2] for box in reads[1:]]  # the first is the sample that the ranks compare
    return range(min(r.start for r in rows), max(r.stop for r in rows)), writes


@pytest.mark.parametrize(
    ("names", "strategy", "is_shared"),
    [
        (["y.zarr"] * 2, None, True),
        (["y.tif"] * 2, None, False),
        (["y.zarr", "another host/y.zarr"], None, False),
        (["y.zarr"] * 2, {"regions": [{"axis": "H", "ratio": [3, 2]}]}, False),
    ],
    ids=["zarr", "tiff", "no common disk", "shares that cut chunks"],
)
def test_no_chunk_is_shared(ranks, tmp_path, names, strategy, is_shared):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    with create_sink(tmp_path / "x.zarr", SHAPE, x.dtype, chunks=CHUNKS) as sink:
        sink.write((), x)
    targets = [tmp_path / name for name in names]
    (top, first), (bottom, second) = ranks(2).run(run, tmp_path / "x.zarr", targets, strategy)
    with open_source(targets[0]) as result, torch.no_grad():
        got, want = result.read(), model()(torch.from_numpy(x)).numpy()
    got = got if got.ndim == 4 else np.moveaxis(got, -1, 0)[None]
    assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()
    times = np.zeros(SHAPE, int)
    for box in (*first, *second):
        times[box] += 1
    assert (times == 1).all()
    assert first and bool(second) == is_shared
    assert top.stop <= 512 and bottom.start >= 256
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.zarr", names[0]]

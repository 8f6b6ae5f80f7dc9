"""Norms, reductions, geometry and attention are recognized in both spellings, and then stream."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import anfopt
from anfopt import formats
from anfopt.check.compare import compare_outputs
from anfopt.ops import Attention, Foreign, GroupNorm, Loop, MatMul, Pad, Softmax, evaluate

generator = torch.Generator().manual_seed(0)
X = torch.randn(2, 4, 12, 8, generator=generator) + torch.linspace(-1, 1, 12)[:, None]
W, B = torch.randn(4, 4, generator=generator), torch.randn(4, generator=generator)
MASK = torch.rand(96, 96, generator=generator) > 0.3


class AfterConv(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.function = nn.Conv2d(4, 4, 3, padding=1), function
        self.eval().requires_grad_(False)

    def forward(self, x):
        return tuple(self.function(self.conv(x)))


def attend(x, **options):
    tokens = x.flatten(2).mT.unsqueeze(1)
    return F.scaled_dot_product_attention(tokens, tokens * 0.5, tokens.tanh(), **options)


CASES = {
    "norms": lambda x: [
        F.group_norm(x, 2, B, B + 1),
        F.group_norm(x, 1),
        F.instance_norm(x, weight=B, bias=B + 1),
        F.instance_norm(x),
        F.instance_norm(x, B, B.abs(), use_input_stats=False),
        F.layer_norm(x.movedim(1, 3), (4,), B, B + 1),
        F.layer_norm(x, (12, 8)),
        F.normalize(x),
    ],
    "reductions": lambda x: [
        x.mean((2, 3)),
        x.sum(1, keepdim=True),
        x.gt(0).sum(1, dtype=torch.float64),
        x.amax(-1),
        x.min(),
        *x.max(1),
        x.argmin(1, keepdim=True),
        x.var(1),
        x.std((2, 3), correction=0, keepdim=True),
        *torch.var_mean(x, 1, unbiased=False),
        (x > 0).any(1),
        (x > -1).all(1),
        x.softmax(1),
        x.log_softmax(-1),
    ],
    "adaptive pools": lambda x: [
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (None, 1)),
        F.adaptive_avg_pool2d(x, (4, 2)),
        F.adaptive_max_pool2d(x, (6, 8)),
    ],
    "pads": lambda x: [
        F.pad(x, amounts, mode)
        for mode in ("reflect", "replicate", "circular")
        for amounts in [(1, 2, 3, 1), (0, 0, 0, 2), (1, 1, 0, 0)]
    ],
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=1.3),
        F.interpolate(x, (17, 5), mode="nearest-exact"),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, (30, 13), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=0.7, mode="bicubic"),
        F.interpolate(x[..., 0], scale_factor=2.5, mode="linear"),
        F.interpolate(x.unsqueeze(2), scale_factor=2, mode="trilinear"),
    ],
    "moves": lambda x: [
        F.pixel_unshuffle(x, 2),
        x.flip(1, 3),
        x.roll((1, -3), (1, 3)),
        torch.stack([x, x.relu()], 2),
        x.repeat_interleave(2, 2).relu(),
        x[:, :1].repeat(1, 3, 1, 1),
        x[:, :1].expand(-1, 3, -1, -1).relu(),
        torch.where(x > 0, x, torch.full_like(x, 2.5)),
        F.glu(x, 1),
    ],
    "products": lambda x: [
        F.linear(x.movedim(1, 3), W, B),
        x.movedim(1, 3) @ W,
        x @ x.mT,
        torch.baddbmm(x[0, :, :1, :1], x[0], x[1].mT, beta=0.5, alpha=2),
        torch.einsum("bchw,dc->bdhw", x, W),
    ],
    "attention": lambda x: [
        attend(x),
        attend(x, attn_mask=MASK, scale=0.2),
        attend(x, is_causal=True),
    ],
}


def loaded(function, decompose, tmp_path, x=X, **options):
    module = AfterConv(function)
    program = torch.export.export(module, (x,), **options)
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "m.pt2")
    return module, formats.load(tmp_path / "m.pt2")


def assert_same(got, want):
    assert [c for c in compare_outputs(list(got), list(want)) if not c.ok] == []


def streamed(graph, rows):
    return anfopt.optimize(graph, strategy={"version": 1, "regions": [{"tile": {"H": rows}}]}).graph


@pytest.mark.parametrize("decompose", [False, True], ids=["plain", "decomposed"])
@pytest.mark.parametrize("case", CASES)
def test_nothing_stays_foreign_and_the_answer_is_the_same(case, decompose, tmp_path):
    module, graph = loaded(CASES[case], decompose, tmp_path)
    assert [n.type_name for n in graph.cnodes() if isinstance(n.callee, Foreign)] == []
    want = module(X)
    assert_same(evaluate(graph, [X]), want)
    split = streamed(graph, 3)
    assert any(isinstance(node.callee, Loop) for node in split.cnodes())
    assert_same(anfopt.to_module(split)(X), want)
    formats.save(split, tmp_path / "split.pt2")
    assert_same(formats.source_runner(tmp_path / "split.pt2")([X]), want)


@pytest.mark.parametrize("decompose", [False, True], ids=["plain", "decomposed"])
def test_attention_never_holds_all_scores(decompose, tmp_path):
    _, graph = loaded(lambda x: [attend(x)], decompose, tmp_path)
    nodes = [node for each in streamed(graph, 2).graphs() for node in each.cnodes()]
    scoring = [node for node in nodes if isinstance(node.callee, Attention | MatMul | Softmax)]
    assert max(node.tensor.sizes[-2] for node in scoring) <= 24
    assert all(getattr(node.abstract, "numel", 0) < 96 * 96 for node in nodes)


def test_decomposed_spellings_become_one_operator(tmp_path):
    def function(x):
        pads = [F.pad(x, (1, 2, 3, 1), mode) for mode in ("reflect", "replicate", "circular")]
        return [F.instance_norm(x), *pads]

    _, graph = loaded(function, True, tmp_path, X[:1])
    assert [node.callee for node in graph.output.args] == [
        GroupNorm(4),
        *(Pad(((3, 1), (1, 2)), mode=mode) for mode in ("reflect", "replicate", "circular")),
    ]


def test_lookalikes_keep_their_meaning(tmp_path):
    def function(x):
        half_wrapped = torch.slice_scatter(F.pad(x, (1, 1)), x, 3, 1, 9)
        half_wrapped = torch.slice_scatter(half_wrapped, half_wrapped[..., 8:9], 3, 0, 1)
        return [
            half_wrapped,
            x[:, :, torch.tensor([1, 0, 0, 5])],
            x[:, :, torch.tensor([0, 2]), torch.tensor([1, 3])],
            F.interpolate(x, scale_factor=1.05, mode="bilinear"),
            F.interpolate(x, scale_factor=2.05),
            F.adaptive_avg_pool2d(x, 5),
            F.batch_norm(x, None, None, training=True),
            x.repeat(1, 1, 2, 1),
            x.argmax(),
            x.norm(1, 1),
        ]

    module, graph = loaded(function, False, tmp_path)
    assert_same(evaluate(graph, [X]), module(X))


def test_dynamic_extents_survive_saving(tmp_path):
    def function(x):
        pads = [F.pad(x, (1, 1, 2, 1), mode) for mode in ("reflect", "circular")]
        resized = F.interpolate(x, scale_factor=2, mode="bilinear")
        return [*pads, resized, F.group_norm(x, 2), x.softmax(2), x.mean(2), x @ x.mT, attend(x)]

    dynamic = ({2: Dim.DYNAMIC},)
    module, graph = loaded(function, False, tmp_path, dynamic_shapes=dynamic)
    formats.save(graph, tmp_path / "again.pt2")
    x = X[:, :, :9]
    assert_same(formats.source_runner(tmp_path / "again.pt2")([x]), module(x))


@pytest.mark.parametrize("name", ["GroupNorm", "Linear"])
def test_a_saved_program_makes_dense_what_the_lowering_does(name, tmp_path):
    """Their kernels round differently on other layouts: GroupNorm's loses the variance."""

    def function(y):
        if name == "Linear":
            return [F.linear(y.movedim(1, 3).half(), W.half(), B.half())]
        return [F.group_norm(y + 300, 2, B, B)]

    x = X.contiguous(memory_format=torch.channels_last) if name == "GroupNorm" else X
    graph = anfopt.from_torch(AfterConv(function), (X,))
    anfopt.save(graph, tmp_path / "m.pt2")
    (got,), (want,) = formats.source_runner(tmp_path / "m.pt2")([x]), evaluate(graph, [x])
    assert torch.equal(got, want)

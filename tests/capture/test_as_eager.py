"""Whatever a call reads and writes is as in eager torch."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt

pytestmark = pytest.mark.usefixtures("no_grad")


class Model(nn.Module):
    """Two convolutions, some state, and `function` as its forward."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.function, self.act, self.calls = function, torch.relu, 0
        self.config, self.table = types.SimpleNamespace(scale=1), {"shift": 0.0}
        self.tail = torch.zeros(1, 4, 2, 8)
        self.register_buffer("stored", torch.zeros(1, 4, 2, 8))
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def image():
    return torch.randn(1, 4, 8, 8)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.fixture
def as_eager(compiled, planned):
    """Runs `script(call, model)` on a plain model and on a compiled one, and compares."""

    def check(function, script):
        model = Model(function)
        twin = copy.deepcopy(model)
        torch.manual_seed(1)
        want = script(twin, twin)
        torch.manual_seed(1)
        close(script(compiled(model), model), want)
        close(model.state_dict(), twin.state_dict())
        assert planned

    return check


def thrice(call, model):
    return [call(image()) for _ in range(3)]


def test_a_write_to_a_list_argument(as_eager):
    def forward(self, x, cache):
        y = self.a(x) if cache[0] is None else self.a(x) + cache[0]
        cache[0] = y
        return self.b(y)

    def script(call, model):
        cache = [None]
        return [call(image(), cache) for _ in range(3)], cache

    as_eager(forward, script)


def in_attribute(self, x):
    x = torch.cat([self.tail, x], 2)
    self.tail, self.calls = x[:, :, -2:], self.calls + 1
    return self.a(x)


def in_buffer(self, x):
    x = torch.cat([self.stored, x], 2)
    self.stored.copy_(x[:, :, -2:])
    return self.a(x)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("forward", [in_attribute, in_buffer])
def test_state_between_calls_needs_one_plan_and_one_packing(
    as_eager, planned, monkeypatch, forward, grad
):
    from anfopt.capture import plans

    built, build = [], plans._Plan.bind
    monkeypatch.setattr(plans._Plan, "bind", lambda *args: built.append(1) or build(*args))
    with torch.set_grad_enabled(grad):
        as_eager(forward, lambda call, model: (thrice(call, model), model.tail, model.calls))
    assert len(planned) == len(built) == 1


def test_a_cache_on_the_module_holds_real_values(as_eager):
    def forward(self, x):
        if x.shape not in self.table:
            self.table[x.shape] = torch.linspace(0, 1, x.shape[-1])
        return self.a(x + self.table[x.shape])

    as_eager(forward, lambda call, model: (thrice(call, model), model(image()), model.table))


def test_hooks_fire_on_every_call_also_if_added_later(as_eager):
    def script(call, model):
        seen, results = {}, [call(image())]
        for register in (model.a.register_forward_hook, model.register_forward_hook):
            handle = register(lambda module, args, y: seen.update(last=y))
            results += [(call(image()), seen.pop("last")) for _ in range(2)]
            handle.remove()
        model.b.register_forward_pre_hook(lambda module, args: args[0] * 2)
        return results, call(image()), seen

    as_eager(lambda self, x: self.b(self.a(x).relu()) + 1, script)


def test_attributes_and_methods_are_read_on_every_call(as_eager):
    def script(call, model):
        changes = [
            lambda: None,
            lambda: setattr(model, "act", torch.tanh),
            lambda: setattr(model.config, "scale", 2),
            lambda: model.table.update(shift=0.5),
            lambda: setattr(model.a, "forward", torch.sin),
            lambda: setattr(model, "b", nn.Tanh().eval()),
        ]
        return [(change(), call(image())) for change in changes]

    def forward(self, x):
        return self.b(self.act(self.a(x))) * self.config.scale + self.table["shift"]

    as_eager(forward, script)


def test_methods_of_classes_and_hooks_of_all_modules_are_read_on_every_call(as_eager, monkeypatch):
    def script(call, model):
        first = call(image())
        with monkeypatch.context() as patch:
            patch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, *weights: x.sin())
            second = call(image())
        with nn.modules.module.register_module_forward_pre_hook(double_for_convolutions):
            return first, second, call(image())

    def double_for_convolutions(module, args):
        return 2 * args[0] if isinstance(module, nn.Conv2d) else None

    as_eager(lambda self, x: self.a(x), script)


def test_data_may_be_read_assigned_and_written(as_eager):
    def forward(self, x):
        self.a.weight.data = 2 * self.b.weight
        self.b.bias.data.add_(1)
        return self.b(self.a(x)) + self.b.weight.data.sum()

    def script(call, model):
        first = call(image())
        model.b.weight.mul_(3)
        return first, thrice(call, model)

    as_eager(forward, script)


def test_arguments_that_share_memory(as_eager):
    def script(call, model):
        x, z = image(), torch.randn(1, 4, 9, 8)
        return call(x, x), x, call(z[:, :, 1:], z[:, :, :-1]), z, call(image(), image())

    as_eager(lambda self, x, y: self.a(x.mul_(2)) + y, script)


def test_outputs_share_memory_just_where_they_do_in_eager(as_eager):
    def forward(self, x):
        y = self.a(x)
        return torch.cat([x, 2 * x], 1)[:, :4], x[:, 1:], y, y[:, :, 2:], y + 0, self.a.bias + 0

    def script(call, model):
        x = image()
        outputs = call(x)
        for number, output in enumerate(outputs):
            output.add_(number + 1)
        return outputs, x, call(x)

    as_eager(forward, script)


def test_outputs_have_the_layout_of_eager(as_eager):
    def script(call, model):
        outputs = call(image().contiguous(memory_format=torch.channels_last))
        return outputs, [y.stride() for y in outputs]

    as_eager(lambda self, x: (self.a(x), self.b(x).contiguous().transpose(1, 2)), script)


def test_random_numbers_and_branches_on_data(as_eager):
    def forward(self, x):
        y = F.dropout(self.a(x + torch.randn_like(x)), 0.5, True)
        return self.b(y) if y[0, 0, 0, 0] > 0 else y * y.max().item()

    as_eager(forward, lambda call, model: [call(image()) for _ in range(4)])


def test_a_random_draw_that_is_not_used_still_moves_the_generator(as_eager):
    def forward(self, x):
        torch.randn(5).exp()
        return self.a(x + torch.randn_like(x))

    as_eager(forward, thrice)


class Labelled(torch.Tensor):
    """Its results keep its label."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, Labelled):
            result.label = next(x.label for x in args if isinstance(x, Labelled))
        return result


def test_a_tensor_subclass_keeps_its_type_and_metadata(compiled, planned):
    model, x = Model(lambda self, x: self.b(self.a(x).relu())), image().as_subclass(Labelled)
    x.label = "liver"
    y = compiled(model)(x)
    assert type(y) is Labelled and y.label == "liver" and len(planned) == 1
    close(y.as_subclass(torch.Tensor), model(x.as_subclass(torch.Tensor)))


@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs TorchScript")
def test_a_subclass_that_dynamo_cannot_follow_is_still_one_plan(planned):
    import monai

    model = Model(lambda self, x: {"mask": self.b(self.a(x).relu())})
    fast = anfopt.compile(model, max_memory="1MiB")
    for spacing in (2.0, 3.0):
        x = monai.data.MetaTensor(image(), torch.eye(4) * spacing, meta={"organ": "liver"})
        got, want = fast(x)["mask"], model(x)["mask"]
        assert type(got) is type(want) and got.meta["organ"] == "liver"
        close((got.as_tensor(), got.affine), (want.as_tensor(), want.affine))
    assert len(planned) == 1


def test_autocast_around_the_call_and_within_it(compiled, planned):
    def forward(self, x):
        y = self.a(F.pad(self.a(x), (1, 1, 1, 1), "reflect"))
        with torch.autocast("cpu", enabled=self.calls):
            return y, self.b(y.float())

    model, x = Model(forward), image()
    fast = compiled(model)
    for outer, model.calls in ((True, False), (False, True), (False, False)):
        with torch.autocast("cpu", enabled=outer):
            for got, want in zip(fast(x), model(x), strict=True):
                assert got.dtype == want.dtype
                assert (got - want).abs().max() <= 2e-2 * want.abs().max()
    assert len(planned) == 3


def test_the_newer_precision_settings(as_eager):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        as_eager(lambda self, x: self.a(x), thrice)
        assert conv.fp32_precision == "ieee"
    finally:
        conv.fp32_precision = before

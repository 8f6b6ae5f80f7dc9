"""A gradient is never dropped silently."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad


@pytest.fixture
def body():
    return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Dropout(0.5)).eval()


def image():
    return torch.randn(1, 3, 8, 8)


def gradients(model, body, x):
    torch.manual_seed(1)
    y = model(model(x).clamp_(0, 1) * 2)
    return y, torch.autograd.grad(y.square().sum(), [x, *body.parameters()])


def test_gradients_follow_the_mode_whenever_it_is_set(compiled, body):
    fast, x = compiled(body), image().requires_grad_()
    for change in (body.eval, body[1].train, body.train, body.eval):
        change()
        torch.testing.assert_close(gradients(fast, body, x), gradients(body, body, x))


def test_a_frozen_model_can_feed_one_that_trains(compiled, body):
    head = nn.Conv2d(3, 1, 1)
    head(compiled(body.requires_grad_(False))(image())).sum().backward()
    assert head.weight.grad is not None


def test_layers_that_have_no_mode_are_not_refused(compiled, body):
    x = image()
    for module in (torch.export.export(body, (x,)).module(), body.append(nn.Tanh())):
        torch.testing.assert_close(compiled(module)(x), module(x))


def test_a_tangent_is_carried_through(compiled, body):
    fast, x = compiled(body), image()
    with torch.no_grad():
        fast(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, image())
            got, want = (forward_ad.unpack_dual(f(dual)).tangent for f in (fast, body))
            torch.testing.assert_close(got, want)

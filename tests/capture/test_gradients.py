"""A gradient is never dropped silently."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from anfopt.errors import InputError


@pytest.fixture
def body():
    return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Dropout(0.5)).eval()


def image():
    return torch.randn(1, 3, 8, 8)


def test_training_mode_is_an_error_whenever_it_is_set(compiled, body):
    fast = compiled(body)
    fast(image())
    body[1].train()
    with pytest.raises(InputError, match=r"layer '1' is training: call \.eval"):
        fast(image())
    with torch.no_grad(), pytest.raises(InputError, match="Sequential is training"):
        compiled(body.train())(image())


def test_an_input_that_needs_a_gradient_is_an_error(compiled, body):
    fast = compiled(body)
    for x in (image().requires_grad_(), nn.Parameter(image()), body(image())):
        with pytest.raises(InputError, match="an input requires them"):
            fast(x)
        with torch.no_grad():
            torch.testing.assert_close(fast(x), body(x))


def test_inference_without_no_grad_works_until_a_backward_pass(compiled, body):
    fast, head, x = compiled(body), nn.Conv2d(3, 1, 1), image()
    y = fast(fast(x).clamp_(0, 1) * 2)
    torch.testing.assert_close(y, body(body(x).clamp_(0, 1) * 2))
    with pytest.raises(InputError, match="a backward pass reached an output"):
        head(y).sum().backward()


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

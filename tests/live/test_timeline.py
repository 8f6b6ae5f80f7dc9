"""Random models, pushed in random chunks, against their offline answers."""

import random

import pytest
import torch

from anfopt.live.saved import recording_through, remainders, saved_step
from anfopt.ops import evaluate

from .chains import CHANNELS, Chain, assert_same, listed, stream_of, streamed, takes


def recording(chain, least):
    length = next(n for n in range(least, 200) if takes(chain, n))
    return torch.randn(1, CHANNELS, length, dtype=chain.dtype)


@pytest.mark.parametrize("seed", [*range(16), 30, 52, 333])
def test_any_chunks_give_the_offline_answer(seed):
    torch.manual_seed(seed)
    chain, dice = Chain(seed, dtype=[torch.float64, torch.float32][seed % 2]), random.Random(seed)
    live = stream_of(chain)
    for least in (1, dice.randint(3, 15), dice.randint(40, 60)):
        x = recording(chain, least)
        assert_same(streamed(live, x, lambda: dice.choice([0, 1, 2, 2, 2, 13])), chain.offline(x))


@pytest.mark.parametrize("seed", range(24, 40))
def test_a_saved_step_gives_the_offline_answer(seed):
    torch.manual_seed(seed)
    chain, dice = Chain(seed), random.Random(seed)
    timeline = stream_of(chain)._plan.timeline
    step = saved_step(timeline, timeline.period * dice.choice([1, 2, 5]), remainders(timeline))
    for least in (1, dice.randint(15, 30)):
        x = recording(chain, least)
        got = recording_through(lambda flat: list(evaluate(step, flat)), step, timeline, [x])
        assert_same(got, chain.offline(x))


def agreed_rows(chain, x, ticks):
    """How many rows of each output are the same however the recording goes on after `ticks`."""
    answers = []
    for more in [*range(9), 30, 30]:
        rest = 1e3 * torch.randn(1, CHANNELS, more, dtype=x.dtype)
        answers += filter(None, [chain.offline(torch.cat([x[..., :ticks], rest], 2))])
    counts = []
    for first, *others in zip(*answers, strict=True):
        rows = min(y.shape[2] for y in (first, *others))
        same = [(y[..., :rows] - first[..., :rows]).abs().amax((0, 1)) < 1e-9 for y in others]
        counts.append(int(torch.stack(same).all(0).cumprod(0).sum()))
    return counts


LINEAR = ["with_conv", "with_pad", "with_crop", "with_skip", "with_shuffle", "with_transposed"]


@pytest.mark.parametrize("seed", range(8))
def test_each_push_gives_every_row_that_is_determined(seed):
    torch.manual_seed(seed)
    chain = Chain(seed, LINEAR)
    live, x = stream_of(chain), torch.randn(1, CHANNELS, 40, dtype=chain.dtype)
    timeline = live._plan.timeline
    rates = [timeline.growing[y].rate for y in timeline.graph.outputs]
    given = [[0] * len(rates)]
    for row in x.split(1, 2):
        new = listed(live.push(row))
        given.append([rows + y.shape[2] for rows, y in zip(given[-1], new, strict=True)])
    for ticks in (21, 22, 23):
        assert given[ticks] == agreed_rows(chain, x, ticks)

    def holds(delay):
        due = ([(n - delay) * rate // 1 for rate in rates] for n in range(len(given)))
        return all(min(map(int.__sub__, a, b)) >= 0 for a, b in zip(given, due, strict=True))

    assert holds(live.delay) and (live.delay == 0 or not holds(live.delay - 1))

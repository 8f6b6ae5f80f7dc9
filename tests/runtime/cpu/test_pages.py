import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import anfopt
from anfopt.runtime.cpu import arena, heap, mappings, pages
from anfopt.support.host import ResidentMeter

SIZES = st.sampled_from([20_000, 50_000, 1 << 20, 2 << 20, 3_000_000, 5 << 20, 9_000_000])


@given(st.lists(st.tuples(SIZES, st.integers(0, 3)), max_size=12))
def test_a_pool_keeps_leases_apart_and_holds_no_more_than_was_leased_at_once(requests):
    pool, held, most = pages.Pool(), {}, 0
    for mark, (size, slot) in enumerate(requests):
        held.pop(slot, None)
        pool.begin_stage()
        held[slot] = mark, pool.lease(size, torch.uint8).fill_(mark)
        most = max(most, sum(pages._rounded(x.nbytes) for _, x in held.values()))
        assert held[slot][1].nbytes == size and pool.nbytes() <= most
    pool.close()
    assert all(x.min() == x.max() == mark for mark, x in held.values())


@pytest.mark.skipif(not pages.IS_LINUX, reason="only Linux moves pages")
@pytest.mark.parametrize("can_move", [True, False])
def test_spare_pages_are_moved_to_where_they_are_needed(can_move):
    pool, refusing = pages.Pool(), mock.patch.object(mappings, "_mremap", return_value=0)
    small = [pool.lease(4 << 20, torch.uint8).fill_(7) for _ in range(3)]
    del small
    pool.begin_stage()
    with contextlib.nullcontext() if can_move else refusing:
        large = pool.lease(12 << 20, torch.uint8)
    assert pool.nbytes() == 12 << 20 and large.min() == large.max() == 7 * can_move
    del large
    pool.begin_stage()
    halves = [pool.lease(6 << 20, torch.uint8).fill_(mark) for mark in (1, 2)]
    assert pool.nbytes() == 12 << 20 and [x.float().mean() for x in halves] == [1, 2]


@pytest.mark.skipif(not pages.IS_LINUX, reason="only Linux keeps pages")
def test_the_pages_of_one_result_come_back_however_many_are_dropped():
    pool, results, size = pages.Pool(), [], 16 << 20
    for mark in range(5):
        results.append(pool.lease(size, torch.uint8).fill_(mark))
        pool.rest(0)
    assert [x.max() for x in results] == list(range(5)) and not pool.nbytes()
    before = heap._resident()
    results.clear()
    assert before - heap._resident() > 3.5 * size and pool.nbytes() == size


@pytest.mark.skipif(not pages.IS_LINUX, reason="only Linux keeps pages")
def test_results_that_replace_each_other_take_turns_on_the_same_pages():
    pool = pages.Pool()
    with mock.patch.object(pages, "Mapping", wraps=pages.Mapping) as made:
        for mark in range(6):
            result = pool.lease(4 << 20, torch.uint8).fill_(mark), pool.rest(0)
    assert made.call_count == 2 and result[0].min() == 5


def blocks_with_gates():
    class Block(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y * y.mean((2, 3), keepdim=True).sigmoid()

    model = nn.Sequential(*(Block(16, 16, 3, padding=1) for _ in range(4)), nn.Conv2d(16, 1, 1))
    return model.eval(), torch.randn(1, 16, 256, 256)


@pytest.mark.parametrize("end", ["dropped", "another module", "not kept"])
def test_a_module_keeps_its_pages_only_for_its_own_next_call(end):
    model, x = blocks_with_gates()
    graph = anfopt.optimize(anfopt.from_torch(model, (x,)), max_memory="12MiB").graph
    module, made, mapping = anfopt.to_module(graph), [], pages.Mapping

    def watched(size):
        made.append(weakref.ref(memory := mapping(size)))
        return memory

    with mock.patch.object(pages, "Mapping", watched), torch.no_grad():
        torch.testing.assert_close(module(x), model(x))
    assert any(each() for each in made) or not pages.IS_LINUX
    with torch.no_grad():
        first, second = module(x), module(-x)
        torch.testing.assert_close((first, second), (model(x), model(-x)))
        del first, second
        if end == "dropped":
            del module
            gc.collect()
        elif end == "another module":
            anfopt.to_module(anfopt.from_torch(nn.ReLU(), (x,)))(x)
        else:
            module.run_flat([x], keeps=False)
    assert made and not any(each() for each in made)


def test_spare_pages_are_given_back_before_torch_takes_the_heap():
    class Sorted(nn.Sequential):
        def forward(self, x):
            return super().forward(x).flatten().sort().values

    model, x = Sorted(nn.Conv2d(1, 64, 3), nn.Conv2d(64, 4, 3)).eval(), torch.randn(1, 1, 400, 400)
    graph = anfopt.optimize(anfopt.from_torch(model, (x,)), max_memory="72MiB").graph
    calls = anfopt.to_module(graph).program.instructions
    (loop,) = (i for i, each in enumerate(calls) if each.label == "Loop")
    sort = next(i for i, each in enumerate(calls) if "sort" in each.label)
    assert any(getattr(each.function, "func", None) is arena.release for each in calls[loop:sort])


@pytest.mark.skipif(heap.floor() is None, reason="only glibc's heap is bound")
def test_spare_pages_are_given_back_before_a_step_takes_the_heap():
    x, strategy = torch.ones(1, 1, 4096, 6144), {"regions": [{"axis": "H", "parts": 2}]}
    graph = anfopt.from_torch(nn.Sequential(nn.Tanh(), nn.AvgPool2d(8)), (x,))
    program = anfopt.to_module(anfopt.optimize(graph, strategy=strategy).graph).program
    spare, meter = 128 << 20, ResidentMeter()
    with arena.calling(pages.Pool()):
        arena.empty([spare], torch.uint8).fill_(1)
        meter.start()
        program.run([x], {})
    assert meter.peak() < spare + (32 << 20)

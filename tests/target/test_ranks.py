import pytest
import torch

from anfopt.target.ranks import own_device


@pytest.mark.parametrize(
    ("text", "local_rank", "current", "visible", "want"),
    [
        ("cuda", "2", 0, 4, "cuda:2"),
        ("cuda", "2", 3, 4, "cuda:3"),
        ("cuda", "2", 0, 1, "cuda:0"),
        ("cuda", "", 0, 4, "cuda:0"),
        ("cuda:0", "2", 0, 4, "cuda:0"),
        ("cpu", "2", 0, 4, "cpu"),
    ],
)
def test_each_rank_lands_on_its_own_gpu(text, local_rank, current, visible, want, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert own_device(text) == want

import pytest
import torch

import anfopt


@pytest.fixture
def traced():
    """The graph of a function, for inputs of these shapes or like these tensors."""

    def trace(function, *inputs, **options):
        model = type("Model", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})
        args = [x if torch.is_tensor(x) else torch.empty(x) for x in inputs]
        return anfopt.from_torch(model(), tuple(args), **options)

    return trace

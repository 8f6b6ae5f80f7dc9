"""What the ledger charges for an operator that runs in plain torch."""

import pytest
import torch
import torch.nn.functional as F

from anfopt.capture.ledger import Ledger
from anfopt.errors import BudgetError

pytestmark = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def test_the_columns_of_an_unfolded_convolution_count(mode):
    x, weight = (torch.ones(shape, dtype=torch.float64) for shape in ((1, 8, 64, 64), (8, 8, 5, 5)))
    columns = 25 * x.nbytes
    with mode():
        with pytest.raises(BudgetError, match="conv"), Ledger(columns):
            F.conv2d(x, weight, padding=2)
        with Ledger(2 * columns):
            F.conv2d(x, weight, padding=2)


def test_fused_attention_is_not_charged_for_its_scores(mode):
    x = torch.ones(1, 1, 1024, 8)
    with mode(), Ledger(16 * x.nbytes) as ledger:
        y = F.scaled_dot_product_attention(x, x, x)
    assert ledger.held == y.nbytes

"""What is foreseen of a result is what torch gives."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from anfopt.formats.pt2.recording import recorded


@given(
    st.tuples(st.integers(1, 2), st.sampled_from([2, 4]), st.integers(3, 7), st.integers(1, 5)),
    st.permutations(range(4)),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(1, 2),
)
def test_shapes_strides_and_types(shape, order, dtype, step):
    def layouts(x, weight):
        y = F.conv2d(x, weight, None, step, (1, 2), (1, step), 2)
        z = F.group_norm(y.contiguous(), 2)
        results = y, z, F.silu(x), x + x, x > 0, z * z[:1, :, :1, :1].clone(), z[0, 0, 0] * z
        results += (z.long() * 2, z.long() * 2.0, z.clone().relu_())
        results += (F.group_norm(y, 2), F.interpolate(y, scale_factor=1.7))
        results += (torch.cat([x, x], -step), torch.cat([z, y], 1), F.dropout(z, training=False))
        results += (F.linear(x, x.new_ones(3, shape[3])), F.linear(x[0], x.new_ones(3, shape[3])))
        results += (x.reshape(shape[0], 2, -1), x.mT.flatten(2), *x.chunk(2, 2), x.contiguous())
        found.append([(r.shape, r.dtype, r.is_contiguous(), r.stride(2) > 1) for r in results])
        return results

    found = []
    x = torch.empty_permuted(shape, order, dtype=dtype).fill_(1)
    weight = torch.ones(4, shape[1] // 2, 3, 2, dtype=dtype)
    recorded(layouts, [x, weight], x.device, with_casts=False)
    layouts(x, weight)
    assert found[0] == found[1]

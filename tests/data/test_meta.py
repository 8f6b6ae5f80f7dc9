import numpy as np

from anfopt.data import Meta, Step
from anfopt.data.meta import Geo, Ruler, as_matrix


def test_a_move_and_its_inverse_change_nothing():
    matrix = as_matrix(np.eye(4) + np.eye(4, k=1))
    geo = Geo(matrix, ((3, 4, 0, 7, 8, 0),), rpc=tuple(map(float, range(92))))
    meta = Meta(rulers={"X": Ruler(2, "meter", 5)}, geo=geo, sample_rate=8000)
    there = meta.moved(dict.fromkeys("XYT", Step(2, 0.5)))
    assert there.rulers["X"] == Ruler(4, "meter", 6) and there.sample_rate == 4000
    assert there.geo.rpc[:10] == (0, 1, 0.75, 1.25, 4, 5, 6, 3.5, 4, 9)
    assert there.moved(dict.fromkeys("XYT", Step(0.5, -0.25))) == meta

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anfopt
from anfopt.testing import assert_equivalent, graphs


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(graph=graphs(tall=True), rows=st.sampled_from([8, 13, 24]))
def test_any_graph_keeps_its_answer_in_the_kernels_of_a_gpu(graph, rows, on_cpu):
    strategy = {"regions": [{"tile": {"H": rows}}]}
    planned = anfopt.optimize(graph, device="cuda:0", strategy=strategy).graph
    module = anfopt.to_module(planned, "cuda:0")
    assert_equivalent(graph, lambda *inputs: module.run_flat(inputs))

from anfopt.analysis.reserve import Segment

MIB = 1 << 20


def test_a_gap_is_wasted_on_what_it_cannot_hold():
    segment = Segment()
    segment.take("a", 10 * MIB)
    segment.take("b", 10 * MIB)
    segment.give("a")
    segment.take("c", 20 * MIB)
    assert (segment.wasted(11 * MIB), segment.wasted(4 * MIB)) == (10 * MIB, 6 * MIB)
    assert (segment.wasted_at_least(40 * MIB), segment.wasted_at_least(12 * MIB)) == (
        10 * MIB,
        2 * MIB,
    )
    segment.vacate("c")
    segment.take("d", 20 * MIB)
    segment.take("e", 10 * MIB)
    assert segment.wasted(0) == 0

"""The page, in a real browser."""

import json
import re

import attrs
import pytest
import torch

import anfopt
from anfopt.errors import BudgetError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter
from anfopt.ops import Conv, Pointwise
from anfopt.report.model import RankSummary
from anfopt.support.sizes import format_flops, format_size, parse_size

BRIGHT_ROWS = """async (image) => {
    const loaded = Object.assign(new Image(), { src: image.getAttribute("href") });
    await loaded.decode();
    const { width, height } = loaded;
    const context = new OffscreenCanvas(width, height).getContext("2d");
    context.drawImage(loaded, 0, 0);
    const { data } = context.getImageData(0, 0, width, height);
    return [...Array(height).keys()].filter((row) => data[4 * (row * width + (width >> 1))] > 200);
}"""


def rows(page):
    return page.locator("#tree .row .name").all_text_contents()


def selected(page):
    return page.text_content("#details h3")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def in_view(page, selector):
    box = page.locator(selector).first.bounding_box()
    return 0 <= box["y"] <= page.viewport_size["height"] - box["height"] + 1


def chain(names):
    """Convolutions and residual additions in turn."""
    values = [Parameter("x", AbstractTensor(torch.float32, (1, 1, 32, 8)))]
    conv = Conv((1, 1), ((1, 1), (1, 1)), (1, 1))
    weight = Parameter.weight("w", torch.ones(1, 1, 3, 3))
    for i, name in enumerate(names):
        op, args = (Pointwise("add"), values[-2:]) if i % 2 else (conv, [values[-1], weight])
        values.append(CNode(op, args, origins=(name,)))
    return FuncGraph("main", values[:1], values[-1])


def test_the_page_holds_the_json_report(visit, streamed):
    page = visit(streamed.report)
    assert json.loads(page.text_content("#data")) == json.loads(streamed.report.to_json())
    assert "not verified" in page.inner_text("#verdict")


def test_the_chart_draws_both_timelines_to_the_scale_of_the_budget(visit, streamed):
    report = streamed.report
    page = visit(report)
    floor = float(page.locator("#charts .grid").first.get_attribute("y1"))
    scale = report.budget / (floor - float(page.get_attribute("#charts .limit", "y1")))
    tops = page.eval_on_selector_all("#charts .trace", "all => all.map(p => p.getBBox().y)")
    peaks = [report.before.memory_tuned, report.after.memory_tuned]
    assert [(floor - top) * scale for top in tops] == pytest.approx(peaks, rel=0.01)
    page.get_by_label("Result under plain torch").check()
    assert page.locator("#charts .trace").count() == 3
    page.focus("#charts svg")
    press(page, "Home")
    assert "at stem.0" in page.inner_text("#readout")
    assert "in region 1" in page.inner_text("#readout")


def test_the_graph_is_folded_and_read_with_the_keyboard(visit, streamed):
    page = visit(streamed.report)
    page.click("#fold")
    assert rows(page) == ["image", "stem", "block", "cumsum", "head"]
    assert page.locator("#tree path").count() == 4
    page.focus("#tree")
    press(page, "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowDown")
    assert rows(page)[2:-2] == ["block", "conv", "norm", "relu", "add"]
    assert page.locator("#tree path").count() == 8  # with the skip
    assert selected(page) == "block.norm"
    active = page.locator(f"#{page.get_attribute('#tree', 'aria-activedescendant')}")
    assert "barrier" in active.inner_text()
    press(page, "ArrowLeft", "ArrowLeft", "ArrowDown")
    assert (len(rows(page)), selected(page)) == (5, "cumsum")
    assert streamed.report.refusals[0].detail in page.inner_text("#details")
    page.click("#details button >> text=block.add")
    assert (len(rows(page)), selected(page)) == (9, "block.add")


def test_search_and_filters(visit, streamed):
    page = visit(streamed.report)
    press(page, "/")
    page.keyboard.type("CONV2d  block")
    assert (rows(page), page.inner_text("#count")) == (["block", "conv"], "1 of 10 nodes")
    page.keyboard.type("?")
    assert "No node matches" in page.inner_text("#tree")
    page.get_by_label("Show the nodes of region 3").click()
    assert rows(page) == ["block", "norm", "relu", "add"]
    page.select_option("#by-outcome", "barrier")
    assert rows(page) == ["block", "norm"]


def test_regions_and_devices_have_their_own_colours(visit, graph):
    region = {"axis": "H", "parts": 2, "barriers": "keep", "devices": ["cuda:0", "cuda:1"]}
    page = visit(anfopt.optimize(graph, strategy={"version": 1, "regions": [region]}).report)
    colours = "all => new Set(all.map(chip => getComputedStyle(chip).backgroundColor)).size"
    assert page.eval_on_selector_all("#regions .chip", colours) == 4
    assert page.eval_on_selector_all("#overview .chip", colours) == 3
    assert page.locator("#charts h3").all_text_contents() == ["cpu", "cuda:0", "cuda:1"]
    page.select_option("#by-device", label="cuda:1")
    assert ("head" in rows(page), "cumsum" in rows(page)) == (True, False)


def test_a_seam_is_a_bright_line_at_a_border(visit, net, streamed):
    x = torch.randn(1, 3, 64, 48)
    want, got = net(x), anfopt.to_module(streamed.graph)(x)
    page = visit(streamed.report, outputs=(got, want))
    assert "gives the same answer" in page.inner_text("#verdict")
    assert page.eval_on_selector(".view image", BRIGHT_ROWS) == []

    features = net.block(net.stem(x)).cumsum(2)
    halves = torch.cat([net.head(half) for half in features.chunk(2, 2)], 2)  # with no halo
    page = visit(streamed.report, outputs=(halves, want))
    assert "gives a different answer" in page.inner_text("#verdict")
    assert page.eval_on_selector(".view image", BRIGHT_ROWS) == [31, 32]
    assert "right at the border at 32 along H" in page.inner_text("figcaption")


def test_signals_volumes_and_masks_are_pictured(visit, streamed):
    want = [torch.ones(1, 1, 5000), torch.ones(1, 1, 6, 7, 8), torch.ones(9, 9, dtype=torch.int32)]
    got = [each.clone() for each in want]
    got[1][0, 0, 3], got[2][4] = torch.inf, 2
    page = visit(streamed.report, outputs=(got, want))
    bright = [image.evaluate(BRIGHT_ROWS) for image in page.locator(".view image").all()]
    assert bright == [[], list(range(7)), [3], [3], [4]]


def test_names_stay_text(visit):
    names = [
        "</script><script>document.title = 1</script>",
        "<!--<script>",
        "<b id='markup'>\"&amp;",
        "{{ 1 + 1 }}",
        "__proto__",
        "größe \u5c64 \u2028",
    ]
    strategy = {"version": 1, "regions": [{"axis": "H", "parts": 2}]}
    report = anfopt.optimize(chain(names), strategy=strategy).report
    report.model, report.notes = names[2], [*names, "a lone \udce9"]
    page = visit(report)
    assert page.title() == f"{names[2]} · anfopt report"
    assert page.locator("#verdict p").all_text_contents() == [*names, "a lone \\udce9"]
    assert rows(page) == ["x", *names]
    page.focus("#tree")
    for name in names:
        press(page, "ArrowDown")
        assert selected(page) == name
    assert (page.locator("#markup").count(), page.locator("script").count()) == (0, 3)


def test_5000_nodes_are_all_within_reach_but_few_are_drawn(visit):
    names = [f"stage{i // 500}.block{i // 10}.op{i}" for i in range(5000)]
    page = visit(anfopt.optimize(chain(names), passes=[]).report)
    assert rows(page) == ["x", *(f"stage{i}" for i in range(10))]
    outline = page.locator("#charts .trace").first.get_attribute("d")
    assert 100 < outline.count("H") < 500
    page.click("#unfold")
    page.focus("#tree")
    press(page, "End")
    assert selected(page) == names[-1]
    assert page.get_by_role("treeitem", selected=True).is_visible()
    assert page.locator("*").count() < 1000
    page.eval_on_selector("#tree", "tree => { tree.scrollTop = tree.scrollHeight / 2; }")
    page.wait_for_selector("#tree .name >> text=op2505")
    page.fill("#search", "op4321")
    assert rows(page) == ["stage8", "block432", "op4321"]


def test_it_follows_the_system_theme_and_fits_a_phone(visit, streamed):
    page = visit(streamed.report, color_scheme="dark", viewport={"width": 380, "height": 700})
    red = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"
    assert page.evaluate(red) < 40
    page.click("#theme")
    assert page.evaluate(red) > 200
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_a_budget_that_cannot_be_met_points_at_its_node(visit, graph):
    with pytest.raises(BudgetError) as raised:
        anfopt.optimize(graph, max_memory=1000)
    page = visit(raised.value.report)
    assert str(raised.value) in page.inner_text("#verdict")
    assert page.locator("#charts .limit").count() == 2
    assert selected(page) == raised.value.report.failure.node
    page.click("#fold")
    page.locator(".figures .link").last.click()
    assert selected(page) == raised.value.report.failure.node
    assert in_view(page, "#tree [aria-selected=true]")


def test_the_banner_and_the_chart_give_one_smallest_budget(visit, graph):
    with pytest.raises(BudgetError) as raised:
        anfopt.optimize(graph, max_memory=1000)
    page = visit(raised.value.report)
    (smallest,) = re.findall(r"\d+[KM]iB", page.inner_text("#verdict"))
    assert f"Smallest budget: {smallest}" in page.locator("#charts .tag").all_text_contents()
    assert parse_size(smallest) >= raised.value.smallest


def test_the_layer_at_the_peak_leads_to_its_row_also_from_inside_a_region(visit):
    strategy = {"version": 1, "regions": [{"axis": "H", "parts": 2}]}
    report = anfopt.optimize(
        chain(["a.conv", "a.add", "b.conv", "b.add"]), strategy=strategy
    ).report
    before, after = map(report.peak_of, (report.before, report.after))
    page = visit(report)
    assert f"result peaks at {after.layer} in region {after.region + 1}." in page.inner_text(
        "#headline"
    )
    for place in ("#headline", "#readout"):
        for link, peak in zip(page.locator(f"{place} .link").all(), (before, after), strict=True):
            page.fill("#search", "input")
            link.click()
            assert selected(page) == peak.layer
            assert in_view(page, "#tree [aria-selected=true]")


@pytest.mark.parametrize(
    ("runtime", "words", "fields"),
    [
        ("torch", "on the tuned runtime", ("memory_tuned", "memory_plain")),
        ("onnxruntime", "under ONNX Runtime", ("memory_plain", "memory_tuned")),
    ],
)
def test_the_headline_compares_on_one_runtime(visit, streamed, runtime, words, fields):
    report = attrs.evolve(streamed.report, runtime=runtime)
    page = visit(report)
    title, *lines = page.inner_text("#headline").splitlines()
    assert title.endswith(words)
    for line, field in zip(lines[:2], fields, strict=True):
        before, after = (getattr(each, field) for each in (report.before, report.after))
        assert line.endswith(f"{format_size(before)} → {format_size(after)}")
    drawn = page.locator("#series label:has(:checked)").all_text_contents()
    assert [words in name for name in drawn] == [True, True]


def test_a_figure_is_rounded_alike_wherever_it_stands(visit, streamed):
    size, report = (
        int(9.25 * 2**20),
        streamed.report,
    )  # JavaScript would round it up, and Python down
    step = attrs.evolve(report.after.timeline_tuned[0], memory=size)
    after = attrs.evolve(report.after, memory_tuned=size, timeline_tuned=(step,))
    nodes = [attrs.evolve(node, bytes=size, flops=1250) for node in report.nodes]
    outputs = torch.full((1, 2, 64, 48), 1.125), torch.ones(1, 2, 64, 48)
    page = visit(attrs.evolve(report, after=after, nodes=nodes), outputs=outputs)
    for place in ("#headline", "#series", "#charts", "#readout", "#tree", "#details"):
        assert format_size(size) in page.text_content(place)
    assert format_flops(1250, "FLOP") in page.inner_text("#details")
    page.click("#tree .name >> text=block")
    assert format_flops(4 * 1250, "FLOP") in page.inner_text("#details")
    assert "1.2e-01" in page.inner_text("figcaption")
    assert not re.search(r"9\.3 MiB|1\.3e-01|undefined", page.inner_text("main"))


def test_after_back_the_chart_and_the_rows_follow_the_controls(visit, streamed):
    page = visit(streamed.report)
    page.get_by_label("Result under plain torch").check()
    page.select_option("#by-region", "2")
    page.fill("#search", "relu")
    page.goto("about:blank")
    page.go_back()
    assert page.locator("#series :checked").count() == page.locator("#charts .trace").count() == 3
    assert (page.input_value("#by-region"), page.input_value("#search")) == ("2", "relu")
    assert rows(page) == ["block", "relu"]


def test_search_results_and_the_readout_stay_in_view(visit, graph):
    region = {"axis": "H", "parts": 2, "barriers": "keep", "devices": ["cuda:0", "cuda:1"]}
    report = anfopt.optimize(graph, strategy={"version": 1, "regions": [region]}).report
    page = visit(report, viewport={"width": 1280, "height": 560})
    for chart in page.locator("#charts svg").all():
        chart.hover()
        assert in_view(page, "#readout")
    press(page, "/")
    assert in_view(page, "#search") and in_view(page, "#tree")
    page.eval_on_selector("#search", "box => box.scrollIntoView({ block: 'end' })")
    page.keyboard.type("head")
    assert in_view(page, "#search") and in_view(page, "#tree [aria-selected=true]")


def test_reports_with_parts_missing(visit, net, streamed):
    sizes = {"image": {2: torch.export.Dim("height", min=4, max=4096)}}
    dynamic = anfopt.from_torch(net, (torch.randn(1, 3, 16, 16),), dynamic_shapes=sizes)
    page = visit(anfopt.optimize(dynamic).report)
    assert "--shape" in page.inner_text("#memory")
    assert "head" in rows(page)
    ranks = anfopt.Report(before=streamed.report.before, ranks=[RankSummary(1, 2048, 3)])
    assert "2.0 KiB" in visit(ranks).inner_text("#memory")
    assert "not verified" in visit(attrs.evolve(ranks, before=None)).inner_text("#verdict")

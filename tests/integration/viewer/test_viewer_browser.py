"""Tests of the viewer's front end, run in Chromium."""

import shutil
import signal

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support.browser import (
    launch_chromium,
    needs_chromium,
    open_page,
    press_keys,
    start_viewer_process,
    wait_until_rendered,
)
from support.run_helpers import (
    build_small_net,
    get_current_line,
    inject_kernel_fault,
    parse_strict_json,
    query_column,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)

import opscope

pytestmark = needs_chromium
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture(scope="module")
def nan_run(tmp_path_factory):
    """A run whose NaN originates in element [1, 2, 3] in step 1, and the line number of the origin."""
    out, net = tmp_path_factory.mktemp("nan_run"), build_small_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with record_strictly(out, tensors=True, watch="nan in 0", on_hit="log"):
        for step in range(3):
            x = torch.rand(2, 5, 4) + 1
            x[1, 2, 3] = -1.0 if step == 1 else 1.0
            loss, line = net(x.log()).square().mean(), get_current_line()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            opscope.summary.scalar("loss", loss)
            opscope.summary.image("picture", torch.rand(3, 6, 9))
            opscope.summary.histogram("data", x)
            opscope.summary.tensor("first", x[0])
    return out, line


@pytest.fixture(scope="module")
def run_pair(tmp_path_factory):
    """A reference run and a suspect run whose tanh output differs by 0.5 in element [4, 6]."""
    runs = tmp_path_factory.mktemp("reference"), tmp_path_factory.mktemp("suspect")
    net, x = build_small_net(), torch.randn(6, 4)
    with record_strictly(runs[0], tensors=True), torch.no_grad():
        net(x)
    with (
        inject_kernel_fault("tanh", lambda result: result[4, 6].add_(0.5)),
        record_strictly(runs[1], tensors=True),
        torch.no_grad(),
    ):
        net(x)
    return runs


def get_selected_cells(page):
    return page.locator(".values td.selected").all_inner_texts()


def test_navigation_from_a_nan_verdict_to_the_element(browser, nan_run):
    out, line = nan_run
    with start_viewer_process("view", out) as (process, url):
        with open_page(browser, url) as page:
            assert "NaN originated in aten.log" in page.inner_text("h1")
            assert "net(x.log())" in page.inner_text(".source") and page.inner_text(".source .number") == str(line)
            for selector in ("h1", ".source", ".chart >> text=culprit"):
                expect(page.locator(selector)).to_be_in_viewport()
            page.click("text=Open the operator")
            assert f"opscope replay {out} {opscope.find_nan(out).origin.id}" in wait_until_rendered(page).inner_text(
                ".command"
            )
            page.click("section:has(h2:text-is('Outputs')) a")
            page.click("button:text('First NaN or Inf')")
            expect(page.locator("#element")).to_have_text("around [1, 2, 3]")
            assert (
                get_selected_cells(wait_until_rendered(page)) == ["nan"]
                and page.locator(".chart .legendtext >> text=NaN").count() == 1
            )
            press_keys(page, "ArrowLeft")
            link, [value] = page.url, get_selected_cells(page)
            assert np.float32(value) == opscope.find_nan(out).tensor.numpy()[1, 2, 2]
        with open_page(browser, link) as page:
            assert get_selected_cells(page) == [value]
            page.select_option("[aria-label='Role of axis 0']", "rows")
            assert (
                get_selected_cells(wait_until_rendered(page)) == [value]
                and page.locator(".values tbody tr").count() == 2
            )
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0


def test_keyboard_navigation_from_a_comparison_to_the_worst_element(browser, run_pair):
    with opscope.view(*run_pair) as viewer, open_page(browser, viewer.url, color_scheme="dark") as page:
        assert "The runs diverge at aten.tanh" in page.inner_text("h1")
        assert opscope.compare(*run_pair).reason == page.inner_text(".lead")
        press_keys(page, "c", "o", "w")
        expect(page.locator("#element")).to_have_text("around [4, 6]")
        reference_value, suspect_value, difference = map(float, get_selected_cells(wait_until_rendered(page)))
        assert suspect_value - reference_value == pytest.approx(0.5) == difference
        assert page.locator("[data-layer] .chart").count() == 3
        assert page.get_attribute("html", "data-theme") == "dark"
        press_keys(page, "t")
        page.reload()
        assert wait_until_rendered(page).get_attribute("html", "data-theme") == "light"
        press_keys(page, "2")
        page.click("th >> text=error")
        assert "aten.tanh" in wait_until_rendered(page).inner_text("#operators tbody tr")


def test_a_weight_that_differs_opens_as_a_tensor_and_no_error_is_plotted_as_zero(browser, tmp_path):
    net, x = build_small_net(), torch.randn(6, 4)
    for name in ("reference", "suspect"):
        with record_strictly(tmp_path / name, tensors=True), torch.no_grad():
            net(x)
        net[2][0].weight.data[1, 2] += 1
    with opscope.view(tmp_path / "reference", tmp_path / "suspect") as viewer, open_page(browser, viewer.url) as page:
        height, axis = page.locator(".chart").evaluate("(chart) => [chart.data[0].y[0], chart.layout.yaxis]")
        assert axis["ticktext"][axis["tickvals"].index(height)] == "0"
        page.click("text=Open the tensor")
        press_keys(wait_until_rendered(page), "w")
        expect(page.locator("#element")).to_have_text("around [1, 2]")


def test_a_click_on_a_cell_selects_its_element(browser, out):
    x = torch.ones(1000, dtype=torch.float64)
    x[0], x[1], x[502] = 1e308, -1e308, torch.nan
    with record_strictly(out, tensors=True):
        x.neg()
    with opscope.view(out) as viewer, open_page(browser, viewer.url + "#/operator?id=0") as page:
        press_keys(page, "o")
        marker_box = page.locator("[data-layer] .scatterlayer .point").first.bounding_box()
        center_x, center_y = marker_box["x"] + marker_box["width"] / 2, marker_box["y"] + marker_box["height"] / 2
        page.mouse.click(center_x, center_y)
        expect(page.locator("#element")).to_have_text("around [502]")
        wait_until_rendered(page).mouse.move(center_x + 100, center_y)
        page.mouse.down()
        page.mouse.move(center_x + 200, center_y, steps=3)
        page.mouse.up()
        expect(page.locator("text=Reset zoom")).to_be_visible()
        assert page.inner_text("#element") == f"around [{page.url.split(',')[-2]}]"


def test_the_culprits_rank_is_shown_first(browser, out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        with record_strictly(out):
            train_steps(build_small_net(), 1, nan_step=0 if rank else None)
    with opscope.view(out) as viewer, open_page(browser, viewer.url) as page:
        assert page.input_value("[aria-label=Rank]") == "1"
        page.select_option("[aria-label=Rank]", "0")
        assert not wait_until_rendered(page).locator(".chart >> text=culprit").count()
        press_keys(page, "Escape", "2")
        assert "aten.log" in page.inner_text("tr.culprit")


def test_an_operator_stays_on_the_page_when_its_step_is_dropped(browser, out):
    net = build_small_net()
    with record_strictly(out, last=1):
        train_steps(net, 1)
        with start_viewer_process("view", out) as (_, url), open_page(browser, url + "#/operators") as page:
            page.locator("#operators a:text('aten.tanh')").first.click()
            expect(page.locator("h1")).to_have_text("aten.tanh")
            train_steps(net, 4)
            expect(page.locator(".stale")).to_contain_text("no operator")
            assert page.inner_text("h1") == "aten.tanh"
            page.reload()
            page.click("text=Back to the verdict")
            expect(page.locator(".page:not(.prerendering) h1")).to_contain_text("The rest has no NaN")


def test_operator_table_module_tree_and_dataflow_graph(browser, nan_run):
    out, _ = nan_run

    def query_operator_ids(condition):
        return list(map(str, query_column(out, f"select id from ops where kind != 'view' and {condition} order by id")))

    with opscope.view(out) as viewer, open_page(browser, viewer.url + "#/operators") as page:
        id_cells = page.locator("#operators tbody td:first-child")
        press_keys(page, "/")
        page.keyboard.type("ATEN.ADDMM")
        expect(id_cells).to_have_text(query_operator_ids("type = 'aten.addmm'"))
        expect(page.locator("#search")).to_be_focused()
        page.click(".tree a[title='2']")
        page.fill("[data-focus-key=step]", "1")
        expect(id_cells).to_have_text(query_operator_ids("type = 'aten.addmm' and module = '2.0' and step = 1"))
        assert "NaN" in page.inner_text("#operators tbody")
        press_keys(page, "Escape", "j", "Enter")
        page.click(".graph a:has-text('aten.tanh')")
        expect(page.locator("h1")).to_have_text("aten.tanh")
        assert "aten.log" in wait_until_rendered(page).inner_text("section:has(h2:text('Path'))")
        assert page.evaluate("document.querySelector('.chart').data[0].x") == [0, 1, 2]
        page.go_back()
        expect(page.locator("h1")).to_have_text("aten.addmm")


def test_summaries_and_hits(browser, nan_run):
    out, _ = nan_run
    with opscope.view(out) as viewer, open_page(browser, viewer.url + "#/summaries?step=0") as page:
        curve = page.evaluate("document.querySelector('.chart').data")
        assert curve[0]["y"] == [float(opscope.open_run(out).summaries[0].values[0]), None, None]
        assert curve[1]["x"] == [1, 2]
        assert page.evaluate("[document.images[0].naturalWidth, document.querySelectorAll('.chart').length]") == [9, 3]
        page.locator("[type=range]").first.focus()
        press_keys(page, "ArrowRight", "ArrowRight")
        steps = [summary.step for summary in opscope.open_run(out).summaries if summary.kind == "image"]
        assert page.url.endswith(f"step={steps[2]}")
        press_keys(page, "4")
        page.click("#hits a")
        expect(page.locator("h1")).to_contain_text(opscope.open_run(out).hits[0].type)


def test_a_run_updates_while_it_is_written(browser, out):
    net = build_small_net()
    with record_strictly(out):
        train_steps(net, 1)
        with start_viewer_process("view", out) as (_, url), open_page(browser, url) as page:
            assert "The rest has no NaN or Inf" in page.inner_text("h1") and "live" in page.inner_text("#runs")
            train_steps(net, 1, nan_step=0)
            expect(page.locator(".page:not(.prerendering) h1")).to_contain_text("NaN originated in aten.log")


def test_a_job_is_debugged_from_the_page(browser, tmp_path):
    source = """
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        for step in range(4):
            net(torch.full((2, 4), 10.0**step))
        print("done")
    """
    with start_viewer_process("debug", "--view", write_script(tmp_path, source)) as (process, url):
        with open_page(browser, url) as page:
            stop, title = page.locator("#stop"), page.locator(".page:not(.prerendering) h1")
            expect(stop).to_contain_text("before the program starts")
            page.fill("[data-focus-key=until]", "tanh")
            page.keyboard.press("Enter")
            expect(title).to_have_text("aten.tanh")
            page.fill("[data-focus-key=watch]", "max >> 1")
            page.keyboard.press("Enter")
            expect(page.locator("#debugger .error-message")).to_be_visible()
            page.fill("[data-focus-key=watch]", "max > 50 type full")
            page.keyboard.press("Enter")
            expect(page.locator(".rule")).to_contain_text("max > 50")
            expect(page.locator("[data-focus-key=watch]")).to_have_value("")
            page.click("text=Continue")
            expect(title).to_have_text("aten.full")
            expect(stop).to_contain_text("step 2")
            page.click("text=Next operator")
            expect(title).to_have_text("aten.addmm")
            page.click(".rule button")
            expect(page.locator(".rule")).to_have_count(0)
            page.click("text=Continue")
            expect(stop).to_contain_text("has ended")
            page.click("text=Quit")
            expect(page.locator("#debugger")).to_have_text("The debugger has ended.")
        assert (process.wait(20), process.stdout.read()) == (0, "done\n")


def test_text_from_a_run_is_html_escaped(browser, tmp_path, out):
    payload = "</script><img src=x onerror=alert(1)><a href='//elsewhere'>$policy"
    source = f"""
        import torch, opscope
        net = torch.nn.ModuleDict({{{payload!r}: torch.nn.Linear(2, 2)}})
        net.forward = lambda x: net[{payload!r}](x.log())
        opscope.summary.scalar({payload!r}, net(-torch.ones(2, 2)).sum())
        print(net(-torch.ones(2, 2)))
    """
    assert (
        run_cli("record", "-o", out, "--tensors", "--watch", "nan", write_script(tmp_path, source, "<b>.py")).returncode
        == 0
    )
    opscope.write_html(opscope.find_nan(out), report := tmp_path / "report.html")
    with opscope.view(out) as viewer:
        operator = f"#/operator?id={query_column(out, 'select id from ops where module > chr(1)')[-1]}"
        sites = {viewer.url: ("", "#/operators", "#/summaries", "#/hits", operator), report.as_uri(): ("",)}
        for base_url, views in sites.items():
            with open_page(browser, base_url) as page:
                for view in views:
                    page.evaluate("(view) => (location.hash = view)", view)
                    assert payload in wait_until_rendered(page).text_content("main")
                    assert not page.locator("main img, main b:not(.chart *), a[href*='//']").count()


@pytest.mark.parametrize("command", ["compare", "nan", "check"])
def test_an_html_report_is_self_contained(browser, tmp_path, nan_run, run_pair, command):
    runs = {"nan": [nan_run[0]], "compare": run_pair, "check": run_pair[1:]}[command]
    runs = [shutil.copytree(run, tmp_path / run.name) for run in runs]
    result = run_cli(command, *runs, "--html", tmp_path / "report.html", "--json")
    culprit = parse_strict_json(result.stdout)["origin" if command == "nan" else "culprit"]
    for run in runs:
        shutil.rmtree(run)
    with open_page(browser, (tmp_path / "report.html").as_uri(), offline=True) as page:
        assert result.returncode == 1 and culprit["type"] in page.inner_text("h1")
        expect(page.locator(".chart >> text=culprit")).to_be_visible()
        press_keys(page, "c")
        assert f"operator {culprit['id']}" in page.inner_text("main") and page.locator(".graph").count()
        assert not page.locator("a[href*='tensor']").count()


def test_results_and_runs_render_in_a_notebook(browser, nan_run, run_pair):
    objects_by_expected_text = {
        "NaN originated in aten.log": opscope.find_nan(nan_run[0]),
        "diverge at aten.tanh": opscope.compare(*run_pair),
        "aten.tanh is wrong": opscope.check(run_pair[1]),
        "with tensors": opscope.open_run(run_pair[0]),
        "`nan in 0` hit": opscope.watch(nan_run[0]),
        "<i>": opscope.Op(0, "aten.add", 0, 0, "forward", module="<i>"),
    }
    with browser.new_page() as page:
        for expected_text, displayed_object in objects_by_expected_text.items():
            page.set_content(displayed_object._repr_html_())
            assert expected_text in page.inner_text("pre")

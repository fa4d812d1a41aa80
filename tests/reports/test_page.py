"""The page, as a user meets it in Chromium with no network."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from request_scripts import MIB, as_from_a_gpu, save_run, training_snapshot

from dryfit.reports import html
from dryfit.trace import Recorder, write_snapshot

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
PAINTED = """(chart) => {
    const canvas = document.querySelector(`#${chart} canvas`);
    const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
    const channel = (pixel, shift) => ((pixel >>> shift) & 255).toString(16).padStart(2, "0");
    const hex = (pixel) => "#" + [0, 8, 16].map((shift) => channel(pixel, shift)).join("");
    const colors = new Set([...new Set(pixels)].filter((pixel) => pixel >>> 24 === 255).map(hex));
    return [...ROLE_COLORS].filter(([, color]) => colors.has(color)).map(([role]) => role);
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    page, faults = browser.new_page(offline=True, viewport={"width": 1300, "height": 1400}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

    def open_page(path):
        html.write_page(path, tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    page.close()
    assert not faults


@pytest.fixture
def pipeline(tmp_path):
    return save_run(tmp_path / "run", training_snapshot(0, 8, leak=MIB), training_snapshot(4, 8, activation=200 * MIB))


def test_the_page_opens_on_the_worst_ranks_peak(show, pipeline):
    page = show(pipeline)
    expect(page.locator("#verdict")).to_contain_text("Does not fit small-gpu")
    expect(page.locator("#scope")).to_contain_text("6 of 8 ranks were not simulated")
    expect(page.locator(".rank", has_text="worst")).to_contain_text("rank 4")
    expect(page.locator("#moment")).to_have_text("at the peak (step 2, forward): 1.11 GiB on the device")
    expect(page.locator("#device-legend")).to_contain_text("activation800.00 MiB")
    expect(page.locator("#device-legend")).to_contain_text("capacity924.00 MiB")
    assert page.evaluate(PAINTED, "device-chart") == ["parameter", "optimizer", "gradient", "activation", "temporary"]
    assert page.evaluate(PAINTED, "host-chart") == ["input"]
    expect(page.locator("#fragmentation")).to_contain_text("expandable_segments:True")
    expect(page.locator("#assumptions")).to_contain_text("model.py:33")

    groups = page.locator("#alive summary")
    expect(groups).to_contain_text(["model.layers.*.mlp1.02 GiB", "lm_head100.00 MiB"])
    expect(page.locator("#alive table")).to_contain_text("float32[51200, 1024]")
    page.uncheck("#fold")
    expect(groups).to_have_count(5)
    page.get_by_text("By operator").click()
    expect(groups.first).to_contain_text("aten.mm900.00 MiB")
    page.get_by_text("By source line").click()
    expect(groups.first).to_contain_text("model.py:20 in forward800.00 MiB")
    page.fill("#filter", "LM_head")
    expect(groups).to_contain_text(["model.py:30"])

    page.locator(".rank", has_text="rank 0").click()
    expect(page.locator("#moment")).to_contain_text("502.00 MiB")
    expect(page.locator("#growth")).to_contain_text("+1.00 MiBdevicemodel.py:35")


def test_dragging_zooms_and_clicking_picks_a_moment(show, pipeline):
    page = show(pipeline)
    box = page.locator("#device-chart .u-over").bounding_box()
    y = box["y"] + 50
    page.mouse.move(box["x"] + box["width"] * 0.75, y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.98, y, steps=3)
    page.mouse.up()
    expect(page.get_by_text("Whole run")).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#moment")).to_contain_text("at the peak")
    device, host = page.evaluate("state.charts.map((chart) => chart.plot.scales.x.min)")
    assert device == host > 0

    page.mouse.click(box["x"] + box["width"] * 0.5, y)
    expect(page.locator("#moment")).to_contain_text("(step 3, backward)")
    expect(page.locator("#alive table")).to_contain_text("gradient")
    page.uncheck("#to-capacity")
    assert page.evaluate("state.charts[0].plot.scales.x.min") == device
    page.get_by_text("Go to the peak").click()
    page.get_by_role("button", name="Host").click()
    expect(page.locator("#alive table")).to_contain_text("input, pinned")


def test_names_stay_text(show, tmp_path):
    name = "<!--<script><img src=x onerror=alert(1)>&amp;$data\u2028`${1}`"
    snapshot = training_snapshot(name=name, leak=MIB)
    snapshot["summary"]["assumptions"][0]["what"] = "</script><b id=made>"
    page = show(save_run(tmp_path / "run", snapshot))
    assert page.locator("#alive summary .code").first.text_content() == f"{name}.layers.*.mlp"
    assert f"{name}.py:35" in page.locator("#growth").text_content()
    assert "</script><b id=made>" in page.locator("#assumptions").text_content()
    assert page.locator("img, #made").count() == 0


def test_a_real_snapshot_shows_what_it_has_and_lacks(show, tmp_path):
    write_snapshot(tmp_path / "real.pickle", as_from_a_gpu(training_snapshot(), skip=10))
    page = show(tmp_path / "real.pickle")
    expect(page.locator("#moment")).to_contain_text("500.00 MiB")
    expect(page.locator("#groupings button")).to_have_text(["By source line"])
    expect(page.locator("#host-chart")).to_have_text("Host memory was not recorded.")
    expect(page.locator("#assumptions")).to_contain_text("began mid-run")


def test_a_run_without_tensors_opens(show, tmp_path):
    page = show(save_run(tmp_path / "run", Recorder("", MIB).snapshot({"rank": 0}, {})))
    expect(page.locator("#alive")).to_have_text("Nothing is alive here.")


def test_past_the_size_limit_other_ranks_say_how_to_see_them(show, pipeline, monkeypatch):
    monkeypatch.setattr(html, "TIMELINE_BUDGET", 0)
    page = show(pipeline)
    page.locator(".rank", has_text="rank 0").click()
    expect(page.locator("#no-timeline")).to_contain_text("run/rank_0 --html")

"""The figures that the pages' scripts work out themselves."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

LATENTS = """<div data-latents="/made-up/data" data-plotly="/static/plotly/plotly.min.js">
<div class="map"><canvas></canvas></div><div class="tooltip"></div>
<div class="map-legend"></div><div class="chart" data-novelty></div>
<select data-option="task"><option value=""></select><select data-option="colour"><option>outcome</select></div>
<script type="module" src="/static/js/latents.js"></script>"""


def open_latent_chart(page, distances):
    path = {"task": "reach", "outcome": "success", "run_id": 1, "x": [0], "y": [0], "steps": [0]}
    episodes = [path | {"id": place, "novelty": [distance]} for place, distance in enumerate(distances, 1)]
    page.route("**/made-up/data", lambda route: route.fulfill(json={"episodes": episodes, "runs": {}}))
    page.route("**/made-up/", lambda route: route.fulfill(body=LATENTS, content_type="text/html"))
    page.goto("/made-up/")
    expect(page.locator("[data-novelty] .main-svg").first).to_be_attached()
    return page.locator("[data-novelty]")


def test_the_latent_chart_draws_the_true_median_and_charts_round_as_pages_do(page):
    chart = open_latent_chart(page, [2.74, 0.17, 2.96, 1.92])
    assert chart.evaluate("chart => chart.data.at(-1).y") == [pytest.approx(2.33)]
    readouts = chart.evaluate(
        """async (node) => {
            const { drawChart } = await import("/static/js/charts.js");
            const y = [0.145, 0.625, 0.765, 0.999, 1];
            await drawChart(node, { percent: true, series: [{ name: "a", colour: "red", x: [0, 1, 2, 3, 4], y }] });
            return node.data[0].text;
        }"""
    )
    assert readouts == ["15%", "63%", "77%", "99%", "100%"]


def test_a_constant_is_drawn_flat_and_every_axis_has_ticks_that_differ(page):
    node = open_latent_chart(page, [1])

    def draw(y, **chart):
        """Returns the line's heights in pixels."""
        heights, ticks = node.evaluate(
            """async (node, [y, chart]) => {
                const { drawChart } = await import("/static/js/charts.js");
                await drawChart(node, { ...chart, series: [{ name: "a", colour: "red", x: [...y.keys()], y }] }, 0.6);
                const ticks = [...node.querySelectorAll(".ytick")].map((tick) => tick.textContent);
                return [node.data.at(-1).y.map((value) => node._fullLayout.yaxis.d2p(value)), ticks];
            }""",
            [y, chart],
        )
        ticks = [float(tick.replace("\N{MINUS SIGN}", "-")) for tick in ticks]
        assert len(set(ticks)) == len(ticks) >= 3 and max(map(abs, ticks)) < 3 * max(map(abs, y)), (y, ticks)
        return heights

    for constant in ([3e-4] * 99, [-0.1] * 99, [1, 1 + 1e-7] * 9):
        assert len(set(draw(constant, smooth=True, unbounded=True))) == 1
    assert len(set(draw([0.1] * 99, smooth=True, log=True))) == 1
    for varying in ([0.052, 0.041], [5, 0.005], [1.00002, 1.00001]):  # in one node, as while a training goes on
        first, last = draw(varying, log=True)
        assert last - first > 50

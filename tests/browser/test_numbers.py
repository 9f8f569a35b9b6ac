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

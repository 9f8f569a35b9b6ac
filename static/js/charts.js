// Line charts in the page's own colours, drawn by Plotly.
import { anySize, percent, significant } from "./numbers.js";
import { resolveColour } from "./page.js";

// Plotly reads a subset of HTML in names.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");

/** An exponential moving average, corrected for its empty start. In this form, rounding leaves a constant as it is. */
function smoothed(values, weight) {
  let average = 0;
  return values.map((value, place) => (average += (value - average) * ((1 - weight) / (1 - weight ** (place + 1)))));
}

/** Plotly's own formats would round differently from the pages. */
function readout({ intervals, counts }, value, place, chart) {
  if (!Number.isFinite(value)) return "";
  const write = chart.percent ? percent : chart.unbounded ? anySize : significant;
  const interval = intervals?.[place] ? ` (${intervals[place].map(write).join(" to ")})` : "";
  return `${write(value)}${interval}${counts ? ` of ${counts[place]} episodes` : ""}`;
}

function traces(series, chart, smoothing) {
  const { x, y, intervals, band, best } = series;
  const color = resolveColour(series.colour);
  const name = asText(series.name);
  const faint = { x, legendgroup: name, showlegend: false, hoverinfo: "skip", mode: "lines" };
  const main = { x, y, name, legendgroup: name, line: { color, width: 2, dash: series.dash }, marker: { color, size: 6 } };
  main.mode = intervals || x.length < 3 ? "lines+markers" : "lines";
  if (series.aside) Object.assign(main, { mode: "markers", showlegend: false, marker: { color, size: 8, symbol: "circle-open" } });
  const drawn = [main];
  if (chart.smooth && smoothing) {
    main.y = smoothed(y, smoothing);
    drawn.unshift({ ...faint, y, opacity: 0.25, line: { color, width: 1 } });
  }
  main.text = main.y.map((value, place) => readout(series, value, place, chart));
  main.hovertemplate = "%{text}";
  if (intervals) {
    const distance = (end) => intervals.map((interval, place) => Math.abs((interval?.[end] ?? y[place]) - y[place]));
    main.error_y = { type: "data", array: distance(1), arrayminus: distance(0), color: `${color}77`, thickness: 1, width: 3 };
  }
  if (band) {
    const edge = { ...faint, line: { width: 0 } };
    drawn.unshift({ ...edge, y: band[0] }, { ...edge, y: band[1], fill: "tonexty", fillcolor: `${color}22` });
  }
  if (Number.isInteger(best)) {
    const marker = { symbol: "star", size: 15, color };
    drawn.push({ ...faint, x: [x[best]], y: [y[best]], mode: "markers+text", marker, text: "best", textposition: "bottom left", cliponaxis: false });
  }
  return drawn;
}

/** An axis with several ticks that read differently, however little the values vary. */
function valueAxis(chart) {
  if (chart.percent) return { range: [-0.04, 1.06], tickformat: ".0%" };
  const values = [chart.rule, chart.series.map(({ y, band, intervals }) => [y, band, intervals])].flat(Infinity).filter(Number.isFinite);
  const [low, high] = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
  // Over less than a decade, a logarithmic axis has hardly any ticks. A zoom into it does not fit a linear one.
  if (chart.log && high >= 10 * low) return { type: "log", dtick: "D2", tickformat: "~g", uirevision: "log" };
  const spread = (high - low) / Math.max(Math.abs(low), Math.abs(high)); // NaN without values, or if all are 0
  if (spread < 1e-6) return { range: [Math.min(0, 2 * low), Math.max(0, 2 * high)], tickformat: "~g" }; // constant, but for float32's rounding
  return { rangemode: chart.unbounded || chart.log ? "normal" : "tozero", tickformat: spread < 1e-3 ? ".9~g" : "~g" };
}

/** chart: {series: [{name, colour, x, y, intervals?, counts?, band?, best?, dash?, aside?}], log?, percent?, unbounded?, smooth?, rule?, gaps?, xTitle?, note?}. */
export function drawChart(node, chart, smoothing = 0) {
  const [muted, line, panel, text] = ["muted", "line", "panel", "text"].map((name) => resolveColour(`var(--${name})`));
  const axis = { gridcolor: line, linecolor: line, zeroline: false, automargin: true };
  const rule = { type: "line", xref: "paper", x0: 0, x1: 1, y0: chart.rule, y1: chart.rule, line: { color: muted, width: 1, dash: "dot" } };
  const gapLine = { color: resolveColour("var(--bad)"), width: 1, dash: "dash" }; // at steps whose value was NaN or infinite
  const gaps = (chart.gaps ?? []).map((step) => ({ type: "line", yref: "paper", x0: step, x1: step, y0: 0, y1: 1, line: gapLine }));
  const layout = {
    margin: { t: 12, r: 20, b: 36, l: 52 },
    paper_bgcolor: panel,
    plot_bgcolor: panel,
    font: { family: getComputedStyle(node).fontFamily, size: 12, color: muted },
    hovermode: "x unified",
    hoverlabel: { bgcolor: panel, bordercolor: line, font: { color: text } },
    showlegend: chart.series.filter((series) => !series.aside).length > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, rangemode: "tozero", title: { text: [chart.xTitle ?? "step", chart.note].filter(Boolean).join(" · "), standoff: 4, font: { size: 12 } } },
    yaxis: { ...axis, ...valueAxis(chart) },
    shapes: [...(chart.rule === undefined ? [] : [rule]), ...gaps],
    uirevision: "kept", // a zoom survives new data
  };
  const data = chart.series.flatMap((series) => traces(series, chart, smoothing));
  return Plotly.react(node, data, layout, { displayModeBar: false, responsive: true });
}

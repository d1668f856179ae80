// <line-chart>, on uPlot. Its `spec` is {lines: [{label, color, x, y, low, high}], gauge, smoothing, zoom}.

import { h, patch } from "./dom.js";
import { duration, number, swatch } from "./format.js";

const PARTS = 4; // of each line: its upper and lower edge, the raw values, and the smoothed ones
const STEPS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((first) => first * 10 ** power));
const SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 432000, 864000, 8640000];
const dark = matchMedia("(prefers-color-scheme: dark)");

// A page may have hundreds of charts, so each is drawn only while it is near the window.
const nearby = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => Object.assign(target, { near: isIntersecting }).draw()),
  { rootMargin: "300px" },
);
const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => target.draw()));
dark.addEventListener("change", () => document.querySelectorAll("line-chart").forEach((chart) => chart.draw()));

/** An exponential moving average, without the pull towards zero at its start. */
export function smoothed(values, weight) {
  let total = 0;
  let mass = 0;
  return values.map((value) => (total = weight * total + value) / (mass = weight * mass + 1));
}

class LineChart extends HTMLElement {
  connectedCallback() {
    nearby.observe(this);
    resized.observe(this);
  }

  disconnectedCallback() {
    nearby.unobserve(this);
    resized.unobserve(this);
    this.plot?.destroy();
    this.plot = this.look = null;
  }

  set spec(spec) {
    this.shown = spec;
    this.draw();
  }

  draw() {
    if (!this.near || !this.shown || !this.clientWidth) return;
    const { lines, smoothing } = this.shown;
    const tables = lines.map(({ x, y, low, high, sparse }) => {
      const none = x.map(() => null);
      const smooths = smoothing > 0 && !sparse;
      return [x, high ?? none, low ?? none, smooths ? y : none, smooths ? smoothed(y, smoothing) : y];
    });
    const data = tables.length > 1 ? uPlot.join(tables) : tables[0];
    const kinds = lines.map((line) => [line.label, line.color, line.x.length <= 12]);
    const look = JSON.stringify([kinds, dark.matches, this.clientWidth]);
    if (look === this.look) return this.plot.setData(data);
    this.plot?.destroy();
    this.look = look;
    this.plot = new uPlot(this.options(), data, this);
    this.tip = this.plot.over.appendChild(Object.assign(document.createElement("div"), { className: "tip" }));
  }

  options() {
    const { lines, gauge } = this.shown;
    const css = (name) => getComputedStyle(this).getPropertyValue(name).trim();
    const axis = { stroke: css("--muted"), font: `11px ${css("--sans")}`, ticks: { show: false }, gap: 4 };
    const grid = { stroke: css("--grid"), width: 1 };
    const plain = { spanGaps: true, points: { show: false } };
    return {
      width: this.clientWidth,
      height: this.clientHeight,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: !gauge, setScale: false } },
      scales: {
        x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) },
        y: { range: (_, low, high) => padded(low ?? 0, high ?? 0) },
      },
      axes: [
        { ...axis, size: 24, grid: { show: false }, incrs: gauge ? SECONDS : STEPS, values: ticks(gauge), space: 60 },
        { ...axis, size: 48, grid, space: 26, values: (_, values) => values.map((value) => number(value, 4)) },
      ],
      series: [
        {},
        ...lines.flatMap(({ color, x }) => [
          { ...plain, stroke: "transparent" },
          { ...plain, stroke: "transparent" },
          { ...plain, stroke: `${css(color)}40`, width: 1 },
          { ...plain, stroke: css(color), width: 1.75, points: { show: x.length <= 12, size: 5, fill: css(color) } },
        ]),
      ],
      bands: lines.map(({ color }, n) => ({ series: [PARTS * n + 1, PARTS * n + 2], fill: `${css(color)}24` })),
      hooks: { setCursor: [(plot) => this.showTip(plot)], setSelect: [(plot) => this.zoomIn(plot)] },
    };
  }

  showTip({ cursor, data, over }) {
    if (!this.tip) return;
    if (cursor.idx == null) return patch(this.tip, []);
    const at = data[0][cursor.idx];
    const rows = this.shown.lines
      .map((line) => [line, line.x.indexOf(at)])
      .filter(([, index]) => index >= 0)
      .map(([{ label, color, y, low, high }, index]) => {
        const range = low?.[index] != null && ` [${number(low[index])}, ${number(high[index])}]`;
        return h("div", swatch(color), label, " ", h("b", number(y[index], 4)), range);
      });
    patch(this.tip, [h("div.muted", this.shown.gauge ? duration(at) : `step ${number(at)}`), rows]);
    this.tip.classList.toggle("left", cursor.left > over.clientWidth / 2);
  }

  zoomIn(plot) {
    const { left, width } = plot.select;
    if (width < 8) return;
    plot.setSelect({ width: 0, height: 0 }, false);
    this.shown.zoom(Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x")));
  }
}

const ticks = (gauge) => (_, values) => values.map((value) => (gauge ? duration(value) : number(value)));

function padded(low, high) {
  const margin = high - low > 1e-9 * Math.abs(high) ? 0.08 * (high - low) : 0.1 * Math.abs(high) || 1;
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

customElements.define("line-chart", LineChart);

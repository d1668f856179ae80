// The <line-chart> element, which draws lines as SVG. Hovering shows their values, and dragging selects steps.
//
// A view sets the element's `spec` to an object with:
//   lines      each with `label`, `color`, and arrays `x` and `y`. Optional arrays `low` and `high` give a band around
//              the line, and `sparse` exempts the line from smoothing.
//   gauge      whether x is the run's age in seconds. Otherwise it is the step.
//   smoothing  the weight of an exponential moving average, from 0 (none) to below 1
//   onZoom     a function that gets the first and the last step of a selection
//
// The server sends at most 500 points for a line, which is few enough for SVG. The styles are in page.css.

import { h, patch } from "./dom.js";
import { formatDuration, formatNumber, swatch } from "./format.js";

// These sizes are in pixels. The margins hold the labels of the axes.
const MARGIN = { top: 8, right: 14, bottom: 24, left: 48 };
const MIN_X_TICK_SPACING = 60;
const MIN_Y_TICK_SPACING = 26;
const MIN_SELECTION_WIDTH = 8;

/** A line with at most this many points gets a dot at each. */
const MAX_DOTS = 12;
/** The distances between ticks that look round on a time axis, in seconds. */
const TIME_INTERVALS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 432000, 864000];

// A page may have hundreds of charts, so each is drawn only while it is in or near the window.
const visibilityObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      target.isNearWindow = isIntersecting;
      target.draw();
    }
  },
  { rootMargin: "300px" },
);
const sizeObserver = new ResizeObserver((entries) => entries.forEach(({ target }) => target.draw()));

class LineChart extends HTMLElement {
  isNearWindow = false;
  /** The lines as they were last drawn: those of `spec`, after smoothing. */
  drawnLines = [];
  #spec = null;
  #xScale = null;
  /** The pointer's position and the start of a drag, in pixels from the left of the plot area, or null. */
  #pointer = null;
  #dragStart = null;

  connectedCallback() {
    visibilityObserver.observe(this);
    sizeObserver.observe(this);
  }

  disconnectedCallback() {
    visibilityObserver.unobserve(this);
    sizeObserver.unobserve(this);
  }

  get spec() {
    return this.#spec;
  }

  set spec(spec) {
    this.#spec = spec;
    this.draw();
  }

  draw() {
    if (!this.isNearWindow || !this.#spec || !this.clientWidth) return;
    const width = this.clientWidth - MARGIN.left - MARGIN.right;
    const height = this.clientHeight - MARGIN.top - MARGIN.bottom;
    const lines = this.#spec.lines.map((line) => smooth(line, this.#spec.smoothing));
    const xScale = new Scale(xRange(lines), 0, width);
    const yScale = new Scale(yRange(lines), height, 0);
    this.drawnLines = lines;
    this.#xScale = xScale;

    const plot = h(
      "svg",
      { width, height },
      yAxis(yScale, width),
      xAxis(xScale, height, this.#spec.gauge),
      lines.map((line) => drawLine(line, xScale, yScale)),
    );
    const area = {
      style: `left: ${MARGIN.left}px; top: ${MARGIN.top}px; width: ${width}px; height: ${height}px`,
      onpointermove: (event) => this.#movePointer(event),
      onpointerleave: () => this.#removePointer(),
      onpointercancel: () => this.#removePointer(),
      onpointerdown: (event) => this.#startDrag(event),
      onpointerup: () => this.#endDrag(),
    };
    patch(this, [h("div.plot-area", area, plot, this.#pointerOverlay())]);
  }

  #movePointer(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    this.#pointer = Math.min(Math.max(event.clientX - left, 0), width);
    this.draw();
  }

  #removePointer() {
    this.#pointer = null;
    this.#dragStart = null;
    this.draw();
  }

  #startDrag(event) {
    if (this.#spec.gauge || event.button !== 0) return; // A gauge has no steps to select.
    this.#movePointer(event);
    this.#dragStart = this.#pointer;
    event.currentTarget.setPointerCapture(event.pointerId); // The drag goes on outside the chart.
  }

  #endDrag() {
    const selection = this.#selection();
    this.#dragStart = null;
    this.draw();
    if (!selection || selection.width < MIN_SELECTION_WIDTH) return;
    const first = Math.floor(this.#xScale.toValue(selection.left));
    const last = Math.ceil(this.#xScale.toValue(selection.left + selection.width));
    this.#spec.onZoom(first, last);
  }

  /** Return the pixels that the reader is dragging across, or null. */
  #selection() {
    if (this.#dragStart == null) return null;
    return { left: Math.min(this.#dragStart, this.#pointer), width: Math.abs(this.#pointer - this.#dragStart) };
  }

  /** Describe what follows the pointer: a vertical line, the selection, and a tooltip for the nearest point. */
  #pointerOverlay() {
    if (this.#pointer == null) return null;
    const selection = this.#selection();
    const x = nearestX(this.#spec.lines, this.#xScale.toValue(this.#pointer));
    const side = this.#pointer > this.#xScale.length / 2 ? "left" : null; // The tooltip keeps away from the pointer.
    return [
      h("div.cursor", { style: `left: ${this.#pointer}px` }),
      selection && h("div.selection", { style: `left: ${selection.left}px; width: ${selection.width}px` }),
      x != null && h("div.tooltip", { class: side }, tooltipRows(this.#spec, x)),
    ];
  }
}

/** A linear map between a range of values and a range of pixels. */
class Scale {
  constructor([low, high], startPixel, endPixel) {
    this.low = low;
    this.high = high;
    this.startPixel = startPixel;
    this.pixelsPerUnit = (endPixel - startPixel) / (high - low);
    this.length = Math.abs(endPixel - startPixel);
  }

  toPixel(value) {
    return this.startPixel + (value - this.low) * this.pixelsPerUnit;
  }

  toValue(pixel) {
    return this.low + (pixel - this.startPixel) / this.pixelsPerUnit;
  }

  /** Return the distance in values that spans this many pixels. */
  distanceOf(pixels) {
    return pixels / Math.abs(this.pixelsPerUnit);
  }

  /** Return the multiples of `interval` that lie in the range. */
  ticks(interval) {
    const first = Math.ceil(this.low / interval);
    const count = Math.floor(this.high / interval) - first + 1;
    return Array.from({ length: count }, (_, index) => (first + index) * interval);
  }
}

/** Return a line whose `y` is an exponential moving average, and whose `raw` has the original values. */
function smooth(line, weight) {
  if (!(weight > 0) || line.sparse) return line;
  let total = 0;
  let totalWeight = 0; // Dividing by the weights so far keeps the start of the line from being pulled towards zero.
  const y = line.y.map((value) => {
    total = weight * total + value;
    totalWeight = weight * totalWeight + 1;
    return total / totalWeight;
  });
  return { ...line, y, raw: line.y };
}

/** Return the least and the greatest value. There may be too many to spread into the arguments of one call. */
function extent(values) {
  if (!values.length) return [0, 0];
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

function xRange(lines) {
  const [low, high] = extent(lines.flatMap((line) => line.x));
  return low === high ? [low - 1, high + 1] : [low, high];
}

/** Return a range that holds all lines and bands, with some padding. The padding never makes it negative. */
function yRange(lines) {
  const values = lines.flatMap((line) => [line.raw ?? line.y, line.low ?? [], line.high ?? []].flat());
  const [low, high] = extent(values.filter((value) => value != null));
  const isFlat = high - low <= 1e-9 * Math.abs(high);
  const padding = isFlat ? 0.1 * Math.abs(high) || 1 : 0.08 * (high - low);
  return [low >= 0 ? Math.max(0, low - padding) : low - padding, high + padding];
}

/** Return the smallest number that is at least `least`, and is a power of ten times one of `factors` or 10. */
function roundInterval(least, factors) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * (factors.find((factor) => factor * power >= least) ?? 10);
}

function xAxis(scale, height, isTime) {
  const least = Math.max(1, scale.distanceOf(MIN_X_TICK_SPACING));
  let interval = roundInterval(least, [1, 2, 5]);
  if (isTime) interval = TIME_INTERVALS.find((seconds) => seconds >= least) ?? interval;
  return scale.ticks(interval).map((value) => {
    const label = isTime ? formatDuration(value) : formatNumber(value);
    return h("text.x-label", { x: scale.toPixel(value), y: height + 15 }, label);
  });
}

function yAxis(scale, width) {
  const interval = roundInterval(scale.distanceOf(MIN_Y_TICK_SPACING), [1, 2, 2.5, 5]);
  return scale.ticks(interval).map((value) => {
    const y = scale.toPixel(value);
    return [h("line.grid", { x2: width, y1: y, y2: y }), h("text.y-label", { x: -4, y }, formatNumber(value, 4))];
  });
}

function drawLine({ x, y, raw, low, high, color }, xScale, yScale) {
  /** Return the pixels of the values that are not null. A band has no value at a step without an interval. */
  function pixels(values) {
    const points = x.map((xValue, index) => [xValue, values[index]]).filter(([, value]) => value != null);
    return points.map(([xValue, value]) => [xScale.toPixel(xValue), yScale.toPixel(value)]);
  }

  const points = pixels(y);
  return h(
    "g",
    { style: `color: ${color}` },
    low && high && h("polygon.band", { points: [...pixels(high), ...pixels(low).reverse()].join(" ") }),
    raw && h("polyline.raw", { points: pixels(raw).join(" ") }),
    h("polyline.series", { points: points.join(" ") }),
    points.length <= MAX_DOTS && points.map(([cx, cy]) => h("circle", { cx, cy, r: 2.5 })),
  );
}

/** Return the x nearest to `target` at which some line has a point, or null if there are no points. */
function nearestX(lines, target) {
  let nearest = null;
  for (const x of lines.flatMap((line) => line.x)) {
    if (nearest == null || Math.abs(x - target) < Math.abs(nearest - target)) nearest = x;
  }
  return nearest;
}

/** Describe the unsmoothed value, and the band, of each line that has a point at `x`. */
function tooltipRows({ lines, gauge }, x) {
  const rows = lines.map((line) => {
    const index = line.x.indexOf(x);
    if (index < 0) return null;
    const band = line.low?.[index] != null && ` [${formatNumber(line.low[index])}, ${formatNumber(line.high[index])}]`;
    return h("div", swatch(line.color), line.label, " ", h("b", formatNumber(line.y[index], 4)), band);
  });
  return [h("div.muted", gauge ? formatDuration(x) : `step ${formatNumber(x)}`), rows];
}

customElements.define("line-chart", LineChart);

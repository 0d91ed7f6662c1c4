// Draws each <div class="chart"> from the JSON inside it. Names go in as text, never as markup.
"use strict";
const TraceML = (() => {
  const HEIGHT = 270, SMALL_HEIGHT = 210;
  const MOST_POINTS_IN_VIEW = 420;
  const plots = new Map();
  const views = new Map(); // zoom by chart, which outlives a redraw

  const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const short = (value, digits = 4) => (+value.toPrecision(digits)).toLocaleString("en-US", { maximumFractionDigits: 6 });
  const scaled = (units) => (value) => {
    const [size, name] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
    return `${short(value / size)} ${name}`;
  };
  const bytes = scaled([[2 ** 40, "TiB"], [2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]]);
  const spell = {
    ms: scaled([[1000, "s"], [1, "ms"]]),
    s: scaled([[3600, "h"], [60, "min"], [1, "s"]]),
    bytes,
    "bytes/s": (value) => `${bytes(value)}/s`,
    "%": (value) => `${short(value, 3)}%`,
    steps: (value) => value.toLocaleString("en-US"),
  };
  const WHOLE = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
  const BINARY = Array.from({ length: 50 }, (_, power) => 2 ** power);
  const CLOCK = [0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, ...WHOLE.map((n) => n * 3600)];
  const TICKS = { step: WHOLE, steps: WHOLE, bytes: BINARY, "bytes/s": BINARY, s: CLOCK };

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  }

  function keyed(colour, text, style) {
    const swatch = element("span", { area: "swatch", trend: "swatch thin dashed" }[style] ?? "swatch thin");
    swatch.style.background = colour;
    return element("div", "", swatch, text);
  }

  function lineColours(lines, phases) {
    let next = -1;
    const own = {};
    return lines.map(({ label, style }) => {
      if (style === "area") return phases[label] ?? phases.other;
      if (style === "peak") return theme("text");
      if (style === "trend") return own[label.replace(", trend", "")];
      return (own[label] = theme(`line-${++next % 4}`));
    });
  }

  function stepAt(chart, x) {
    const [, attempt, offset] = chart.attempts.findLast(([first]) => first <= x) ?? [0, 0, 0];
    return { attempt, step: x - offset };
  }

  function place(chart, level, index) {
    const from = level.x[index], until = level.until?.[index];
    if (chart.x_unit !== "step") {
      return [from, until].filter((x) => x != null).map((x) => spell[chart.x_unit](x)).join(" to ");
    }
    const { attempt, step } = stepAt(chart, from);
    const steps = until > from + 1 ? `steps ${step} to ${stepAt(chart, until - 1).step}` : `step ${step}`;
    return chart.attempts.length > 1 ? `${steps} of attempt ${attempt}` : steps;
  }

  const endOf = (level) => (level.until ?? level.x).at(-1);
  // Sampled steps have gaps between them. Each point is drawn up to the next, to close those.
  const edges = (level) => (level.until ? [...level.x, endOf(level)] : level.x);

  function levelFor(chart, [min, max]) {
    const fits = (level) => level.x.filter((x) => x >= min && x <= max).length <= MOST_POINTS_IN_VIEW;
    return chart.levels.findLast(fits) ?? chart.levels[0];
  }

  // uPlot's columns. Areas are summed, and come in reverse so that the tallest is painted first.
  function columns(level) {
    let total = level.x.map(() => 0);
    const ys = level.lines.map(({ values, style }) => {
      if (style === "area") return (total = total.map((sum, index) => sum + (values[index] ?? 0)));
      if (style !== "bars") return values;
      const visible = 0.02 * Math.max(...values); // a single slow step must not vanish
      return values.map((count) => count && Math.max(count, visible));
    });
    return [edges(level), ...ys.map((y) => (level.until ? [...y, y.at(-1)] : y)).reverse()];
  }

  function seriesOptions({ style }, colour, stepped) {
    const filled = style === "area" || style === "bars";
    return {
      stroke: colour,
      fill: filled ? colour : undefined,
      width: filled ? 0 : style === "line" ? 1.75 : 1,
      dash: style === "trend" ? [6, 5] : undefined,
      alpha: style === "peak" ? 0.6 : 1,
      points: { show: false },
      ...(stepped && { paths: uPlot.paths.stepped({ align: 1 }) }),
    };
  }

  function drawMarks(plot, chart, phases) {
    const { ctx, bbox } = plot, px = devicePixelRatio;
    const right = bbox.left + bbox.width;
    const toX = (x) => plot.valToPos(x, "x", true);
    const labelled = [];
    ctx.save();
    ctx.font = `${12 * px}px system-ui, sans-serif`;
    ctx.textAlign = "left";
    ctx.textBaseline = "bottom";
    const label = (text, at, colour) => {
      const width = ctx.measureText(text).width, x = Math.min(at, right - width);
      if (labelled.some(([from, to]) => x < to + 6 * px && from < x + width + 6 * px)) return;
      labelled.push([x, x + width]);
      ctx.fillStyle = colour;
      ctx.fillText(text, x, bbox.top - 3 * px);
    };
    for (const mark of chart.marks) {
      const x = toX(mark.kind === "stall" ? mark.x + 0.5 : mark.x);
      if (mark.kind === "span") {
        const from = Math.max(x, bbox.left), to = Math.min(toX(mark.value), right);
        if (to <= from) continue;
        ctx.fillStyle = `${theme("card")}99`;
        ctx.fillRect(from, bbox.top, to - from, bbox.height);
        label(mark.label, from, theme("soft"));
      } else if (x < bbox.left || x > right) {
        continue;
      } else if (mark.kind === "stall") {
        const y = Math.max(plot.valToPos(mark.value, "y", true) - 3 * px, bbox.top + 8 * px);
        ctx.beginPath();
        [[0, 0], [-4.5, -8], [4.5, -8]].forEach(([dx, dy]) => ctx.lineTo(x + dx * px, y + dy * px));
        ctx.closePath();
        ctx.setLineDash([]);
        ctx.lineWidth = 0.75 * px;
        ctx.strokeStyle = theme("text");
        ctx.fillStyle = phases[mark.phase] ?? theme("text");
        ctx.fill();
        ctx.stroke();
        if (mark.value > plot.scales.y.max) label(spell.ms(+mark.value.toPrecision(3)), x - 12 * px, theme("soft"));
      } else {
        const colour = theme(mark.kind === "change" ? "critical" : "soft");
        ctx.beginPath();
        ctx.setLineDash([4 * px, 4 * px]);
        ctx.lineWidth = (mark.kind === "change" ? 1.5 : 1) * px;
        ctx.strokeStyle = colour;
        ctx.moveTo(x, bbox.top);
        ctx.lineTo(x, bbox.top + bbox.height);
        ctx.stroke();
        label(mark.label, x - 2 * px, colour);
      }
    }
    ctx.restore();
  }

  function drawHeat(plot, { heat, levels }) {
    const { ctx, bbox } = plot;
    const xs = edges(levels[0]).map((x) => Math.round(plot.valToPos(x, "x", true)));
    const top = (row) => Math.round(bbox.top + (row * bbox.height) / heat.rows.length);
    const gap = heat.rows.length <= 32 ? 1 : 0;
    const [low, high] = [theme("heat-low"), theme("heat-high")];
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    heat.values.forEach((values, row) => values.forEach((ms, column) => {
      if (ms == null) return;
      const cell = [xs[column], top(row), xs[column + 1] - xs[column], top(row + 1) - top(row) - gap];
      const share = Math.min(Math.max((ms - heat.low) / (heat.high - heat.low), 0), 1) || 0;
      for (const [colour, alpha] of [[low, 1], [high, share]]) {
        Object.assign(ctx, { fillStyle: colour, globalAlpha: alpha }).fillRect(...cell);
      }
    }));
    ctx.restore();
  }

  function axes(chart, height) {
    const look = { stroke: theme("soft"), font: "12px system-ui, sans-serif", ticks: { show: false } };
    const grid = { stroke: theme("rule"), width: 1 };
    const spelled = (name) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : name(tick)));
    const x = { ...look, size: 28, space: endOf(chart.levels[0]) >= 1e6 ? 130 : 90, grid: { show: false }, incrs: TICKS[chart.x_unit] };
    x.values = spelled(chart.x_unit === "step" ? (at) => `step ${spell.steps(stepAt(chart, at).step)}` : spell[chart.x_unit]);
    if (chart.log_x) Object.assign(x, { space: 50, filter: (_, ticks) => ticks.map((tick) => (/^[125]e/.test(tick.toExponential()) ? tick : null)) });
    const y = { ...look, size: 78, grid, incrs: TICKS[chart.y_unit], values: spelled(spell[chart.y_unit]) };
    if (chart.heat) {
      const { rows, marked } = chart.heat, apart = Math.ceil((rows.length * 16) / (height - 50));
      const shown = [];
      const middle = (row) => Math.ceil((rows.indexOf(rows[row]) + rows.lastIndexOf(rows[row]) - 1) / 2);
      for (const row of [...marked.map(middle), ...rows.keys()]) {
        if (shown.every((other) => Math.abs(other - row) >= apart)) shown.push(row);
      }
      y.splits = () => shown.map((row) => row + 0.5);
      y.values = spelled((at) => (rows[at - 0.5].includes("-") ? "" : "rank ") + rows[at - 0.5]);
      y.grid = { show: false };
    }
    return [x, y];
  }

  function legendFor(chart, level, colours) {
    if (chart.heat) {
      return [element("div", "", `${spell.ms(chart.heat.low)} or less`, element("span", "swatch ramp"), `${spell.ms(chart.heat.high)} or more`)];
    }
    const keys = level.lines.map(({ label, style }, index) => style !== "bars" && keyed(colours[index], label, style));
    return [...keys, chart.marks.some(({ kind }) => kind === "stall") && element("div", "", "\u25bc stall")].filter(Boolean);
  }

  function tipFor(plot, chart, level, colours) {
    const at = plot.posToVal(plot.cursor.left, "x");
    const index = level.until ? Math.max(level.x.findLastIndex((x) => x <= at), 0) : plot.cursor.idx ?? 0;
    const rows = [element("b", "", place(chart, level, index))];
    if (chart.heat) {
      const row = Math.min(Math.floor(plot.posToVal(plot.cursor.top, "y")), chart.heat.rows.length - 1);
      const ms = chart.heat.values[row]?.[index];
      return [...rows, element("div", "", `rank ${chart.heat.rows[row]}: ${ms == null ? "no data" : spell.ms(ms)}`)];
    }
    level.lines.forEach(({ label, values, style }, line) => {
      if (values[index] || (values[index] === 0 && style !== "area")) {
        rows.push(keyed(colours[line], `${label}: ${spell[chart.y_unit](values[index])}`, style));
      }
    });
    return rows;
  }

  function draw(host) {
    const { phases, chart } = JSON.parse(host.querySelector("script").textContent);
    const name = host.dataset.name, whole = [chart.levels[0].x[0], endOf(chart.levels[0])];
    const view = views.get(name) ?? views.set(name, {}).get(name);
    let level = levelFor(chart, view.zoom ?? whole);
    const colours = lineColours(level.lines, phases);
    const rows = chart.heat?.rows.length;
    const height = rows ? Math.min(Math.max(rows * 5, Math.min(rows * 36, 240)), 400) + 50 : name === "phases" || name === "overlay" ? HEIGHT : SMALL_HEIGHT;
    const tip = Object.assign(element("div", "tip"), { hidden: true });
    const reset = element("button", "", "Reset zoom"), tall = element("button", "", "");
    const holder = element("div", "", element("div", "legend", ...legendFor(chart, level, colours), element("div", "tools", reset, tall)), tip);
    host.append(holder);

    const yRange = (_, min, max) => {
      if (rows) return [0, rows];
      if (!(max > 0)) return [0, 1];
      if (chart.y_unit === "%") return [0, Math.max(max * 1.05, 100)];
      const margin = Math.max((max - min) / 8, max / 20); // so that noise looks flat
      if (chart.y_unit === "bytes") return [Math.max(min - margin, 0), max + margin];
      return [0, (view.tall || !chart.ceiling ? max : Math.min(max, chart.ceiling)) * 1.06];
    };
    const data = () => (rows ? [edges(level), edges(level).map(() => 0)] : columns(level));
    const series = level.lines.map((line, index) => seriesOptions(line, colours[index], level.until)).reverse();
    const show = () => {
      const range = view.zoom ?? whole;
      level = levelFor(chart, range);
      reset.hidden = !view.zoom;
      tall.hidden = !chart.ceiling;
      tall.textContent = view.tall ? "Cut off the tallest" : "Show full height";
      host.dataset.range = range.join(":");
      plot.batch(() => {
        plot.setData(data(), false);
        plot.setScale("x", { min: range[0], max: range[1] });
      });
    };
    const zoom = (range) => { view.zoom = range; show(); };
    const plot = new uPlot({
      width: host.clientWidth,
      height,
      padding: [20, 52, 0, 0],
      legend: { show: false },
      cursor: { y: !!rows, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => zoom(null) } },
      scales: { x: { time: false, distr: chart.log_x ? 3 : 1, range: () => view.zoom ?? whole }, y: { range: yRange, dir: rows ? -1 : 1 } },
      axes: axes(chart, height),
      series: [{}, ...(rows ? [{ paths: () => null, points: { show: false } }] : series)],
      hooks: {
        draw: [(plot) => (rows ? drawHeat(plot, chart) : drawMarks(plot, chart, phases))],
        setSelect: [(plot) => {
          const { left, width } = plot.select;
          plot.setSelect({ width: 0, height: 0 }, false);
          if (width > 4) zoom([left, left + width].map((x) => plot.posToVal(x, "x")));
        }],
        setCursor: [(plot) => {
          const { left } = plot.cursor;
          if ((tip.hidden = !(left >= 0))) return;
          tip.replaceChildren(...tipFor(plot, chart, level, colours));
          const x = left + plot.over.offsetLeft;
          tip.style.left = `${x > host.clientWidth / 2 ? x - tip.offsetWidth - 14 : x + 14}px`;
        }],
      },
    }, data(), holder);
    reset.onclick = () => zoom(null);
    tall.onclick = () => { view.tall = !view.tall; show(); };
    show();
    plots.set(holder, plot);
  }

  function redraw() {
    for (const [holder, plot] of plots) {
      plot.destroy();
      holder.remove();
    }
    plots.clear();
    document.querySelectorAll(".chart").forEach(draw);
  }

  addEventListener("resize", () => {
    for (const [holder, plot] of plots) plot.setSize({ width: holder.clientWidth, height: plot.height });
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
  return { redraw };
})();

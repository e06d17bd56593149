// The selected layer: its errors, its magnitudes against the formats' ranges, its worst channels.

import { caption, chart, linearScale, pointerArea, rule } from "./chart.js";
import { html, placeholder, replace, svg } from "./dom.js";
import { shortName } from "./formats.js";
import {
  counted,
  formatDrift,
  formatHeadroom,
  formatShape,
  formatSize,
  largest,
  total,
} from "./numbers.js";
import { describeMethods } from "./refined.js";

const SPAN_HEIGHT = 11;

function histogramShapes(
  { title, counts, zeros, largest: top, spans, window: [low, high] },
  { left, right, bottom },
  height,
) {
  const letters = largest(spans.map((span) => shortName(span.format).length));
  const box = { left: left + Math.max(50, 6 * letters + 2), right, top: 15, bottom };
  const scale = linearScale(low, high, box.left, box.right);
  const x = (power) => scale(Math.min(Math.max(power, low), high));
  const most = Math.log1p(largest(counts.map(([, count]) => count)));
  const step = scale(1) - scale(0);
  const bars = counts.map(([power, count]) => {
    const size = (Math.log1p(count) / most) * (box.bottom - box.top);
    const fit =
      power >= Math.log2(spans.find((span) => span.is_dtype).largest) ? "pe-alarm" : "pe-bar";
    return svg("rect", {
      x: x(power),
      y: box.bottom - size,
      width: Math.max(step - 0.6, 0.6),
      height: size,
      class: fit,
    });
  });
  const ranges = spans.map((span, row) => {
    const y = box.bottom + 3 + row * SPAN_HEIGHT;
    const from = (value, opacity) => {
      const start = x(Math.log2(value));
      return svg("rect", {
        x: start,
        y,
        width: Math.max(x(Math.log2(span.largest)) - start, 1),
        height: 5,
        fill: span.colour,
        opacity,
      });
    };
    return [
      from(span.smallest, 0.35),
      from(span.normal, 1),
      caption(box.left - 4, y + 6, shortName(span.format), "end"),
    ];
  });
  const ticks = [];
  const stride = Math.ceil((36 / step) * Math.log10(2));
  for (
    let decade = Math.ceil((low * Math.log10(2)) / stride) * stride;
    decade * Math.log2(10) < high - 12 / step;
    decade += stride
  ) {
    ticks.push(caption(x(decade * Math.log2(10)), height - 2, `1e${decade}`, "middle"));
  }
  const all = total(counts.map(([, count]) => count)) + zeros;
  const describe = (offset, y) => {
    const span = spans[Math.floor((y - box.bottom) / SPAN_HEIGHT)];
    if (span)
      return [
        span.format,
        `${formatSize(span.smallest)} to ${formatSize(span.largest)}`,
        span.largest === top && "with the scale of the largest value",
        span.format.startsWith("uint") &&
          `from ${formatSize(span.normal)} at worst, with both signs`,
      ];
    const power = Math.floor(low + (offset - box.left) / step);
    const [, count] = counts.find(([each]) => each === power) ?? [power, 0];
    return [
      `${formatSize(2 ** power)} to ${formatSize(2 ** (power + 1))}`,
      `${count.toLocaleString("en")} of ${counted(all, "value")}`,
      zeros > 0 && `${zeros.toLocaleString("en")} are 0`,
    ];
  };
  return [
    caption(left, 9, title, "start", "pe-strong"),
    caption(right, 9, `up to ${formatSize(top)}`, "end"),
    [bars, rule(box.left, box.bottom, box.right, box.bottom), ranges, ticks],
    pointerArea({ ...box, bottom: height - 13 }, describe, () => {}),
  ];
}

function fact(name, value, hint) {
  return html("span", { title: hint }, `${name} `, html("b", value));
}

function channelList({ channels, axis }) {
  const entry = (channel) => {
    const [share, drift] = [Number(channel.share), Number(channel.drift)];
    const hint = `Channel ${channel.index} of axis ${axis}: drift ${formatDrift(drift)}, values up to ${formatSize(channel.largest)}`;
    return fact(
      `#${channel.index}`,
      Number.isNaN(share) || drift === Infinity
        ? formatDrift(drift)
        : `${(100 * share).toPrecision(share < 0.995 ? 2 : 3)}%`,
      hint,
    );
  };
  return (
    channels.length > 0 && [
      html("span", { title: "With their shares of the layer's squared error" }, "Worst channels"),
      channels.map(entry),
    ]
  );
}

export function layerDetail(store) {
  const [heading, facts, channels] = [
    html(".pe-detail-name"),
    html(".pe-facts.pe-measured"),
    html(".pe-facts.pe-channels.pe-measured"),
  ];
  const message = placeholder();
  const loaded = () => store.get("detail").layer === store.inspected() && store.get("detail");
  const plot = chart(store, "pe-histograms.pe-measured", "detail selected", (width, height) => {
    const histograms = loaded().histograms ?? [];
    const each = (width + 12) / histograms.length;
    const bottom = height - 13 - SPAN_HEIGHT * largest(histograms.map(({ spans }) => spans.length));
    return histograms.map((histogram, slot) =>
      histogramShapes(
        histogram,
        { left: slot * each, right: (slot + 1) * each - 14, bottom },
        height,
      ),
    );
  });

  store.watch("detail selected figures own", () => {
    const place = store.inspected();
    const layer = store.layers[place];
    const figure = (name) => store.column(name)(place);
    const detail = loaded();
    const methods = store.get("figures").refined[place];
    replace(
      heading,
      layer && [
        html("b", layer.path),
        html("span.pe-quiet", layer.kind),
        html("span.pe-quiet", { title: "The shape of its output" }, formatShape(layer.shape)),
      ],
    );
    replace(
      facts,
      layer && [
        fact("Inherited", formatDrift(figure("inherited")), "The relative error of what it reads"),
        fact(
          "Own",
          store.isCurrent("own") ? formatDrift(figure("own")) : "…",
          "What it adds itself, when it is fed the reference's values",
        ),
        fact("Drift", formatDrift(figure("drift")), "The relative error of its output"),
        fact(
          "Largest",
          formatSize(figure("absmax")),
          "The largest magnitude that its operators give",
        ),
        figure("headroom") < 1e6 &&
          fact(
            "Headroom",
            formatHeadroom(figure("headroom")),
            "How many times larger they could be",
          ),
        figure("overflows") > 0 && fact("Overflows", formatSize(figure("overflows"))),
        figure("clipped") > 0 && fact("Clipped", formatSize(figure("clipped"))),
        methods.length > 0 && fact("Refined", describeMethods(methods)),
      ],
    );
    replace(channels, detail.channels && store.isCurrent("detail") && channelList(detail));
    plot.classList.toggle("pe-earlier", !store.isCurrent("detail"));
    plot.hidden = !detail.histograms?.length;
    message.hidden = !plot.hidden;
    message.textContent = !layer
      ? "Select a layer to see its values and its worst channels."
      : !detail
        ? "Measuring…"
        : (detail.error ?? "It has no values to show.");
  });
  return [heading, facts, plot, message, channels];
}

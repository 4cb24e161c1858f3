// One request's spans, in a lane for each node and another for its transfers.

const KINDS = ["intake", "queue", "cached", "encode", "transfer", "prefill", "decode", "preempted", "interrupted"];

function describeSpan(span) {
  const facts = Object.entries(span.facts).map(([name, value]) => `${name}: ${value.toLocaleString("en")}`);
  return [`${span.name} at ${seconds(span.start_s)} for ${seconds(span.duration_s)}`, ...facts].join(" · ");
}

// An attempt is drawn only where it was cut short.
function drawnSpans(span) {
  if (span.name !== "attempt") return [span];
  const causes = ["preempted", "interrupted"].filter((cause) => cause in span.facts);
  return causes.map((name) => ({ ...span, name, start_s: span.start_s + span.duration_s, duration_s: 0 }));
}

function axis(total) {
  const isNarrow = innerWidth < 700;
  const power = 10 ** Math.floor(Math.log10(total / 2));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => total / each <= (isNarrow ? 3 : 9));
  const ticks = Array.from({ length: Math.floor(((isNarrow ? 0.75 : 0.93) * total) / (step ?? total)) + 1 }, (_, index) => index * (step ?? 0));
  const label = (tick) => Object.assign(element("span", "", tick ? seconds(tick) : "0"), { style: `left: ${(100 * tick) / total}%` });
  return element("div", "axis", ...ticks.map(label));
}

function showTimeline(timeline) {
  const spans = timeline.flatMap(drawnSpans);
  const total = Math.max(...spans.map((span) => span.start_s + span.duration_s));
  const order = (span) => [ROLES.indexOf(span.role) + 1, span.node, span.name === "transfer"].join();
  const lanes = new Map();
  for (const span of spans.sort((a, b) => order(a).localeCompare(order(b)))) {
    const cargo = span.role === "encode" ? "embeddings" : "KV";
    const title = span.name === "transfer" ? `↳ ${cargo}` : span.node || span.role;
    if (!lanes.has(order(span))) lanes.set(order(span), [element("span", "", title), element("div", "lane")]);
    const bar = Object.assign(element("div", `span ${span.name}`), { title: describeSpan(span), tabIndex: 0 });
    bar.style = `left: ${(100 * span.start_s) / total}%; width: ${(100 * span.duration_s) / total}%`;
    bar.onmouseenter = bar.onfocus = () => (byId("detail").textContent = bar.title);
    lanes.get(order(span))[1].append(bar);
  }
  byId("timeline").replaceChildren(...[...lanes.values()].flat(), element("span", ""), axis(total));
  const kinds = KINDS.filter((kind) => spans.some((span) => span.name === kind));
  byId("legend").replaceChildren(...kinds.map((kind) => element("li", kind, kind)));
  byId("detail").textContent = "Point at a span for its figures.";
  byId("timeline-section").hidden = false;
}

// Draws one trace: the text with arcs between traced tokens, and the details of the clicked one.
// The model's and the user's text only ever becomes text nodes.

function element(tag, attributes = {}, ...children) {
  const drawn = ["svg", "path", "polyline", "text", "circle"].includes(tag);
  const node = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function clickable(node, action) {
  node.tabIndex = 0;
  node.onclick = action;
  node.onkeydown = (event) => event.key === "Enter" && action();
  return node;
}

function curveChart(name, points, labels) {
  const top = Math.max(1e-9, ...points.flat());
  const x = (layer) => 45 + (255 * layer) / Math.max(1, points.length - 1);
  const y = (probability) => 120 - (95 * probability) / top;
  const label = (x, y, text, more) => element("text", { x, y, ...more }, text);
  const lines = ["#2563eb", "#ea580c"].flatMap((colour, which) => [
    element("polyline", {
      points: points.map((pair, layer) => `${x(layer)},${y(pair[which])}`).join(" "),
      fill: "none",
      stroke: colour,
      "stroke-width": 2,
    }),
    label(52, 35 + 13 * which, labels[which], { fill: colour }),
  ]);
  return element(
    "svg",
    { width: 310, height: 140 },
    element("path", { d: "M45,25V120H300", fill: "none", stroke: "#9ca3af" }),
    label(45, 14, name, { "font-weight": 600 }),
    label(41, 30, top.toPrecision(2), { "text-anchor": "end" }),
    label(45, 134, "layer 0"),
    label(300, 134, String(points.length - 1), { "text-anchor": "end" }),
    ...lines,
  );
}

function words(list) {
  const shown = list.map((word) => element("code", {}, word.replaceAll("\n", "↵")));
  return element("td", { class: "decoded" }, ...shown);
}

function table(titles, rows) {
  const header = element("tr", {}, ...titles.map((title) => element("th", {}, title)));
  return element("table", {}, element("thead", {}, header), element("tbody", {}, ...rows));
}

function featuresList(features) {
  const rows = features.map(({ feature, activation, promotes, link }) => {
    const name = link ? element("a", { href: link, target: "_blank" }, String(feature)) : String(feature);
    return element("tr", {}, element("td", {}, name), element("td", {}, activation.toPrecision(3)), words(promotes));
  });
  const title = element("summary", {}, `${features.length} active SAE features`);
  return element("details", { class: "features" }, title, table(["feature", "activation", "promotes"], rows));
}

function drawTrace(root, trace) {
  const arcs = element("svg");
  const details = element("div", { class: "details" });
  const hops = new Map(trace.hops.map((hop) => [hop.token, hop]));
  const reached = new Set([...hops.keys(), ...trace.hops.flatMap((hop) => hop.links.map((link) => link.token))]);
  let current = trace.hops[0];

  const tokens = trace.tokens.map((text, index) => {
    const token = element("span", { class: "token", "data-index": index }, text.replaceAll("\n", " "));
    token.classList.toggle("asked", index < trace.reply);
    token.classList.toggle("template", trace.kinds[index] === "question_end" && text.trim().length > 1);
    if (!reached.has(index)) return token;
    token.classList.add("reached");
    token.setAttribute("role", "button");
    if (!["question", "rationale"].includes(trace.kinds[index])) token.dataset.kind = trace.kinds[index].replace("_", " ");
    return clickable(token, () => select(index));
  });
  const passage = element("div", { class: "passage" }, ...tokens.slice(0, trace.reply));
  passage.append(element("br"), ...tokens.slice(trace.reply), arcs);
  root.append(passage, details);

  function drawArcs() {
    // A hidden frame, or one not yet laid out, has no boxes. The observer calls again once it has.
    if (!passage.getClientRects().length) return;
    const origin = passage.getBoundingClientRect();
    const anchor = (index) => {
      const box = [...tokens[index].getClientRects()].at(-1);
      return [box.left + box.width / 2 - origin.left, box.top - origin.top];
    };
    arcs.replaceChildren();
    for (const hop of trace.hops) {
      for (const link of hop.links) {
        const [[x1, y1], [x2, y2]] = [anchor(hop.token), anchor(link.token)];
        const peak = Math.min(y1, y2) - Math.min(40, 14 + Math.abs(x1 - x2) / 10);
        const style = { class: hop === current ? "arc selected" : "arc", "stroke-width": 1 + 3 * link.weight };
        arcs.append(element("path", { d: `M${x1},${y1}C${x1},${peak} ${x2},${peak} ${x2},${y2}`, ...style }));
      }
    }
  }

  function shade(attention) {
    const top = Math.max(1e-9, ...attention);
    tokens.forEach((token, index) => {
      token.style.background = `rgba(234, 88, 12, ${(0.45 * (attention[index] ?? 0)) / top})`;
    });
  }

  function headsTable(hop) {
    const rows = hop.heads.map((head) => {
      const shown = head.attention.reduce((sum, weight) => sum + weight, 0);
      const cells = [`${head.layer}.${head.head}`, head.score.toPrecision(2), `${Math.round(100 * shown)}%`];
      const row = element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
      row.append(words(head.decoded));
      return clickable(row, () => {
        rows.forEach((other) => other.classList.toggle("selected", other === row));
        shade(head.attention);
      });
    });
    rows[0]?.click();
    return table(["head", "effect", "attention on this text", "top tokens of its output"], rows);
  }

  function select(index) {
    current = hops.get(index);
    tokens.forEach((token, at) => token.classList.toggle("selected", at === index));
    shade([]);
    drawArcs();
    const say = (text) => element("p", {}, text);
    if (!current) {
      const why = index < trace.reply ? "it has reached the question" : "it has reached its limit of hops";
      return details.replaceChildren(say(`The trace ends here: ${why}.`));
    }
    const where = current.layer === null ? "in the logits" : `in the lens after layer ${current.layer}`;
    const charts = ["residual", "attention", "mlp"].map((name) =>
      curveChart(name, current.curves[name], [current.target, current.rival]),
    );
    details.replaceChildren(
      element("h3", {}, `“${current.target.trim()}” ${where}`),
      say(current.counterfactual ? `Counterfactual: ${current.counterfactual}` : "The trace ends here: no counterfactual changed this token."),
      ...(current.heads.length ? [headsTable(current)] : []),
      element("div", { class: "curves" }, ...charts),
      ...(current.features?.length ? [featuresList(current.features)] : []),
    );
  }

  select(current.token);
  new ResizeObserver(drawArcs).observe(passage);
}

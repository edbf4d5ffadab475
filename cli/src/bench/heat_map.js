"use strict";
// Names reach the page only through textContent and fillText.
const data = JSON.parse(document.getElementById("data").textContent);
const size = data.ranks.length;
const INK = "#1b1f24", GRID = "#d5d9de", BROKEN = "#e66100", FONT = "12px system-ui, sans-serif";
// One hue, darker for worse, and orange for broken: these stay apart in every kind of colour blindness.
const RAMP = [[183, 215, 236], [107, 174, 214], [33, 113, 181], [8, 29, 88]];

const lone = new Set(data.lone);
const panels = new Map();
data.links.forEach(([a, b, rail, nicA, nicB, forth, back, latency, loopback, state, detail], index) => {
  const key = data.allRails ? rail : -1;
  if (!panels.has(key)) panels.set(key, new Map());
  const link = { rail, latency, loopback, state, detail, lone: lone.has(index) };
  panels.get(key).set(a * size + b, { ...link, from: a, to: b, nics: [nicA, nicB], bandwidth: forth });
  panels.get(key).set(b * size + a, { ...link, from: b, to: a, nics: [nicB, nicA], bandwidth: back });
});

// The scales follow the typical link, so that noise among good links does not fill them.
const standard = data.standard ?? { typical_gbps: 1, typical_latency_us: 1 };
const metrics = {
  bandwidth: { unit: "Gbit/s", best: standard.typical_gbps, worst: 0, ends: ["≥ ", ""] },
  latency: { unit: "µs", best: standard.typical_latency_us, worst: 5 * standard.typical_latency_us, ends: ["≤ ", "≥ "] },
};
const figure = value => String(Number(value.toPrecision(value >= 1000 ? Math.ceil(Math.log10(value + 1)) : 3)));
const badness = (value, { best, worst }) => Math.min(1, Math.max(0, (value - best) / (worst - best)));

function shade(share) {
  const place = share * (RAMP.length - 1), stop = Math.min(RAMP.length - 2, Math.floor(place));
  return `rgb(${RAMP[stop].map((from, at) => Math.round(from + (RAMP[stop + 1][at] - from) * (place - stop)))})`;
}

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function addCanvas(parent, width, height) {
  const canvas = add(parent, "canvas"), scale = window.devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  Object.assign(pen, { font: FONT, textBaseline: "middle", textAlign: "center" });
  return pen;
}

function drawCell(pen, x, y, side, cell, name) {
  const value = cell[name], share = value === null ? 0 : badness(value, metrics[name]);
  const inner = side >= 10 ? side - 1 : side;
  pen.fillStyle = value === null ? BROKEN : shade(share);
  pen.fillRect(x, y, inner, inner);
  if (value === null && side >= 8) {
    const arm = Math.min(inner / 4, 7), [midX, midY] = [x + inner / 2, y + inner / 2 - (side >= 72 ? 8 : 0)];
    Object.assign(pen, { strokeStyle: INK, lineWidth: side >= 24 ? 2 : 1 });
    pen.beginPath();
    for (const slant of [arm, -arm]) {
      pen.moveTo(midX - arm, midY - slant);
      pen.lineTo(midX + arm, midY + slant);
    }
    pen.stroke();
    pen.fillStyle = INK;
    if (side >= 72) pen.fillText(cell.state, midX, midY + 20, inner - 4);
  } else if (value !== null && side >= 36) {
    pen.fillStyle = share > 0.5 ? "#fff" : INK;
    pen.fillText(figure(value), x + inner / 2, y + inner / 2, inner - 6);
  }
  if (cell.state === "slow" && side >= 8) {
    const width = side >= 24 ? 3 : 1.5;
    Object.assign(pen, { strokeStyle: BROKEN, lineWidth: width });
    pen.strokeRect(x + width / 2, y + width / 2, inner - width, inner - width);
  }
}

function drawRing(pen, x, y) {
  Object.assign(pen, { strokeStyle: INK, lineWidth: 1.5 });
  pen.beginPath();
  pen.arc(x, y, 8, 0, 2 * Math.PI);
  pen.stroke();
}

const side = Math.max(1, Math.min(80, Math.floor((size <= 8 ? 352 : size <= 16 ? 608 : size <= 64 ? 768 : 1024) / size)));
const needsRings = side < 8 && lone.size <= 200;
const shorten = text => ([...text].length > 26 ? [...text].slice(0, 25).join("") + "…" : text);
const every = pixels => 2 ** Math.max(0, Math.ceil(Math.log2(pixels / side)));

function drawPanel(parent, rail, cells, name) {
  const panel = add(parent, "figure");
  const nics = new Set();
  for (const cell of cells.values()) nics.add(data.ranks[cell.from].nics[cell.nics[0]]);
  nics.delete(undefined);
  const which = rail < 0 ? "" : `Rail ${rail}${nics.size <= 2 ? ` (${[...nics].map(shorten).join(", ")})` : ""}: `;
  add(panel, "figcaption", `${which}${rail < 0 ? name[0].toUpperCase() + name.slice(1) : name}, ${metrics[name].unit}`);

  const labels = data.ranks.map(({ host }, rank) => `${shorten(host)} · ${rank}`);
  const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });
  const left = 10 + Math.ceil(labels.reduce((most, label) => Math.max(most, ruler.measureText(label).width), 62));
  const top = 40, span = side * size, pen = addCanvas(panel, left + span + 12, top + span + 12);
  pen.canvas.setAttribute("role", "img");
  pen.canvas.setAttribute("aria-label", panel.textContent);
  Object.assign(pen, { strokeStyle: GRID, lineWidth: 1, fillStyle: "#555" });
  pen.strokeRect(left - 1.5, top - 1.5, span + 2, span + 2);
  pen.fillText("to rank", left + span / 2, 12);
  pen.textAlign = "right";
  pen.fillText("from rank", left - 12, top - 16);
  pen.fillStyle = INK;
  for (let rank = 0; rank < size; rank += every(13)) pen.fillText(labels[rank], left - 8, top + (rank + 0.5) * side);
  pen.textAlign = "center";
  for (let rank = 0; rank < size; rank += every(8 * String(size).length + 4)) {
    pen.fillText(rank, left + (rank + 0.5) * side, top - 12);
  }
  for (const cell of cells.values()) drawCell(pen, left + cell.to * side, top + cell.from * side, side, cell, name);
  for (const cell of needsRings ? cells.values() : []) {
    if (cell.lone) drawRing(pen, left + (cell.to + 0.5) * side, top + (cell.from + 0.5) * side);
  }

  pen.canvas.onmouseleave = () => showTip();
  pen.canvas.onmousemove = event => {
    const [to, from] = [event.offsetX - left, event.offsetY - top].map(offset => Math.floor(offset / side));
    showTip(to >= 0 && to < size ? cells.get(from * size + to) : undefined, event);
  };
}

function showTip(cell, event) {
  const tip = document.getElementById("tip");
  tip.hidden = !cell;
  if (!cell) return;
  const end = (rank, nic) => `rank ${rank}, ${data.ranks[rank].host} ${data.ranks[rank].nics[nic] ?? ""}`;
  tip.textContent = [
    `From ${end(cell.from, cell.nics[0])}`,
    `To ${end(cell.to, cell.nics[1])}`,
    `Rail ${cell.rail}${cell.loopback ? ", loopback" : ""}: ${cell.state}`,
    cell.bandwidth !== null && `${figure(cell.bandwidth)} Gbit/s, ${figure(cell.latency)} µs`,
    cell.detail,
  ].filter(Boolean).join("\n");
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4))}px`;
}

function drawLegend(legend, name) {
  const { unit, best, worst, ends } = metrics[name];
  if (data.standard) {
    const scale = add(legend, "span");
    add(scale, "span", `${ends[1]}${figure(worst)}`);
    const pen = addCanvas(scale, 160, 16);
    for (let x = 0; x < 160; x++) Object.assign(pen, { fillStyle: shade(1 - x / 159) }).fillRect(x, 0, 2, 16);
    add(scale, "span", `${ends[0]}${figure(best)} ${unit} (typical)`);
  }
  const entry = (text, draw) => {
    const item = add(legend, "span");
    draw(addCanvas(item, 20, 20));
    add(item, "span", text);
  };
  if (side >= 8) entry("slow link", pen => drawCell(pen, 1, 1, 19, { [name]: worst, state: "slow" }, name));
  entry("broken", pen => drawCell(pen, 1, 1, 19, { [name]: null }, name));
  entry("not measured", pen => Object.assign(pen, { strokeStyle: "#999" }).strokeRect(1.5, 1.5, 17, 17));
  if (needsRings) entry("a single bad link", pen => drawRing(pen, 10, 10));
}

function draw() {
  const name = document.querySelector("input[name=metric]:checked").value;
  const [maps, legend] = ["maps", "legend"].map(id => document.getElementById(id));
  maps.replaceChildren();
  legend.replaceChildren();
  drawLegend(legend, name);
  for (const [rail, cells] of [...panels].sort(([one], [other]) => one - other)) drawPanel(maps, rail, cells, name);
}

Object.assign(document.getElementById("controls"), { hidden: false, onchange: draw });
draw();

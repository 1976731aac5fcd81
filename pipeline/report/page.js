// What the report's page does: it draws each figure from its spec, and answers the reader. Names only ever become text.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const dataIn = (element) => JSON.parse(element.querySelector("script").textContent);
const minus = (text) => text.replace("-", "−");
const number = (value) => (value === null ? "not finite" : minus(String(value)));
const range = (low, high) => `[${number(low)}, ${number(high)}]`;

// Figures

const views = new Map(); // by panel
// With `ast`, Vega interprets its expressions, so the page need not allow eval.
const EMBEDDED = {mode: "vega-lite", renderer: "svg", ast: true, actions: false, tooltip: false, defaultStyle: false};
let picked = "";

async function draw(live) {
  if (live.classList.contains("drawn") || live.closest("details:not([open])")) return;
  live.classList.add("drawn");
  const figure = dataIn(live);
  const panels = figure.panels.map(() => live.querySelector(".panels").appendChild(document.createElement("div")));
  for (const [at, panel] of panels.entries()) {
    panel.className = "panel";
    const spec = {...figure.shared, ...figure.panels[at], width: panel.clientWidth, padding: 4};
    spec.autosize = {type: "fit-x", contains: "padding"};
    const {view} = await vegaEmbed(panel, spec, EMBEDDED);
    views.set(panel, view);
    for (const type of ["pointermove", "click"]) panel.addEventListener(type, (event) => point(event, panel, figure));
    if (picked) await view.signal("picked", picked).runAsync();
  }
}

async function drawAll() {
  for (const live of all(".live")) {
    await draw(live).catch((error) => (live.classList.remove("drawn"), console.error(error))); // its picture stays
    await new Promise((resolve) => setTimeout(resolve)); // so that the page can be read meanwhile
  }
  document.body.dataset.drawn = "";
}

function pick(series) {
  picked = picked === series ? "" : series;
  for (const button of all(".legend button")) button.setAttribute("aria-pressed", nameOf(button) === picked);
  for (const view of views.values()) view.signal("picked", picked).runAsync();
}

const nameOf = (button) => button.dataset.series;

// Tooltips. A fingertip is wider than a mark, so the nearest one answers.

const REACH = 22, TIED = 2, MOST_TOLD = 3; // pixels, pixels, and marks
const tip = document.getElementById("tip");

function point(event, panel, figure) {
  const styles = figure.shared.params[0].value;
  const under = event.target.__data__;
  const marks = (under?.mark?.marktype === "rect" && under.datum?.i !== undefined ? [event.target] : all(".role-mark > *", panel))
    .map((element) => ({element, datum: element.__data__?.datum}))
    .filter(({datum}) => datum?.i !== undefined && (!picked || [picked, ""].includes(styles[datum.s].series)))
    .map(({element, datum}) => ({datum, distance: distanceTo(element, event)}))
    .sort((one, other) => one.distance - other.distance);
  const near = marks.filter(({distance}) => distance < Math.min(REACH, marks[0].distance + TIED));
  tip.hidden = !near.length;
  tip.textContent = near.slice(0, MOST_TOLD).map(({datum}) => describe(figure, datum.i)).join("\n\n");
  const beside = (at, size, room) => Math.max(4, at + 16 + size < room ? at + 16 : at - 16 - size);
  tip.style.left = tip.style.top = 0;
  const [width, height] = [tip.offsetWidth, tip.offsetHeight];
  tip.style.left = `${beside(event.clientX, width, document.documentElement.clientWidth)}px`;
  tip.style.top = `${beside(event.clientY, height, innerHeight)}px`;
}

function distanceTo(element, {clientX, clientY}) {
  const box = element.getBoundingClientRect(), kind = element.__data__.mark.marktype;
  const across = kind === "symbol" ? clientX - box.x - box.width / 2 : Math.max(box.left - clientX, clientX - box.right, 0);
  const down = kind === "rect" ? Math.max(box.top - clientY, clientY - box.bottom, 0) : clientY - box.y - box.height / 2;
  return Math.hypot(across, down) + (kind === "rule" ? REACH / 2 : 0); // a point on a line comes first
}

function describe(figure, at) {
  const [keys, ...values] = figure.facts[at];
  const {arm, interval, ...facts} = Object.fromEntries(figure.keys[keys].map((key, at) => [key, values[at]]));
  const lines = Object.entries(facts).flatMap(([key, value]) => {
    if (key.endsWith("high") || value === "") return [];
    if (key === "corrected_for") return value > 1 ? `corrected for ${value} comparisons` : "not corrected";
    if (!key.endsWith("low")) return `${key.replaceAll("_", " ")}: ${typeof value === "string" ? value : number(value)}`;
    const over = key === "low" ? interval ?? "95% interval" : `95% over ${key.split("_")[0]}`;
    return `${over}: ${range(value, facts[key.replace("low", "high")])}`;
  });
  return [arm ?? [], lines].flat().join("\n");
}

// Any two arms

function offerPairs(section) {
  const {arms, baselines, horizons, measures, pairs} = dataIn(section);
  const {arm, other, measure, depth} = section.querySelector("form").elements;
  const fill = (select, names) => select.replaceChildren(...names.map((name, at) => new Option(name, at)));
  fill(arm, arms);
  fill(other, arms);
  fill(measure, measures.map((each) => each.title));
  arm.value = baselines.findLastIndex((name) => arms.includes(name));
  if (!arm.value) arm.value = 1;
  other.value = Math.max(arms.indexOf(baselines[arm.value]), 0);

  function answer() {
    const pair = pairs[`${arm.value} ${other.value}`], turned = pairs[`${other.value} ${arm.value}`];
    const rows = (pair ?? turned)?.rows[measure.value] ?? "choose two different arms";
    const depths = typeof rows === "string" ? [] : rows.map((row) => String(row[0]));
    const wanted = [depth.value, String(horizons[arm.value]), depths[0]].find((each) => depths.includes(each));
    depth.replaceChildren(...depths.map((each) => new Option(each, each, false, each === wanted)));
    if (!depths.length) return `Not compared: ${rows.length ? rows : "they share no executed depth"}.`;

    const row = rows[depths.indexOf(wanted)], about = measures[measure.value];
    const [, ours, theirs, value, itemsLow, itemsHigh, seedsLow, seedsHigh, verdict, among] = pair ? row : turn(row);
    const signed = (each) => (each > 0 ? "+" : "") + number(each);
    const interval = (over, low, high) =>
      low === null ? `There is no interval over ${over}.` : `95% interval over ${over}: [${signed(low)}, ${signed(high)}].`;
    return [
      `${arms[arm.value]} at r = ${ours} minus ${arms[other.value]} at r = ${theirs}: ${signed(value)} ${about.unit}, where ${about.better} is better.`,
      `${interval(about.items, itemsLow, itemsHigh)} ${interval("seeds", seedsLow, seedsHigh)}`,
      `Verdict: ${verdict}. ` +
        (among > 1
          ? `It is corrected for ${among} comparisons, so it takes more than these intervals.`
          : "It is not corrected for the number of comparisons: of twenty that you try among equal arms, one may seem real."),
      (pair ?? turned).is_unequal ? "The two trained with unequal tokens or FLOPs." : "",
    ].join("\n");
  }

  const show = () => (section.querySelector("output").textContent = answer());
  section.addEventListener("change", show);
  section.hidden = false;
  show();
}

function turn([depth, ours, theirs, value, itemsLow, itemsHigh, seedsLow, seedsHigh, verdict, among]) {
  const numbers = [value, itemsHigh, itemsLow, seedsHigh, seedsLow].map((each) => (each === null ? null : -each));
  const opposite = verdict.replace(/better|worse/, (word) => (word === "better" ? "worse" : "better"));
  return [depth, theirs, ours, ...numbers, opposite, among];
}

// Tables and downloads

const PRINTED_WIDTH = 640; // pixels that A4 and Letter both have within their margins

function fitTable(scroll) {
  if (!scroll.clientWidth) return;
  scroll.classList.toggle("goes-on", scroll.scrollWidth > scroll.clientWidth + 4);
  const table = scroll.firstElementChild;
  table.style.setProperty("--print-zoom", Math.min(1, PRINTED_WIDTH / table.offsetWidth));
}

// A sandboxed frame, such as MLflow's, forbids downloads and says nothing.
function explainDownload(link) {
  all(".aid").forEach((aid) => aid.remove());
  const aid = link.parentElement.appendChild(Object.assign(document.createElement("span"), {className: "aid"}));
  aid.textContent = "Nothing saved? MLflow's viewer forbids downloads. Right-click the link and choose “Save link as”, ";
  aid.append(`or pick ${link.download} in the list of artifacts.`);
  if (link.href.startsWith("data:text/")) {
    const bytes = Uint8Array.from(atob(link.href.split(",")[1]), (char) => char.charCodeAt(0));
    const text = {value: new TextDecoder().decode(bytes), rows: 6, readOnly: true};
    aid.append(" Or copy it from here:", Object.assign(document.createElement("textarea"), text));
  }
}

function fit() {
  if (matchMedia("print").matches) return;
  all(".scroll").forEach(fitTable);
  for (const [panel, view] of views) if (panel.clientWidth) view.width(panel.clientWidth).runAsync();
}

addEventListener("click", ({target}) => {
  tip.hidden ||= !target.closest(".panel");
  const button = target.closest(".legend button"), link = target.closest("a.file");
  if (button) pick(nameOf(button));
  if (link && self !== top) explainDownload(link);
});
addEventListener("pointermove", ({target}) => (tip.hidden ||= !target.closest?.(".panel")));
addEventListener("scroll", () => (tip.hidden = true));
addEventListener("toggle", ({target}) => (all(".scroll", target).forEach(fitTable), all(".live", target).forEach(draw)), true);
addEventListener("resize", fit);
addEventListener("beforeprint", () => {
  all("details:not(.terms)").forEach((each) => (each.open = true));
  all(".scroll").forEach(fitTable);
});

all("#compare").forEach(offerPairs);
fit();
drawAll();

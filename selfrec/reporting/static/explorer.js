"use strict";

// Text reaches the page only through `append` and `Option`, which never read it as markup.

const explorer = document.getElementById("explorer");
const find = (selector) => explorer.querySelector(selector);
const palette = explorer.dataset.palette.split(" ");
const [BLUE, ORANGE] = palette;

function make(tag, children = [], properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Offer `[value, text]` choices, keeping the present one if it is among them. Gives the choice. */
function offer(name, choices, fallback) {
  const select = find(`select[name=${name}]`);
  const values = choices.map(([value]) => value);
  const kept = [select.value, String(fallback)].find((value) => values.includes(value)) ?? values[0];
  select.replaceChildren(...choices.map(([value, text]) => new Option(text ?? value, value)));
  select.value = kept;
  select.parentElement.hidden = !choices.length;
  return kept;
}

/** A branch takes its first tokens, with their sites, from its parent. */
function tokensOf(transcript, transcripts) {
  const parent = transcripts.find(({ id }) => id === transcript.parent);
  const shared = parent ? tokensOf(parent, transcripts).slice(0, transcript.shared) : [];
  const own = transcript.tokens.map((text) => ({ text }));
  return [...shared, ...own].map((token, at) => ({ ...token, ...transcript.sites[at] }));
}

// Never so deep that the text on it is hard to read.
const tint = (colour, depth) =>
  `color-mix(in srgb, ${colour} ${Math.round(65 * Math.min(depth, 1))}%, transparent)`;

const largest = (values) => values.reduce((most, x) => Math.max(most, Math.abs(x ?? 0)), 0) || 1;
const short = (number) => String(Number(number.toPrecision(3)));

function scale(low, colours, high) {
  const bar = make("span", [], { className: "scale" });
  bar.style.background = `linear-gradient(to right, ${colours.join()})`;
  return make("span", [short(low), bar, short(high)]);
}

// Each way to colour gives every token's background and value, a key, and a caption.

function byRole(tokens) {
  const roles = [...new Set(tokens.map(({ role }) => role).filter(Boolean))].sort();
  const colour = (role) => role && tint(palette[roles.indexOf(role) % palette.length], 0.55);
  const swatch = (role) => make("span", [role], { style: `background: ${colour(role)}` });
  return {
    colours: tokens.map(({ role }) => colour(role)),
    values: [],
    key: roles.map(swatch),
    caption: "The sites: the tokens whose activations the run keeps.",
  };
}

function byScore(tokens, name, caption) {
  const values = tokens.map(({ scores }) => scores?.[name]);
  const limit = largest(values);
  const colour = (score) => score && tint(score > 0 ? ORANGE : BLUE, Math.abs(score) / limit);
  const scored = values.some((score) => score != null);
  return {
    colours: values.map(colour),
    values,
    key: scored ? [scale(-limit, [colour(-limit), "white", colour(limit)], limit)] : [],
    caption: scored ? caption : "This probe scores no token of this transcript.",
  };
}

function byAttention(heads, head) {
  const chosen = head === "mean" ? Object.values(heads) : [heads[head]];
  const values = chosen[0].map((_, at) => chosen.reduce((sum, row) => sum + row[at], 0) / chosen.length);
  // The first token is a sink that would leave every other one white.
  const limit = largest(values.slice(1));
  return {
    colours: values.map((weight) => tint(ORANGE, weight / limit)),
    values,
    key: [scale(0, ["white", tint(ORANGE, 1)], limit)],
    caption:
      `Attention from the last position. The first token takes ${short(values[0])} and is left ` +
      "out of the scale, which is set anew for each head. Attention is not cause.",
  };
}

function chooseColouring(transcript, tokens, { probes, top_heads }) {
  const [topLayer, topHead] = top_heads[0] ?? [];
  const layers = Object.keys(transcript.attention);
  const ways = Object.keys(probes).map((name) => [name, `${name} score`]);
  const way = offer("colour", [...ways, ["role"], ...(layers.length ? [["attention"]] : [])]);
  const attending = way === "attention";
  const heads = transcript.attention[offer("layer", attending ? layers.map((n) => [n]) : [], topLayer)];
  const head = offer("head", attending ? [...Object.keys(heads), "mean"].map((n) => [n]) : [], topHead);
  if (attending) return byAttention(heads, head);
  return way === "role" ? byRole(tokens) : byScore(tokens, way, probes[way]);
}

function showTokens(tokens, { colours, values, key, caption }) {
  const spans = tokens.map(({ text, role, about = [] }, at) => {
    const value = values[at] == null ? null : `value ${short(values[at])}`;
    const facts = [JSON.stringify(text), value, role, ...about, `position ${at}`];
    const title = facts.filter(Boolean).join(" · ");
    // A line break has no width to colour.
    const span = make("span", [text.replaceAll("\n", "↵\n")], { title });
    span.style.background = colours[at] || "";
    if (role) span.dataset.role = role;
    return span;
  });
  find(".tokens").replaceChildren(...spans);
  find(".legend").replaceChildren(...key, make("small", [caption]));
}

function showTables(tables) {
  const row = (tag, cells) => make("tr", cells.map((cell) => make(tag, [cell])));
  const shown = tables.flatMap(({ title, columns, rows }) => {
    const body = make("tbody", rows.map((cells) => row("td", cells)));
    const table = make("table", [make("thead", [row("th", columns)]), body]);
    return [make("h4", [title]), make("div", [table], { className: "scroll" })];
  });
  find(".game-tables").replaceChildren(...shown);
}

function showTranscript(transcripts, about, keepPlace) {
  const attended = ({ attention }) => Object.keys(attention).length > 0;
  const nameOf = ({ id }) => id.slice(id.indexOf("/") + 1);
  const names = transcripts.map((t) => [nameOf(t), nameOf(t) + (attended(t) ? " (attention)" : "")]);
  const name = offer("transcript", names, names[transcripts.findIndex(attended)]?.[0]);
  const transcript = transcripts.find((candidate) => nameOf(candidate) === name);
  find(".reading").hidden = !transcript;
  if (!transcript) return ["colour", "layer", "head"].forEach((control) => offer(control, []));

  const tokens = tokensOf(transcript, transcripts);
  const box = find(".tokens");
  const place = box.scrollTop;
  showTokens(tokens, chooseColouring(transcript, tokens, about));
  // The rules come first and are alike in every game, so start at the first site.
  box.scrollTop = keepPlace ? place : (box.querySelector("[data-role]")?.offsetTop ?? 0) - 60;
}

async function update(changed) {
  const runs = [...explorer.querySelectorAll(".held")];
  const run = runs[find("select[name=run]").value];
  for (const other of runs) other.hidden = other !== run;
  const about = await unpack(run);
  const games = [...run.querySelectorAll("data")];
  const choices = games.map(({ value }) => [
    value,
    about.attended.includes(Number(value)) ? `${value} (attention)` : value,
  ]);
  if (changed === "run") find("select[name=game]").value = "";
  const id = offer("game", choices, about.attended[0]);
  const { tables, transcripts } = await unpack(games.find(({ value }) => value === id));
  showTables(tables);
  showTranscript(transcripts, about, ["colour", "layer", "head"].includes(changed));
}

if (find(".controls")) {
  // One after another, so that a slow update never overwrites a later one.
  let updates = Promise.resolve();
  let waiting = 0;
  const queue = (changed) => {
    explorer.ariaBusy = ++waiting > 0;
    updates = updates
      .then(() => update(changed))
      .catch(reportError)
      .then(() => (explorer.ariaBusy = --waiting > 0));
  };
  find(".controls").addEventListener("change", ({ target }) => queue(target.name));
  find(".tokens").addEventListener("pointerover", ({ target }) => {
    if (target.title) find(".pointed").textContent = target.title;
  });
  queue("run");
}

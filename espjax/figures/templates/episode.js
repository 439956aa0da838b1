// Every number and sentence comes ready-made. Text only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const names = JSON.parse(byId("names").textContent);
const { steps, frames } = await unpack(byId("packed").textContent);
const SIDES = ["first", "second"];
const COLUMNS = [
  ["gvfs", "chart"],
  ...(names.postHoc ? [] : [["believed", "number"]]),
  ...(names.measured ? [["measured", "number measured"], ["verdict", "verdict"]] : []),
  ["weight", "number"],
  ["worth", "chart"],
];
const selects = [byId("preferred"), byId("other")];
const jumps = [...document.querySelectorAll("[data-time]")];
// Features have different units, so each has its own scale, which holds for the whole episode.
const expectations = steps.flatMap((step) => Object.values(step.pairs).flatMap(({ gvfs }) => gvfs));
const gvfBars = names.features.map((_, index) => bars(expectations.map((gvfs) => gvfs[index])));
const view = { time: names.opening, picked: null, everyRow: false, player: null, linking: null, doubts: 0 };

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// The reader's two actions where this step has both, or else its usual two.
function chosen(step) {
  if (view.picked?.every((action) => action in step.actions)) return view.picked;
  return step.usual ?? Object.keys(step.pairs)[0]?.split(",").map(Number);
}

// A pair is stored one way round. The other way only flips the signs.
function comparison(step, [one, two]) {
  const stored = step.pairs[[one, two]];
  if (stored) return { ...stored, sentence: stored.sentences[0], method: stored.methods[0] };
  const flip = (text) => text.replace(/^[+-]/, (sign) => (sign === "+" ? "-" : "+"));
  const pair = step.pairs[[two, one]];
  return {
    ...pair,
    sentence: pair.sentences[1],
    method: pair.methods[1],
    q: pair.q.toReversed(),
    gvfs: pair.gvfs.toReversed(),
    gap: flip(pair.gap),
    delta: pair.delta.map(flip),
    worth: pair.worth.map(flip),
    measured: pair.measured?.map(flip),
  };
}

function show(changes = {}) {
  Object.assign(view, changes);
  view.time = Math.min(Math.max(view.time, 0), steps.length - 1);
  const step = steps[view.time];
  const actions = chosen(step);
  showMoment(step);
  showQuestion(step, actions);
  showLink();
  byId("features").hidden = !actions;
  if (!actions) return byId("sentence").replaceChildren("Only one action is legal here.");
  const why = comparison(step, actions);
  showSentence(why.sentence, actions);
  showTable(why);
}

function showMoment(step) {
  byId("scene").src = `data:image/svg+xml,${encodeURIComponent(frames[view.time])}`;
  byId("scene").alt = `The state at step ${view.time}`;
  byId("time").value = view.time;
  byId("clock").value = `step ${view.time}`;
  byId("cursor").setAttribute("d", `M${view.time},0V1`);
  byId("previous").disabled = view.time === 0;
  byId("next").disabled = view.time === steps.length - 1;
  const led = steps[view.time - 1]?.explored ? "A random action led here. " : "";
  const how = step.explored ? ", at random" : "";
  byId("played").textContent = step.played === null ? "" : `${led}It played "${names.actions[step.played]}"${how}.`;
  byId("values").replaceChildren(...step.values.map((value, index) =>
    make("div", "", make("dt", "", names.values[index]), " ", make("dd", "", value))));
  for (const jump of jumps) jump.setAttribute("aria-current", +jump.dataset.time === view.time);
}

function showQuestion(step, actions) {
  const offered = Object.entries(step.actions);
  const isSample = offered.length > 0 && offered.length < step.legal;
  if (isSample) offered.sort((one, two) => one[1] - two[1]);
  selects.forEach((select, side) => {
    const option = ([action, rank]) => new Option(names.actions[action] + (isSample ? ` (ranks ${rank})` : ""), action);
    select.replaceChildren(...offered.map(option));
    select.value = actions?.[side];
  });
  byId("reset").disabled = !view.picked;
  byId("note").textContent = [
    view.picked && actions !== view.picked ? "The actions that you picked are not both on offer at this step." : "",
    isSample ? `${step.legal} actions are legal here. The page holds ${offered.length}: the best ones, the worst and the one played.` : "",
  ].join(" ");
}

// The address always opens what is on show. Browsers limit how often it may change.
function showLink() {
  const picked = view.picked ? `&why=${view.picked[0]}&not=${view.picked[1]}` : "";
  byId("link").href = `#step=${view.time}${picked}`;
  clearTimeout(view.linking);
  view.linking = setTimeout(() => history.replaceState(null, "", byId("link").href), 300);
}

function followLink() {
  const given = new URLSearchParams(location.hash.slice(1));
  const [time, ...picked] = ["step", "why", "not"].map((name) => parseInt(given.get(name)));
  const valid = picked.every(Number.isInteger) && picked[0] !== picked[1];
  show({ time: Number.isInteger(time) ? time : names.opening, picked: valid ? picked : null });
}

// The names in quotes are set in bold, and the two actions in their colours.
function showSentence(sentence, actions) {
  const sides = actions.map((action) => `"${names.actions[action]}"`);
  const parts = sentence.split(/("[^"]*")/).map((part, index) =>
    index % 2 ? make("b", SIDES[sides.indexOf(part)], part) : part);
  byId("sentence").replaceChildren(...parts);
}

// A few features keep their places, so that the eye can follow one through the episode.
function rowOrder(why) {
  const order = names.features.map((_, index) => index);
  if (order.length <= names.mostRows + 1) return order;
  const size = (index) => Math.abs(why.worth[index]);
  order.sort((one, two) => !why.roles[one] - !why.roles[two] || size(two) - size(one));
  const kept = view.everyRow ? order : order.slice(0, names.mostRows);
  return kept.sort((one, two) => why.worth[two] - why.worth[one]);
}

function showTable(why) {
  const order = rowOrder(why);
  const rest = why.worth.filter((_, index) => !order.includes(index));
  const others = signed(rest.reduce((total, worth) => total + +worth, 0));
  const worthBar = bars([...order.map((index) => why.worth[index]), others]);
  const worthOf = (text, role) => {
    const bar = worthBar(text, `worth ${SIDES[+(text < 0)]}`);
    bar.append(make("em", "", role));
    return bar;
  };
  const rows = order.map((index) => {
    const error = +why.errors?.[index] ? ` ± ${why.errors[index]}` : "";
    const row = tableRow(names.features[index], {
      gvfs: why.gvfs.map((gvfs, side) => gvfBars[index](gvfs[index], SIDES[side])),
      believed: why.delta[index],
      measured: why.measured?.[index] + error,
      verdict: why.verdicts?.[index],
      weight: why.theta[index],
      worth: worthOf(why.worth[index], why.roles[index]),
    });
    if (names.units[index]) row.cells[0].append(" ", make("span", "muted", `(${names.units[index]})`));
    Object.assign(row.dataset, { role: why.roles[index], verdict: why.verdicts?.[index] ?? "" });
    return row;
  });
  if (rest.length) {
    rows.push(tableRow(`${rest.length} others`, { worth: worthOf(others, "") }));
    rows.at(-1).dataset.role = "";
  }
  byId("rows").replaceChildren(...rows);
  byId("total").replaceChildren(tableRow("Q, and the gap", {
    gvfs: why.q.map((q, side) => make("div", `bar ${SIDES[side]}`, make("b", "", q))),
    worth: make("div", "bar worth", make("b", "", why.gap), make("em", "", `residual ${why.residual}`)),
  }));
  byId("method").textContent = why.method;
  byId("more").hidden = names.features.length <= names.mostRows + 1;
  byId("more").textContent = view.everyRow ? "Show the largest only" : `Show all ${names.features.length} features`;
  byId("more").setAttribute("aria-expanded", view.everyRow);
}

function signed(value) {
  return value ? (value > 0 ? "+" : "") + +value.toPrecision(3) : "0";
}

function tableRow(name, cells) {
  const head = Object.assign(make("th", "", name), { scope: "row" });
  return make("tr", "", head, ...COLUMNS.map(([key, className]) => {
    const cell = make("td", className, ...[cells[key] ?? []].flat());
    if (className.startsWith("number")) cell.dataset.label = key;
    return cell;
  }));
}

// A row for each feature, under the names of the command's exports and with the page's digits.
function exported(time) {
  const actions = chosen(steps[time]);
  if (!actions) return [];
  const why = comparison(steps[time], actions);
  const [preferred_name, other_name] = actions.map((action) => names.actions[action]);
  return names.features.map((feature, index) => ({
    time, feature, preferred_name, other_name,
    preferred_gvfs: +why.gvfs[0][index],
    other_gvfs: +why.gvfs[1][index],
    delta: +why.delta[index],
    theta: +why.theta[index],
    contributions: +why.worth[index],
    role: why.roles[index],
    ...(why.measured && {
      measured_delta: +why.measured[index], measured_error: +why.errors[index], verdicts: why.verdicts[index],
    }),
    q_gap: +why.gap,
  }));
}

// Text is quoted, and kept from running as a formula.
function toCsv(rows) {
  const cell = (value) => (typeof value === "string"
    ? `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"` : value);
  return [Object.keys(rows[0]), ...rows.map(Object.values)].map((row) => `${row.map(cell)}\n`).join("");
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  Object.assign(make("a"), { href, download: name }).click();
}

// Gives a function that draws one labelled bar, on a scale that holds all of `values`.
function bars(values) {
  const low = values.reduce((one, two) => Math.min(one, two), 0);
  const span = values.reduce((one, two) => Math.max(one, two), 0) - low || 1;
  const percent = (length) => `${(100 * length) / span}%`;
  return (text, className) => {
    const fill = make("i");
    Object.assign(fill.style, { left: percent(Math.min(text, 0) - low), width: percent(Math.abs(text)) });
    const lane = make("span", "lane", fill);
    lane.style.setProperty("--zero", percent(-low));
    return make("div", `bar ${className}`, make("span", "", text), lane);
  };
}

// Picking the action that the other side holds swaps the two.
function pick(side) {
  const before = chosen(steps[view.time]);
  const picked = selects.map((select) => +select.value);
  if (picked[0] === picked[1]) picked[1 - side] = before[side];
  show({ picked });
}

function setPlaying(playing) {
  clearInterval(view.player);
  const advance = () => (view.time < steps.length - 1 ? show({ time: view.time + 1 }) : setPlaying(false));
  view.player = playing ? setInterval(advance, 1000 / names.frameRate) : null;
  byId("play").textContent = playing ? "Pause" : "Play";
  byId("sentence").setAttribute("aria-live", playing ? "off" : "polite");
  if (playing && view.time === steps.length - 1) show({ time: 0 });
}

function goTo(time) {
  setPlaying(false);
  show({ time });
}

function nextDoubtful() {
  const buttons = [...document.querySelectorAll("#doubtful button")];
  buttons[view.doubts++ % buttons.length]?.click();
}

function onKey(event) {
  // The slider keeps the keys that move it. A list keeps only up and down.
  const taken = event.target.matches("input") && event.key.length > 1;
  if (taken || event.ctrlKey || event.metaKey || event.altKey) return;
  const doubt = event.key.toUpperCase() === "D";
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const button = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key.toUpperCase())}"]`);
  if (move) goTo(view.time + move);
  button?.click();
  if (doubt) nextDoubtful();
  if (move || button || doubt) event.preventDefault();
}

function drawGaps() {
  const widest = Math.max(...steps.map(({ gap = 0 }) => gap)) || 1;
  const points = steps.map(({ gap = 0 }, time) => `L${time},${1 - gap / widest}`);
  byId("gaps").setAttribute("d", `M0,1${points.join("")}V1Z`);
  byId("random").setAttribute("d", steps.map(({ explored }, time) => (explored ? `M${time},1v.2` : "")).join(""));
}

selects.forEach((select, side) => {
  select.addEventListener("change", () => pick(side));
  select.addEventListener("focus", () => setPlaying(false));
});
for (const jump of jumps) jump.addEventListener("click", () => goTo(+jump.dataset.time));
byId("time").addEventListener("input", (event) => goTo(+event.target.value));
byId("swap").addEventListener("click", () => show({ picked: chosen(steps[view.time])?.toReversed() }));
byId("reset").addEventListener("click", () => show({ picked: null }));
byId("more").addEventListener("click", () => show({ everyRow: !view.everyRow }));
byId("play").addEventListener("click", () => setPlaying(!view.player));
byId("previous").addEventListener("click", () => goTo(view.time - 1));
byId("next").addEventListener("click", () => goTo(view.time + 1));
byId("csv").addEventListener("click", () => download("episode.csv", toCsv(steps.flatMap((_, time) => exported(time)))));
byId("json").addEventListener("click", () => {
  const record = { time: view.time, sentence: byId("sentence").textContent, features: exported(view.time) };
  download(`step-${view.time}.json`, JSON.stringify(record, null, 2));
});
document.addEventListener("keydown", onKey);
addEventListener("hashchange", followLink);
drawGaps();
followLink();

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
  ...(names.measured ? [["when", "when"]] : []),
];
// On a phone the header is hidden, and each cell says what it holds.
const LABELS = {
  gvfs: names.postHoc ? "what follows" : "what it expects",
  believed: "believed",
  measured: "measured",
  weight: "weight",
  worth: "worth",
  when: "when",
};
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
    others: pair.others && flip(pair.others),
    unexplained: flip(pair.unexplained),
    measured: pair.measured?.map(flip),
    returned: pair.returned && flip(pair.returned),
    played: pair.played?.map((each) => each && { worth: flip(each.worth), total: flip(each.total), bars: each.bars.map((bar) => -bar) }),
  };
}

function show(changes = {}) {
  Object.assign(view, changes);
  view.time = Math.min(Math.max(view.time, 0), steps.length - 1);
  const step = steps[view.time];
  const actions = chosen(step);
  const actionNames = actions?.map((action) => step.actions[action].name);
  showMoment(step);
  showQuestion(step, actions);
  showLink();
  byId("features").hidden = !actions;
  if (!actions) return byId("sentence").replaceChildren("Only one action is legal here.");
  const why = comparison(step, actions);
  showSentence(why.sentence, actionNames);
  showTable(why, actionNames);
}

// A button that is really disabled would drop the keyboard's focus.
function dim(id, isUseless) {
  byId(id).setAttribute("aria-disabled", isUseless);
}

function showMoment(step) {
  const moment = names.noun === "step" ? `step ${view.time}` : `state ${view.time + 1}`;
  byId("which").textContent = `In ${moment}:`;
  byId("scene").src = `data:image/svg+xml,${encodeURIComponent(frames[view.time])}`;
  byId("scene").alt = `The environment at ${moment}`;
  byId("time").value = view.time;
  byId("clock").value = moment;
  byId("cursor").setAttribute("d", `M${view.time},0V1`);
  dim("previous", view.time === 0);
  dim("next", view.time === steps.length - 1);
  const led = steps[view.time - 1]?.explored ? "A random action led here. " : "";
  const how = step.explored ? ", at random" : "";
  byId("played").textContent = step.played === null ? "" : `${led}It played "${step.played}"${how}.`;
  byId("values").replaceChildren(...step.values.map((value, index) =>
    make("div", "", make("dt", "", names.values[index]), " ", make("dd", "", value))));
  for (const jump of jumps) jump.setAttribute("aria-current", +jump.dataset.time === view.time);
}

function showQuestion(step, actions) {
  const offered = Object.entries(step.actions);
  const isSample = offered.length > 0 && offered.length < step.legal;
  if (isSample) offered.sort((one, two) => one[1].rank - two[1].rank);
  selects.forEach((select, side) => {
    const option = ([action, { name, rank }]) => new Option(name + (isSample ? ` (ranks ${rank})` : ""), action);
    select.replaceChildren(...offered.map(option));
    select.value = actions?.[side];
  });
  dim("reset", !view.picked);
  byId("note").textContent = [
    view.picked && actions !== view.picked ? "The actions that you picked are not both on offer at this step." : "",
    isSample ? `${step.legal} actions are legal here. The page holds ${offered.length}: the best ones, the worst and the one played.` : "",
  ].join(" ");
}

// The address always opens what is on show. Browsers limit how often it may change.
function showLink() {
  const picked = view.picked ? `&why=${view.picked[0]}&not=${view.picked[1]}` : "";
  byId("link").href = `#step=${view.time}${picked}`;
  byId("address").hidden = true;
  clearTimeout(view.linking);
  view.linking = setTimeout(() => history.replaceState(null, "", byId("link").href), 300);
}

async function shareLink(event) {
  event.preventDefault();
  const [status, field] = byId("address").querySelectorAll("span, input");
  byId("address").hidden = false;
  field.value = byId("link").href;
  field.select();
  const copying = navigator.clipboard?.writeText(field.value) ?? Promise.reject();
  status.textContent = await copying.then(() => "Copied:", () => "Copy this address:");
}

function followLink() {
  const given = new URLSearchParams(location.hash.slice(1));
  const [time, ...picked] = ["step", "why", "not"].map((name) => parseInt(given.get(name)));
  const valid = picked.every(Number.isInteger) && picked[0] !== picked[1];
  show({ time: Number.isInteger(time) ? time : names.opening, picked: valid ? picked : null });
}

// The names in quotes are set in bold, and the two actions in their colours.
function showSentence(sentence, actionNames) {
  const sides = actionNames.map((name) => `"${name}"`);
  const parts = sentence.split(/("[^"]*")/).map((part, index) =>
    index % 2 ? make("b", SIDES[sides.indexOf(part)], part) : part);
  byId("sentence").replaceChildren(...parts);
}

// A few features keep their places, so that the eye can follow one through the episode.
function rowOrder(why) {
  const order = names.features.map((_, index) => index);
  if (!why.shown) return order;
  const kept = view.everyRow ? order : [...why.shown];
  return kept.sort((one, two) => why.worth[two] - why.worth[one]);
}

function showTable(why, actionNames) {
  const order = rowOrder(why);
  const hidden = names.features.length - order.length;
  const extras = [[`${hidden} others`, hidden ? why.others : "0"], ["unexplained", why.unexplained]]
    .filter(([name, worth]) => +worth || (hidden && name !== "unexplained"));
  const worthBar = bars([...order.map((index) => why.worth[index]), ...extras.map(([, worth]) => worth)]);
  const named = (bar, side) => {
    bar.append(make("span", "side", actionNames[side]));
    return bar;
  };
  const worthOf = (text, role) => {
    const bar = worthBar(text, `worth ${SIDES[+(text < 0)]}`);
    bar.append(make("em", "", role));
    return bar;
  };
  const rows = order.map((index) => {
    const error = +why.errors?.[index] ? ` ± ${why.errors[index]}` : "";
    const row = tableRow(names.features[index], {
      gvfs: why.gvfs.map((gvfs, side) => named(gvfBars[index](gvfs[index], SIDES[side]), side)),
      believed: why.delta[index],
      measured: why.measured?.[index] + error,
      verdict: why.verdicts?.[index],
      weight: why.theta[index],
      worth: worthOf(why.worth[index], why.roles[index]),
      when: why.played?.[index] ? timeline(why.played[index]) : [],
    });
    if (names.units[index]) row.cells[0].append(" ", make("span", "muted", `(${names.units[index]})`));
    Object.assign(row.dataset, { role: why.roles[index], verdict: why.verdicts?.[index] ?? "" });
    return row;
  });
  for (const [name, worth] of extras) {
    rows.push(tableRow(name, { worth: worthOf(worth, "") }));
    rows.at(-1).dataset.role = "";
  }
  byId("rows").replaceChildren(...rows);
  byId("total").replaceChildren(tableRow(names.postHoc ? "Return, and the gap" : "Q, and the gap", {
    gvfs: why.q.map((q, side) => named(make("div", `bar ${SIDES[side]}`, make("b", "", q), make("span")), side)),
    measured: why.returned || [],
    worth: make("div", "bar worth", make("b", "", why.gap), make("em", "", names.postHoc ? "" : `residual ${why.residual}`)),
  }));
  byId("method").textContent = why.method;
  byId("more").hidden = !why.shown;
  byId("more").textContent = view.everyRow ? "Show the largest only" : `Show all ${names.features.length} features`;
  byId("more").setAttribute("aria-expanded", view.everyRow);
}

// A bar for each few steps, up or down from a line, and the numbers that sum them up.
function timeline({ worth, total, bars: heights }) {
  const plot = make("div", "timeline", ...heights.map((height) => {
    const bar = make("i", SIDES[+(height < 0)]);
    Object.assign(bar.style, { height: `${Math.abs(height) * 5.5}%`, top: `${50 - Math.max(height, 0) * 5.5}%` });
    return bar;
  }));
  const numbers = [names.postHoc ? "" : `worth ${worth}`, total && `sum ${total}`].filter(Boolean).join("\n");
  return [...(heights.length ? [plot] : []), make("small", "", numbers)];
}

function tableRow(name, cells) {
  const head = Object.assign(make("th", "", name), { scope: "row" });
  return make("tr", "", head, ...COLUMNS.map(([key, className]) => {
    const cell = make("td", className, ...[cells[key] ?? []].flat());
    if (key in LABELS) cell.dataset.label = LABELS[key];
    return cell;
  }));
}

// A row for each feature, under the names of the command's exports and with the page's digits.
function exported(time) {
  const actions = chosen(steps[time]);
  if (!actions) return [];
  const why = comparison(steps[time], actions);
  const [preferred_name, other_name] = actions.map((action) => steps[time].actions[action].name);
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
  ask(picked);
}

// The step's usual two are not kept as a pick, so that other steps go on showing their own.
function ask(picked) {
  show({ picked: `${picked}` === `${steps[view.time].usual}` ? null : picked });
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
for (const jump of jumps) {
  jump.addEventListener("click", () => {
    goTo(+jump.dataset.time);
    if (names.noun === "state") byId("decision").scrollIntoView({ block: "nearest" });
  });
}
byId("link").addEventListener("click", shareLink);
byId("time").addEventListener("input", (event) => goTo(+event.target.value));
byId("swap").addEventListener("click", () => ask(chosen(steps[view.time])?.toReversed()));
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

"use strict";
// Every list is drawn a page at a time, and a tree only once it is opened, so the size of the
// document does not grow with the session. Text goes in through append(), never as markup.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const { session, summary } = report;
const TONES = {
  denied: "red", "would deny": "amber", quarantined: "blue", redirected: "blue", allowed: "green",
  created: "green", deleted: "red", modified: "amber", written: "amber",
};
const CHANGES = ["created", "modified", "written", "deleted"];
const KINDS = { tool: "tool call", agent: "edits" };
const FEW = 6;
const MAX_INDENT = 24;
const MAX_CHARS = 240;

function make(name, className, ...children) {
  const node = document.createElement(name);
  if (className) node.className = className;
  node.append(...children.filter((child) => child));
  return node;
}
const count = (number) => number.toLocaleString("en");
const brief = (number) => number.toLocaleString("en", number < 1e5 ? {} : { notation: "compact", maximumSignificantDigits: 3 });
const faint = (text) => make("span", "faint", text);
const tag = (text, tone = TONES[text]) => make("span", `tag ${tone ?? ""}`, text);
const tally = (number, outcome) => number > 0 && tag(`${count(number)} ${outcome}`, TONES[outcome]);
const isRefusal = (outcome) => outcome === "denied" || outcome === "would deny";

function code(text = "") {
  if (text.length <= MAX_CHARS) return make("code", "", text);
  const more = make("button", "", "…");
  const node = make("code", "", text.slice(0, MAX_CHARS), more);
  more.ariaLabel = "Show all of it";
  more.onclick = () => {
    node.replaceChildren(text);
    node.tabIndex = -1;
    node.focus();
  };
  return node;
}

function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 120000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7200000 ? `${Math.round(ms / 60000)} min` : `${(ms / 3600000).toFixed(1)} h`;
}

// Shows `items` through `draw`, `size` at a time.
function paged(items, size, draw) {
  if (!items.length) return make("p", "empty faint", filter.isSet ? "Nothing matches." : "None.");
  if (items.length <= size) return draw(items);
  const last = Math.ceil(items.length / size) - 1;
  const [body, range] = [make("div"), faint()];
  const moves = { First: () => 0, Previous: (at) => at - 1, Next: (at) => at + 1, Last: () => last };
  let page = 0;
  const goal = (name) => Math.max(0, Math.min(last, moves[name](page)));
  // A disabled button would drop the keyboard's focus.
  const buttons = Object.keys(moves).map((name) => make("button", "", name));
  const show = (wanted) => {
    page = wanted;
    const shown = items.slice(page * size, (page + 1) * size);
    body.replaceChildren(draw(shown));
    range.textContent = `${count(page * size + 1)}–${count(page * size + shown.length)} of ${count(items.length)}`;
    for (const button of buttons) button.ariaDisabled = goal(button.textContent) === page;
  };
  for (const button of buttons) button.onclick = () => show(goal(button.textContent));
  range.role = "status";
  show(0);
  return make("div", "", body, make("p", "pager", range, ...buttons));
}

// The column called `wide` takes the room that is left.
function table(items, size, wide, columns) {
  const names = Object.keys(columns);
  const row = (item) => make("tr", "", ...names.map((name) => make("td", name === wide && "wide", columns[name](item))));
  const head = () => make("thead", "", make("tr", "", ...names.map((name) => make("th", "", name))));
  return paged(items, size, (page) => make("table", "", head(), make("tbody", "", ...page.map(row))));
}

function folded(isOpen, heading, content) {
  const node = make("details", "", make("summary", "", ...heading));
  const fill = () => node.open && node.children.length === 1 && node.append(make("div", "", ...content()));
  node.ontoggle = fill;
  node.open = isOpen;
  fill();
  return node;
}

const filter = { text: "", refusals: false, isSet: false };
const has = (...texts) => !filter.text || texts.some((text) => text?.toLowerCase().includes(filter.text));

// The programs that pass the filter, with those above them.
function programs(command) {
  const isNamed = has(command.line);
  const kept = [];
  let wantedBelow = 0;
  for (let at = command.processes.length - 1; at >= 0; at--) {
    const it = command.processes[at];
    const matches = (isNamed || has(it.line, it.program, it.rule)) && (!filter.refusals || it.denied || isRefusal(it.outcome));
    if (matches || it.level < wantedBelow) {
      kept.push(it);
      wantedBelow = it.level;
    }
  }
  return kept.reverse();
}

function branch(it) {
  const verdict = it.outcome !== "allowed" && tag(`${it.outcome}: ${it.rule}`, TONES[it.outcome]);
  const node = make("li", "", code(it.line), verdict, tally(it.denied, "denied"));
  node.style.marginLeft = `${Math.min(it.level, MAX_INDENT) * 18}px`;
  node.ariaLevel = it.level + 1;
  node.title = `${it.program}, process ${it.pid ?? "not started"}, at +${duration(it.at_ms)}`;
  return node;
}

const tree = (shown) => paged(shown, 50, (page) => make("ul", "tree", ...page.map(branch)));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const near = (path) => (session.workspace && path.startsWith(`${session.workspace}/`) ? path.slice(session.workspace.length + 1) || "./" : path);
const toneOf = (work) => (work.denied ? "red" : work.would_deny ? "amber" : "");

// When it ran within the session, and for how long.
function span(work) {
  const [bar, whole] = [make("i", toneOf(work)), Math.max(session.duration_ms, 1)];
  const length = work.duration_ms ?? whole - work.at_ms;
  bar.style.marginLeft = `min(${(100 * work.at_ms) / whole}%, 100% - 3px)`;
  bar.style.width = `${(100 * length) / whole}%`;
  const track = Object.assign(make("span", "track", bar), { title: `at +${duration(work.at_ms)}` });
  return [track, make("span", "time", duration(length))];
}

// One line of a step: the first few `items`, and a button for the rest.
function some(label, items, draw) {
  if (!items.length) return null;
  const list = make("span", "items", ...items.slice(0, FEW).map(draw));
  if (items.length > FEW) {
    const more = make("button", "", `${count(items.length - FEW)} more`);
    more.onclick = () => {
      list.replaceChildren(...items.map(draw));
      list.tabIndex = -1;
      list.focus();
    };
    list.append(more);
  }
  return make("p", "effect", label, list);
}

// What a step, or an agent outside its steps, was refused, changed and reached.
function effects(work) {
  const refusals = work.denials.map((rule) => some(tag(rule.outcome), rule.targets, (it, at) =>
    make("span", "", faint(`${it.operation} `), code(near(it.target)), it.count > 1 && faint(` ×${count(it.count)}`), !at && faint(" by "), !at && make("b", "", rule.rule))));
  const isListed = (it) => CHANGES.includes(it.change);
  const files = CHANGES.map((change) => some(tag(change), work.changed.filter((it) => it.change === change), (it) => code(near(it.path))));
  const crowds = some(tag("changed", "amber"), work.changed.filter((it) => !isListed(it)), (it) => make("span", "", code(near(it.path)), faint(` ${it.change}`)));
  const kept = work.quarantined > 0 && make("p", "effect", tag("kept", "blue"), faint(`${count(work.quarantined)} in the trash`));
  const hosts = some(tag("reached", "blue"), work.hosts.filter((it) => it.reached), (it) => code(it.host));
  return [...refusals, ...files, crowds, kept, hosts].filter((line) => line);
}

function modelRow(usage) {
  if (!usage || filter.isSet) return null;
  const calls = usage.calls > 1 ? `${count(usage.calls)} calls, ` : "";
  return make("li", "model", code(usage.models.join(", ") || "model"), `${calls}${count(usage.input_tokens)} tokens in, ${count(usage.output_tokens)} out`);
}

function stepRows({ step, shown }) {
  const head = make("div", "head", faint(KINDS[step.kind] ?? step.kind), make("span", "grow", code(step.line)),
    step.duration_ms === null && tag("no end recorded"), ...step.notes.map((note) => tag(note, "amber")), ...span(step));
  const started = shown.length > 0 && folded(false, [faint(plural(shown.length, "program"))], () => [tree(shown)]);
  const number = make("span", "number", String(step.number));
  return [modelRow(step.usage_before), make("li", `step ${toneOf(step)}`, number, head, ...effects(step), started)];
}

const mentions = (work) => has(work.line, ...work.changed.map((it) => it.path), ...work.hosts.map((it) => it.host),
  ...work.denials.flatMap((it) => [it.rule, ...it.targets.map((one) => one.target)]));
const passes = (work, shown) => shown.length > 0 || (mentions(work) && (!filter.refusals || work.denied + work.would_deny > 0));

function stepList(command, steps, shown) {
  const [routine, listed] = [true, false].map((wanted) => steps.filter(({ step }) => step.is_routine === wanted));
  const list = (ending) => (page) => make("ol", "steps", ...page.flatMap(stepRows), page.at(-1) === listed.at(-1) && ending());
  const own = effects(command);
  return [
    listed.length > 0 && paged(listed, 50, list(() => modelRow(command.usage_after))),
    routine.length > 0 && folded(false, [faint(`${plural(routine.length, "step")} that changed nothing`)], () => [paged(routine, 50, list(() => null))]),
    own.length + shown.length > 0 && folded(own.length > 0, [faint("Outside its steps")], () => [make("div", "own", ...own), shown.length > 0 && tree(shown)]),
  ];
}

function commandRow({ command, number, shown, steps }, isOpen) {
  const ending = command.exit_code === null ? tag("no end recorded") : command.exit_code !== 0 && tag(`exit ${command.exit_code}`);
  const heading = [
    faint(String(number)), make("code", "grow", command.line.slice(0, MAX_CHARS)),
    tally(command.denied, "denied"), tally(command.would_deny, "would deny"), ...command.notes.map((note) => tag(note, "amber")),
    ending, ...span(command),
  ];
  const plain = () => [shown.length ? tree(shown) : make("p", "about", code(command.line))];
  return folded(isOpen, heading, () => (steps.length ? stepList(command, steps, shown) : plain()));
}

const sections = {
  timeline() {
    const stepsOf = (command) => (command.steps ?? []).map((step) => ({ step, shown: programs(step) })).filter(({ step, shown }) => passes(step, shown));
    const rows = report.commands
      .map((command, index) => ({ command, number: index + 1, shown: programs(command), steps: stepsOf(command) }))
      .filter(({ command, shown, steps }) => steps.length || passes(command, shown));
    const opened = rows.length === 1 ? rows[0] : rows.find(({ steps }) => steps.length) ?? rows.find(({ command }) => toneOf(command));
    return paged(rows, 25, (page) => make("div", "", ...page.map((row) => commandRow(row, row === opened))));
  },
  denials() {
    const rules = report.denials
      .map((it) => (has(it.rule, it.source) ? it : { ...it, targets: it.targets.filter((one) => has(one.target, one.operation)) }))
      .filter((it) => it.targets.length);
    const draw = (it) => {
      const [first] = it.targets;
      const example = `${first.operation} ${first.target.slice(0, MAX_CHARS)}`;
      const others = it.targets.length > 1 && faint(`and ${count(it.targets.length - 1)} more`);
      const total = it.targets.reduce((sum, one) => sum + one.count, 0);
      return folded(false, [make("b", "", it.rule), make("code", "grow", example), others, tally(total, it.outcome)], () => [
        make("p", "about", code(it.source), faint(it.message)),
        table(it.targets, 25, "Target", { Operation: (one) => one.operation, Target: (one) => code(one.target), Times: (one) => count(one.count) }),
      ]);
    };
    return paged(rules, 25, (page) => make("div", "", ...page.map(draw)));
  },
  hosts: () => table(report.hosts.filter((it) => has(it.host, ...it.rules) && (!filter.refusals || it.denied + it.would_deny)), 10, "Host", {
    Host: (it) => Object.assign(code(it.host), { title: it.rules.join(", ") }),
    Ports: (it) => it.ports.slice(0, 3).join(", ") + (it.ports.length > 3 ? ", …" : ""),
    Reached: (it) => count(it.reached),
    Verdict: (it) => tally(it.denied, "denied") || tally(it.would_deny, "would deny") || tag("allowed"),
  }),
  changed: () => table(report.changed.filter((it) => !filter.refusals && has(it.path, it.change)), 10, "Path", {
    Path: (it) => code(it.path), Change: (it) => tag(it.change),
  }),
  quarantined: () => table(report.quarantined.filter((it) => !filter.refusals && has(it.path, it.token)), 10, "Path", {
    Path: (it) => code(it.path), "Lost by": (it) => it.operation, "Trash token": (it) => code(it.token),
  }),
  redactions: () => table(report.redactions.filter((it) => !filter.refusals && has(it.kind)), 10, "Kind", {
    Kind: (it) => code(it.kind), Stream: (it) => it.stream, Times: (it) => count(it.count),
  }),
  events() {
    const [type, outcome, command] = ["type", "outcome", "command"].map((id) => byId(id).value);
    const rows = report.events.filter((it) =>
      (!type || it.type === type) && (!outcome || it.outcome === outcome) && (!command || it.command === command - 1) &&
      (!filter.refusals || isRefusal(it.outcome)) && has(it.target, it.rule, it.program, it.type));
    byId("status").textContent = `${count(rows.reduce((sum, it) => sum + (it.times ?? 1), 0))} of ${count(summary.events)} events`;
    return table(rows, 50, "Target", {
      At: (it) => faint(`+${(it.at_ms / 1000).toFixed(3)}`), Type: (it) => it.type, Target: (it) => make("span", "", code(it.target), it.times && faint(` ×${count(it.times)}`)),
      Program: (it) => Object.assign(code(it.program?.split("/").pop()), { title: it.program ?? "" }),
      Rule: (it) => it.rule, Outcome: (it) => it.outcome !== "noted" && tag(it.outcome),
    });
  },
};

const draw = (name) => byId(name).lastElementChild.replaceChildren(sections[name]());
function drawAll() {
  filter.text = byId("search").value.trim().toLowerCase();
  filter.refusals = byId("refusals").checked;
  filter.isSet = Boolean(filter.text) || filter.refusals;
  Object.keys(sections).forEach(draw);
}

document.title = `agentsh report ${session.id}`;
byId("session").append(session.id);
const facts = {
  Started: `${session.started.slice(0, 19).replace("T", " ")} UTC`,
  [session.ended ? "Lasted" : "So far"]: duration(session.duration_ms),
  Policy: session.policy, Mode: session.mode, Workspace: code(session.workspace),
  Model: summary.usage.calls > 0 && make("span", "", code(summary.usage.models.join(", ")), ` ${plural(summary.usage.calls, "call")}`),
  "Not enforced": session.rehearsal && tag(session.rehearsal, "amber"),
};
for (const [name, value] of Object.entries(facts)) {
  if (value) byId("facts").append(make("div", "", make("dt", "", name), make("dd", "", value)));
}
byId("warnings").append(...report.warnings.map((text) => make("p", "warning", text)));
const cards = [
  summary.steps ? ["timeline", "steps", summary.steps] : ["timeline", "commands", summary.commands],
  ...(summary.usage.calls ? [["timeline", "tokens in", summary.usage.input_tokens], ["timeline", "tokens out", summary.usage.output_tokens]] : []),
  ["timeline", "programs", summary.programs], ["denials", "denied", summary.denied],
  ...(summary.would_deny ? [["denials", "would deny", summary.would_deny]] : []),
  ["hosts", "hosts", summary.hosts], ["changed", "file changes", summary.changed],
  ["quarantined", "quarantined", summary.quarantined], ["redactions", "redacted", summary.redacted], ["events", "events", summary.events],
];
for (const [id, label, number] of cards) {
  byId("cards").append(Object.assign(make("a", number > 0 && TONES[label], make("b", "", brief(number)), label), { href: `#${id}`, title: count(number) }));
}
for (const key of ["type", "outcome"]) {
  byId(key).append(...[...new Set(report.events.map((it) => it[key]))].sort().map((value) => new Option(value)));
}
for (const id of ["type", "outcome", "command"]) byId(id).oninput = () => draw("events");
for (const id of ["search", "refusals"]) byId(id).oninput = drawAll;
document.onkeydown = (event) => {
  if (event.key === "/" && event.target !== byId("search") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    byId("search").focus();
  }
};
drawAll();

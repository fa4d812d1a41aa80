// The page's sections, and the state that joins them: a rank, a range of time and a moment.

const RUN = DATA.run;
const RANK_WORD = RUN.source === "snapshot" ? "device" : "rank";
const SMALLEST_ZOOM = 10;
const STEP_BUTTONS = 8;
const FAR_CAPACITY = 3; // a capacity this many times the peak would flatten the chart
const state = { grouping: "module", place: "device", charts: [] };

function showVerdict() {
  const rank = RUN.ranks[DATA.worst];
  document.title = `${DATA.title}: ${DATA.headline}`;
  byId("title").textContent = `\u00b7 ${DATA.title}`;
  Object.assign(byId("verdict"), { textContent: DATA.headline, className: { true: "good", false: "bad" }[rank.fits] ?? "" });
  byId("scope").textContent = DATA.scope;
  byId("cause").textContent = DATA.cause ?? "";
  byId("warnings").append(...DATA.warnings.map((text) => el("p", { className: "warning" }, text)));
  const figures = [
    ["Peak allocated", rank.peak_allocated_bytes], ["Peak reserved", rank.peak_reserved_bytes],
    ["Context and communicators", rank.overhead_bytes], ["Device", RUN.device?.memory_bytes],
    ["Headroom", rank.headroom_bytes], ["Host peak", rank.host_peak_bytes],
  ];
  for (const [name, size] of figures) {
    if (size) byId("figures").append(el("div", {}, el("dt", {}, name), el("dd", {}, bytes(size))));
  }
}

function showRanks() {
  const memory = RUN.device?.memory_bytes ?? 0;
  const whole = Math.max(memory, 1, ...RUN.ranks.map((rank) => rank.peak_reserved_bytes + rank.overhead_bytes)) * 1.005;
  const legend = new Map();
  byId("ranks").append(...RUN.ranks.map((rank, index) => {
    const parts = [
      ...inStackingOrder(Object.keys(rank.at_peak)).map((role) => [roleName(role), roleColor(role), rank.at_peak[role]]),
      ["cached", `${theme("muted")}44`, rank.peak_reserved_bytes - rank.peak_allocated_bytes],
      ["context", theme("muted"), rank.overhead_bytes],
    ].filter(([, , size]) => size > 0);
    parts.forEach(([name, color]) => legend.set(name, color));
    const bar = stackedBar(parts, whole);
    if (memory) bar.append(el("span", { className: "limit", title: `device: ${bytes(memory)}`, style: `left:${(100 * memory) / whole}%` }));
    const headroom = rank.headroom_bytes == null ? "" : `${bytes(Math.abs(rank.headroom_bytes))} ${rank.fits ? "to spare" : "short"}`;
    return el("button", { className: "rank", onclick: () => selectRank(index) },
      span("", `${RANK_WORD} ${rank.rank}`, index === DATA.worst && RUN.ranks.length > 1 ? span("badge", "worst") : null),
      bar,
      span("number", `${bytes(rank.peak_reserved_bytes)} reserved`),
      span(`number ${rank.fits ? "good" : "bad"}`, headroom));
  }));
  if (RUN.source === "snapshot") byId("ranks-title").textContent = "Devices at their peaks";
  byId("ranks-legend").append(...[...legend].map(([name, color]) => legendEntry(name, color)));
  if (memory) byId("ranks-legend").append(span("", el("b", {}, "|"), " device size"));
}

function showFragmentation(rank, isWorst) {
  const share = (size) => `${((100 * size) / Math.max(rank.peak_reserved_bytes, 1)).toFixed(1)}%`;
  const rows = [
    ["Reserved beyond the most ever in use", rank.fragmentation_bytes],
    ["Freed, but still held by another stream", rank.peak_active_bytes - rank.peak_allocated_bytes],
    ["Rounding inside the blocks alive at the peak", rank.rounding_bytes],
  ].map(([name, size]) => [name, bytes(size), share(size)]);
  const notes = [`Allocator settings: ${rank.alloc_conf || "default"}.`];
  if (rank.flushes) notes.push(`A full device flushes the cache ${counted(rank.flushes, "time")}; red ticks under the chart show when.`);
  if (isWorst && DATA.expandable_reserved_bytes != null) {
    const saved = rank.peak_reserved_bytes - DATA.expandable_reserved_bytes;
    const effect = saved ? `${bytes(Math.abs(saved))} ${saved > 0 ? "less" : "more"}` : "the same";
    notes.push(`Replayed with expandable_segments:True, the same requests reserve ${bytes(DATA.expandable_reserved_bytes)}: ${effect}.`);
  }
  byId("fragmentation").replaceChildren(
    table([[""], ["Size", "number"], ["Of reserved", "number"]], rows), ...notes.map((note) => el("p", {}, note)));
}

function showGrowth(rank) {
  const rows = rank.growth.map((growth) => [
    `+${bytes(growth.bytes_per_step)}`, growth.memory,
    el("span", { title: `${growth.op} ${growth.module}` }, growth.where, growth.called_from.length ? span("muted", ` from ${growth.called_from.at(-1)}`) : null),
    growth.held_at ?? "",
  ]);
  const columns = [["Per step", "number"], ["Memory", "keep"], ["Made at", "code"], ["Likely kept by", "code"]];
  const explanation = rows.length
    ? "More tensors from these lines are alive after each step than after the one before. Something keeps them, such as a list of losses or outputs."
    : rank.growth_checked ? "Nothing grows: no line's tensors pile up from one step to the next." : "Growth shows only over three whole steps, and fewer were seen.";
  byId("growth").replaceChildren(rows.length ? table(columns, rows) : "", el("p", { className: "muted" }, explanation));
}

function showAssumptions(rank) {
  const times = (count) => (count > 1 ? count.toLocaleString("en") : "");
  if (RUN.source !== "dry_run") byId("assumptions-title").textContent = "What cannot be known from this recording";
  const rows = [
    ...(rank.overhead_bytes && rank.overhead_source ? [["context and communicators", rank.overhead_source, ""]] : []),
    ...rank.assumptions.map(({ where, what, count }) => [where, what, times(count)]),
    ...rank.held_back.map(({ what, path, count }) => [path ?? "", `Held back: ${what}`, times(count)]),
  ];
  byId("assumptions").replaceChildren(
    rows.length ? table([["Where", "code"], ["What"], ["Times", "number"]], rows) : el("p", { className: "muted" }, "Nothing was guessed."));
}

async function selectRank(index) {
  const rank = RUN.ranks[index], number = DATA.timeline_of_rank[index];
  state.rank = rank;
  [...byId("ranks").children].forEach((row, position) => (row.ariaPressed = String(position === index)));
  for (const label of document.querySelectorAll(".which-rank")) label.textContent = `\u00b7 ${RANK_WORD} ${rank.rank}`;
  showFragmentation(rank, index === DATA.worst);
  showGrowth(rank);
  showAssumptions(rank);
  byId("over-time").hidden = byId("at-moment").hidden = number == null;
  byId("no-timeline").hidden = number != null;
  byId("no-timeline").textContent =
    `This rank's timeline was left out to keep the file small. For it, run: dryfit report ${RUN.path}/rank_${rank.rank} --html FILE`;
  if (number == null) return;

  const timeline = await loadTimeline(DATA.timelines[number]);
  if (state.rank !== rank) return;
  Object.assign(state, { timeline, moment: timeline.device.peak, place: "device" });
  const has = (field) => timeline.kinds.some((kind) => kind[field]);
  state.groupings = [["By module", "module", has("module")], ["By operator", "operator", has("op")], ["By source line", "line", true], ["By role", "role", has("dtype")]]
    .filter(([, , known]) => known);
  if (!state.groupings.some(([, name]) => name === state.grouping)) state.grouping = "line";
  const phases = [...PHASE_COLORS.keys()].filter((phase) => timeline.phases.some(({ name }) => name === phase));
  byId("phases").replaceChildren(...phases.map((phase) => legendEntry(phase, phaseColor(phase))));
  byId("fold").parentElement.hidden = !has("module");
  Object.assign(byId("slider"), { min: timeline.first, max: timeline.last });
  state.range = [timeline.first, timeline.last];
  byId("to-capacity").checked = rank.usable_bytes < FAR_CAPACITY * timeline.device.top;
  byId("to-capacity").parentElement.hidden = rank.usable_bytes == null;
  makeCharts();
  pick(state.moment);
  document.body.dataset.ready = rank.rank;
}

function makeCharts() {
  const { timeline, rank } = state, actions = { zoom, pick, moment: () => state.moment };
  state.charts.forEach((chart) => chart.plot.destroy());
  byId("host-chart").replaceChildren();
  byId("host-legend").replaceChildren();
  state.charts = [new Chart(timeline, "device", rank.usable_bytes ?? 0, actions)];
  if (timeline.host.top) state.charts.push(new Chart(timeline, "host", 0, actions));
  else byId("host-chart").append(el("p", { className: "muted" }, RUN.source === "dry_run" ? "No host tensors." : "Host memory was not recorded."));
  byId("charts").style.gridTemplateColumns = timeline.host.top || innerWidth <= 900 ? "" : "1fr 130px";
  zoom(...state.range);
}

function zoom(from, to) {
  const { first, last, steps } = state.timeline;
  from = Math.max(first, Math.min(from, last - SMALLEST_ZOOM));
  to = Math.min(last, Math.max(to, from + SMALLEST_ZOOM));
  state.range = [from, to];
  state.charts.forEach((chart) => chart.show(from, to));
  const ranges = [["Whole run", [first, last]], ...steps.slice(0, STEP_BUTTONS).map(({ step, start, end }) => [`Step ${step + 1}`, [start, end]])];
  const current = ranges.find(([, range]) => range[0] === from && range[1] === to)?.[1];
  choices(byId("zooms"), ranges, current, (range) => zoom(...range));
}

function pick(moment = state.moment, place = state.place) {
  const { timeline } = state;
  Object.assign(state, { moment, place });
  const when = moment === timeline[place].peak ? "at the peak" : `at event ${moment.toLocaleString("en")}`;
  const phase = timeline.describe(moment);
  byId("moment").textContent = `${when}${phase ? ` (${phase})` : ""}: ${bytes(timeline[place].live[moment])} on the ${place}`;
  byId("slider").value = moment;
  choices(byId("groupings"), state.groupings, state.grouping, (grouping) => {
    state.grouping = grouping;
    pick();
  });
  choices(byId("places"), timeline.host.top ? [["Device", "device"], ["Host", "host"]] : [], place, (other) => pick(moment, other));
  const view = { grouping: state.grouping, fold: byId("fold").checked, filter: byId("filter").value, limit: GROUPS_AT_FIRST };
  showAlive(timeline.aliveAt(place, moment), view);
  state.charts.forEach((chart) => chart.refresh());
}

byId("slider").oninput = () => pick(Number(byId("slider").value));
byId("to-peak").onclick = () => pick(state.timeline[state.place].peak);
byId("fold").onchange = byId("filter").oninput = () => pick();
byId("to-capacity").onchange = makeCharts;
addEventListener("resize", () => state.timeline && makeCharts());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => state.timeline && makeCharts());

showVerdict();
showRanks();
selectRank(DATA.worst);

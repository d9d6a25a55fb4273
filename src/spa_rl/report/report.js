// The episode viewer. Text from a run only ever goes into textContent.
const FIGURES = ["credit", "grounding", "paid", "reward", "advantage"];
const ENTRIES_AT_ONCE = 100;
// What is shown. The address holds whatever differs from this.
const START = { set: "test", round: "all", show: "all", search: "", episode: "", turn: "1" };

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function unpack(encoded) {
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function filtersFor(entries, findings, isTest) {
  const last = (entry) => entry.sides.at(-1);
  const fails = (entry) => last(entry).score !== null && !last(entry).solved;
  const change = ({ sides: [a, b] }) => (b && a.score !== null && b.score !== null ? b.score - a.score : 0);
  const paired = entries.some((entry) => entry.sides.length > 1);
  const filters = new Map([["all", () => true]]);
  filters.set("solved", (entry) => last(entry).solved).set(paired ? "still failing" : "failing", fails);
  if (paired) filters.set("improved", (entry) => change(entry) > 0).set("worsened", (entry) => change(entry) < 0);
  for (const finding of isTest ? findings : []) {
    const tasks = new Set(finding.tasks);
    filters.set(`fails with ${finding.word}`, (entry) => tasks.has(entry.task) && fails(entry));
  }
  const labelled = (side) => side.causes.map((cause) => (isTest ? `${side.name.toLowerCase()}: ${cause}` : cause));
  const causesOf = (entry) => entry.sides.flatMap(labelled);
  for (const label of [...new Set(entries.flatMap(causesOf))].sort()) {
    filters.set(label, (entry) => causesOf(entry).includes(label));
  }
  return filters;
}

// Returns a function that ranks an entry: the task of that number comes first, then matches in the instruction, and then
// matches anywhere. It gives null for no match. Words in quotation marks must stand together.
function searchFor(query, lowerTexts) {
  const phrase = query.trim().toLowerCase();
  if (!phrase) return () => 0;
  const number = phrase.match(/^(?:task\s*|#)?(\d+)$/)?.[1];
  const words = [...phrase.matchAll(/"([^"]+)"|\S+/g)].map((match) => match[1] ?? match[0]);
  const [hasPhrase, ...hasWord] = [phrase, ...words].map((word) => lowerTexts.map((text) => text.includes(word)));
  return (entry) => {
    if (number && entry.task === Number(number)) return 0;
    const texts = [entry.instruction, ...entry.sides.flatMap((side) => side.turns.flatMap((turn) => turn.slice(0, 2)))];
    if (texts.some((text) => hasPhrase[text])) return hasPhrase[entry.instruction] ? 1 : 3;
    if (number) return null;
    if (hasWord.every((has) => has[entry.instruction])) return 2;
    return hasWord.every((has) => texts.some((text) => has[text])) ? 4 : null;
  };
}

const score = (side) => (side.score === null ? "no score" : side.score.toFixed(0));
const turnsOf = (entry) => Math.max(0, ...entry.sides.map((side) => side.turns.length));

function outcomeLine(side) {
  const line = element("div");
  // "missing option" says nothing beside "missing option: size".
  const causes = side.causes.filter((cause) => !side.causes.some((other) => other.startsWith(`${cause}: `)));
  line.append(element("b", `${side.name}: ${score(side)}`), ["", ...(side.solved ? ["solved"] : causes)].join(" · "));
  if (side.error) line.append(element("div", side.error, "fault"));
  if (side.judgement) line.append(element("div", `The judge: ${side.judgement}`, "judgement"));
  return line;
}

function withImages(text, images) {
  const page = element("pre", "", "observation");
  // Every second piece is the hash in an image's mark.
  text.split(/<image:([0-9a-f]{32})>/).forEach((piece, at) => {
    if (at % 2 === 0) page.append(piece);
    else page.append(images[piece] ? Object.assign(element("img"), { src: images[piece], alt: "An image" }) : "<image>");
  });
  return page;
}

function card(side, number, isOpen, { texts, images }) {
  const box = element("div", "", number < side.turns.length ? "turn" : "turn ended");
  box.append(element("b", side.name), " ");
  if (number >= side.turns.length) {
    box.append(element("small", "had ended"));
    return box;
  }
  const [observation, reply, fault, history, ...figures] = side.turns[number];
  const known = figures.flatMap((value, at) => (value === null ? [] : [`${FIGURES[at]} ${value}`]));
  known.push(...Object.entries(side.audit ?? {}).map(([name, turns]) => `${name} ${turns[number]}`));
  box.append(element("small", [`Turn ${number + 1}`, ...known].join(" · ")), " ", element("small", texts[fault], "fault"));
  if (isOpen && texts[history]) box.append(element("p", texts[history], "history"));
  if (isOpen) box.append(withImages(texts[observation], images));
  box.append(element("pre", texts[reply], "reply"));
  return box;
}

class Viewer {
  constructor(root, data) {
    this.root = root;
    this.data = data;
    this.lowerTexts = data.texts.map((text) => text.toLowerCase());
    this.filters = {
      test: filtersFor(data.test, data.findings, true),
      training: filtersFor(data.training, [], false),
      audited: filtersFor(data.audited, [], false),
    };
    this.control("set").onchange = ({ target }) => this.choose({ set: target.value, round: "all", show: "all" });
    this.control("round").onchange = ({ target }) => this.choose({ round: target.value });
    this.control("show").onchange = ({ target }) => this.choose({ show: target.value });
    this.control("search").oninput = ({ target }) => this.choose({ search: target.value });
    this.control("back").onclick = (event) => this.goToTurn(this.turn - 1, event);
    this.control("forward").onclick = (event) => this.goToTurn(this.turn + 1, event);
    this.control("parting").onclick = (event) => this.goToTurn(this.entry.parting ?? this.turn, event);
    this.part("entries").onkeydown = (event) => this.moveInList(event);
    addEventListener("hashchange", () => this.followAddress());
    // A link to the address that is already there changes no hash.
    for (const link of root.parentElement.querySelectorAll("a[href^='#']")) {
      link.addEventListener("click", () => link.href === location.href && this.followAddress());
    }
    this.followAddress();
  }

  control(name) {
    return this.root.querySelector(`[name=${name}]`);
  }

  part(name) {
    return this.root.querySelector(`.${name}`);
  }

  address(changes = {}) {
    const fields = Object.entries({ ...this.state, ...changes }).filter(([key, value]) => value !== START[key]);
    return `#${new URLSearchParams([["run", this.root.dataset.run], ...fields])}`;
  }

  followAddress() {
    const fields = new URLSearchParams(location.hash.slice(1));
    const isOurs = fields.get("run") === this.root.dataset.run;
    if (this.state && !isOurs && location.hash) return;
    this.state = Object.fromEntries(Object.entries(START).map(([key, value]) => [key, (isOurs && fields.get(key)) || value]));
    this.showList();
    if (!isOurs) return;
    this.root.scrollIntoView();
    if (!this.entry || !(fields.has("episode") || fields.has("turn"))) return;
    this.part("player").scrollIntoView({ block: "nearest" });
    this.control("forward").focus({ preventScroll: true });
  }

  choose(changes) {
    Object.assign(this.state, changes, { episode: "", turn: "1" });
    this.showList();
    history.replaceState(null, "", this.address({ episode: this.entry?.id ?? "" }));
  }

  // The list is one stop for the Tab key, however long it is.
  moveInList(event) {
    const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  }

  // A click from the keyboard has no count. The page scrolls only then, so nothing moves from under the mouse.
  showPlayerAfter(click) {
    if (click.detail === 0) this.part("player").scrollIntoView({ block: "nearest" });
  }

  open(entry, click) {
    Object.assign(this.state, { episode: entry.id, turn: "1" });
    history.pushState(null, "", this.address());
    this.showEpisode();
    this.showPlayerAfter(click);
    this.control("forward").focus({ preventScroll: true });
  }

  goToTurn(number, click) {
    if (number < 0 || number >= turnsOf(this.entry)) return;
    Object.assign(this.state, { episode: this.entry.id, turn: String(number + 1) });
    history.replaceState(null, "", this.address());
    this.showEpisode();
    this.showPlayerAfter(click);
  }

  revealTurn() {
    const row = this.part("current");
    const box = this.part("turns");
    if (row) box.scrollTop = Math.min(row.offsetTop, row.offsetTop + row.offsetHeight - box.clientHeight + 8);
  }

  // An address may name what this report lacks. The first choice then stands in.
  offer(name, choices) {
    if (!choices.includes(this.state[name])) this.state[name] = choices[0];
    this.control(name).replaceChildren(...choices.map((choice) => new Option(choice, choice)));
    this.control(name).value = this.state[name];
  }

  showList() {
    const state = this.state;
    if (!Object.hasOwn(this.filters, state.set)) state.set = "test";
    const entries = this.data[state.set];
    this.control("set").value = state.set;
    this.control("search").value = state.search;
    this.control("round").parentElement.hidden = state.set !== "training";
    this.offer("round", ["all", ...new Set(entries.flatMap((entry) => (entry.round ? [String(entry.round)] : [])))]);
    this.offer("show", [...this.filters[state.set].keys()]);

    const rankOf = searchFor(state.search, this.lowerTexts);
    this.shown = entries
      .filter(this.filters[state.set].get(state.show))
      .filter((entry) => state.round === "all" || String(entry.round) === state.round)
      .map((entry) => [rankOf(entry), entry])
      .filter(([rank]) => rank !== null)
      .sort(([a], [b]) => a - b)
      .map(([, entry]) => entry);

    const place = this.shown.findIndex((entry) => entry.id === state.episode);
    const lost = state.episode && place < 0 ? ` The address names episode ${state.episode}, which is not among them.` : "";
    this.part("count").textContent = `${this.shown.length} of ${entries.length} episodes.${lost}`;
    this.part("entries").replaceChildren();
    this.listEntries(Math.max(place, 0) + ENTRIES_AT_ONCE);
    this.showEpisode();
    this.part("entries").scrollTop = this.part("entries").children[place]?.offsetTop ?? 0;
  }

  listEntries(count) {
    const list = this.part("entries");
    const first = list.childElementCount;
    for (const entry of this.shown.slice(first, first + count)) {
      const link = Object.assign(element("a"), { tabIndex: -1 });
      link.href = this.address({ episode: entry.id, turn: "1" });
      link.append(element("b", `${entry.label}: ${entry.sides.map(score).join(" to ")}`));
      link.append(element("span", this.data.texts[entry.instruction]));
      link.onclick = (event) => {
        if (event.ctrlKey || event.metaKey || event.shiftKey) return;
        event.preventDefault();
        this.open(entry, event);
      };
      list.append(link);
    }
    const listed = list.childElementCount;
    if (listed === this.shown.length) return;
    const more = list.appendChild(element("button", `List more of the other ${this.shown.length - listed}`));
    more.tabIndex = -1;
    more.onclick = () => {
      more.remove();
      this.listEntries(ENTRIES_AT_ONCE);
      list.children[listed].focus();
    };
  }

  showEpisode() {
    const entry = this.shown.find(({ id }) => id === this.state.episode) ?? this.shown[0];
    this.entry = entry;
    this.part("episode").hidden = !entry;
    if (!entry) return;
    const length = turnsOf(entry);
    this.turn = Math.max(0, Math.min((parseInt(this.state.turn) || 1) - 1, length - 1));
    this.root.querySelectorAll(".entries a").forEach((link, at) => {
      link.ariaCurrent = this.shown[at] === entry;
      link.tabIndex = this.shown[at] === entry ? 0 : -1;
    });
    this.root.querySelector("h3").textContent = entry.label;
    this.part("instruction").textContent = this.data.texts[entry.instruction];
    this.part("outcomes").replaceChildren(...entry.sides.map(outcomeLine));
    this.part("place").textContent = length ? `Turn ${this.turn + 1} of ${length}` : "No turn was played";
    // A button that is really disabled would lose the focus.
    this.control("back").ariaDisabled = this.turn === 0;
    this.control("forward").ariaDisabled = this.turn >= length - 1;
    const parting = this.control("parting");
    parting.hidden = entry.sides.length < 2 || !length;
    parting.ariaDisabled = entry.parting === null;
    parting.textContent = entry.parting === null ? "Both act alike" : `They first differ at turn ${entry.parting + 1}`;
    this.part("turns").replaceChildren(...Array.from({ length }, (_, number) => this.row(number)));
    this.revealTurn();
  }

  row(number) {
    const isOpen = number === this.turn;
    const row = element("div", "", isOpen ? "sides current" : "sides");
    if (number === this.entry.parting) row.append(element("p", "Here they first differ", "parting"));
    row.append(...this.entry.sides.map((side) => card(side, number, isOpen, this.data)));
    if (!isOpen) row.onclick = (event) => this.goToTurn(number, event);
    return row;
  }
}

// The address says where to look, and the browser's own memory of the scroll would undo that.
if (location.hash.startsWith("#run=")) history.scrollRestoration = "manual";
document.querySelectorAll(".viewer").forEach(async (root) => {
  new Viewer(root, await unpack(root.dataset.episodes));
  dispatchEvent(new Event("viewerready"));
});

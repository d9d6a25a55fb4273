// The episode viewer. Text from a run only ever goes into textContent.
const FIGURES = ["progress", "grounding", "reward", "advantage"];

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function unpack(encoded) {
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function filtersFor(entries) {
  const change = ({ sides: [a, b] }) => (b && a.outcome !== null && b.outcome !== null ? b.outcome - a.outcome : 0);
  const filters = new Map([["all", () => true]]);
  const paired = entries.some((entry) => entry.sides.length > 1);
  if (paired) {
    filters.set("improved", (entry) => change(entry) > 0).set("worsened", (entry) => change(entry) < 0);
  }
  for (const side of paired ? [1, 0] : [0]) {
    for (const cause of new Set(entries.flatMap((entry) => entry.sides[side]?.causes ?? []))) {
      const label = paired ? `${side ? "final" : "baseline"}: ${cause}` : cause;
      filters.set(label, (entry) => entry.sides[side]?.causes.includes(cause));
    }
  }
  return filters;
}

const score = (side) => (side.outcome === null ? "no reward" : (100 * side.outcome).toFixed(0));

async function startViewer(root) {
  const data = await unpack(root.dataset.episodes);
  const [set, filter, episode, back, forward] = root.querySelectorAll("select, button");
  let filters, shown, current;

  function chooseSet() {
    filters = filtersFor(data[set.value]);
    filter.replaceChildren(...[...filters.keys()].map((name) => new Option(name)));
    chooseFilter();
  }

  function chooseFilter() {
    shown = data[set.value].filter(filters.get(filter.value));
    const options = document.createDocumentFragment();
    for (const entry of shown) options.append(new Option(`task ${entry.task}: ${entry.sides.map(score).join(" to ")}`));
    episode.replaceChildren(options);
    showTurn(0);
  }

  function showTurn(number) {
    const sides = shown[episode.selectedIndex]?.sides ?? [];
    const length = Math.max(0, ...sides.map((side) => side.turns.length));
    current = number;
    back.disabled = number === 0;
    forward.disabled = number >= length - 1;
    const place = length ? ` Turn ${number + 1} of ${length}.` : "";
    root.querySelector("[role=status]").textContent = `${shown.length} of ${data[set.value].length} episodes.${place}`;
    root.querySelector(".sides").replaceChildren(...sides.map(column));
  }

  function column(side) {
    const box = element("div");
    box.append(element("h3", [`${side.name}: ${score(side)}`, ...side.causes].join(", ")));
    side.turns.forEach(([page, reply, fault, ...figures], number) => {
      const turn = element("div", "", number === current ? "turn current" : "turn");
      const known = figures.flatMap((value, at) => (value === null ? [] : [`${FIGURES[at]} ${value}`]));
      turn.append(element("small", [`Turn ${number + 1}`, ...known].join(" · ") + " "));
      turn.append(element("small", data.texts[fault], "fault"));
      if (number === current) turn.append(element("pre", data.texts[page], "page"));
      else turn.onclick = () => showTurn(number);
      turn.append(element("pre", data.texts[reply], "reply"));
      box.append(turn);
    });
    return box;
  }

  set.onchange = chooseSet;
  filter.onchange = chooseFilter;
  episode.onchange = () => showTurn(0);
  back.onclick = () => showTurn(current - 1);
  forward.onclick = () => showTurn(current + 1);
  chooseSet();
}

document.querySelectorAll(".viewer").forEach(startViewer);

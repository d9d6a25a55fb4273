// Plays a visit's clicks in order and in place, and makes the browser's Back play the page's own way back.
// With no script, the forms still work.
const turnOf = (page) => Number(page.querySelector("[name=turn]")?.value);
const depthOf = (page) => Number(page.getElementById("visit")?.dataset.depth ?? 0);
const historyDepth = () => history.state?.depth ?? 0;

// Where each page on the way here was scrolled to, by depth.
const scrolled = [];
// The label that was last clicked on each of those pages.
const clicked = [];
let queue = Promise.resolve();
let waiting = 0;

function tell(text) {
  document.getElementById("notice")?.replaceChildren(text);
}

function enqueue(work) {
  waiting += 1;
  document.documentElement.ariaBusy = true;
  queue = queue
    .then(work)
    .catch(() => tell("The shop did not answer. Reload to see where the visit stands."))
    .then(alignHistory)
    .then(() => {
      waiting -= 1;
      document.documentElement.ariaBusy = waiting > 0;
    });
}

// Says whether the action was played.
async function play(fields) {
  const body = new URLSearchParams(fields);
  const label = body.get("label");
  if (label === "Buy Now") tell("Buying. The first purchase can take a few seconds, while the shop loads its scorer.");
  const response = await fetch(location.pathname, { method: "POST", body });
  const address = new URL(response.url);
  if (address.pathname !== location.pathname) {
    location.assign(address);
    return new Promise(() => {});
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const played = response.ok && !address.searchParams.has("dropped");
  if (played && page.querySelector(".option") && depthOf(page) === depthOf(document)) showChoice(page);
  else showPage(page, label);
  return played;
}

// The buttons stay, and so do the focus, the scroll and a click that is half made.
function showChoice(page) {
  const options = page.querySelectorAll(".option");
  document.querySelectorAll(".option").forEach((option, at) => (option.ariaPressed = options[at].ariaPressed));
  document.querySelector("[name=turn]").value = turnOf(page);
  document.getElementById("status").replaceWith(page.getElementById("status"));
  tell(page.getElementById("notice").textContent);
}

// The keyboard stays on the pager while it turns pages. On going back, it returns to the button that led away.
function placeToFocus(page, label) {
  const enabled = (value) => [...page.querySelectorAll("button:enabled")].find((button) => button.value === value);
  if (page.getElementById("pager") && document.getElementById("pager")) {
    return enabled(label) ?? page.querySelector(".card");
  }
  return depthOf(page) < depthOf(document) && clicked[depthOf(page)] ? enabled(clicked[depthOf(page)]) : null;
}

function showPage(page, label) {
  const from = depthOf(document);
  const to = depthOf(page);
  scrolled[from] = scrollY;
  clicked[from] = label;
  const first =
    page.querySelector("[autofocus]") ?? placeToFocus(page, label) ?? Object.assign(page.querySelector("main"), { tabIndex: -1 });
  // The browser's own autofocus is for a page that has just loaded.
  first.autofocus = false;
  const turnsPage = page.getElementById("pager") && document.getElementById("pager");
  document.body.replaceWith(page.body);
  first.focus({ preventScroll: true });
  scrollTo(0, turnsPage ? scrolled[from] : 0 < to && to < from ? (scrolled[to] ?? 0) : 0);
}

// One entry of the history for each step from the search to this page.
let aligned = null;
let backPressed = false;

async function alignHistory() {
  if (backPressed) return;
  const depth = depthOf(document);
  while (historyDepth() < depth) history.pushState({ depth: historyDepth() + 1 }, "");
  if (historyDepth() > depth) {
    await new Promise((resolve) => {
      aligned = resolve;
      history.go(depth - historyDepth());
    });
  }
}

async function followHistory() {
  if (historyDepth() > depthOf(document)) tell("Forward cannot repeat an action. Use the page's buttons.");
  try {
    while (historyDepth() < depthOf(document)) {
      const label = historyDepth() ? "< Prev" : "Back to Search";
      if (!(await play({ turn: turnOf(document), label }))) break;
    }
  } finally {
    backPressed = false;
  }
}

addEventListener("popstate", () => {
  if (aligned) {
    aligned();
    aligned = null;
  } else {
    backPressed = true;
    enqueue(followHistory);
  }
});

// The second click of a double-click would land on the next page, and perhaps on its Buy Now.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});

addEventListener("submit", (event) => {
  event.preventDefault();
  // The form is read when its turn comes. If its page has gone by then, its turn is old, and the server says so.
  enqueue(() => play(new FormData(event.target, event.submitter)));
});

history.scrollRestoration = "manual";
enqueue(() => {});

// Only the report of a run that is going on has this. It reloads the page, and keeps the reader's place.
const RELOAD_SECONDS = 30;
const OVERDUE_MINUTES = 15;
const notice = document.querySelector(".live");
let lastUse = Date.now();

for (const kind of ["pointerdown", "keydown", "wheel", "touchmove"]) addEventListener(kind, () => (lastUse = Date.now()));

function showAge() {
  const minutes = Math.round((Date.now() / 1000 - notice.dataset.written) / 60);
  const doubt = minutes < OVERDUE_MINUTES ? "" : " The run may have ended or stopped: `spa-rl status` says which.";
  notice.querySelector(".age").textContent = `That was ${minutes} min ago.${doubt}`;
}

setInterval(() => {
  showAge();
  if (!notice.querySelector("input").checked || Date.now() - lastUse < RELOAD_SECONDS * 1000) return;
  history.replaceState({ scrollY }, "");
  location.reload();
}, 1000);

addEventListener("viewerready", () => history.state?.scrollY !== undefined && scrollTo(0, history.state.scrollY));
showAge();

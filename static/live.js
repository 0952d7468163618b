// Keeps a page current: the server renders it again, and only what differs is changed.
// `data-keep` marks what holds the user's own state, and `data-refresh` what is current within that.

import { pause, toast } from "./api.js";

const main = document.querySelector("main");
const widgets = new Map();
let shown;
let asked = 0;

const callbacks = {
  beforeNodeMorphed: (old, fresh) => !(old.hasAttribute?.("data-keep") && old.id === fresh.id),
  beforeAttributeUpdated: (name, node) => name !== "tabindex" && !(name === "open" && touched.has(node)),
};
const touched = new WeakSet();
main.addEventListener("click", (event) => {
  const summary = event.target.closest("summary");
  if (summary) touched.add(summary.parentElement);
});

/** Starts the script of each `data-widget` that is new, and ends those that are gone. */
function mountWidgets() {
  for (const [element, ending] of widgets) {
    if (element.isConnected) continue;
    ending.abort();
    widgets.delete(element);
  }
  for (const element of main.querySelectorAll("[data-widget]")) {
    if (widgets.has(element)) continue;
    const ending = new AbortController();
    widgets.set(element, ending);
    import(`./${element.dataset.widget}.js`).then((widget) => widget.mount(element, ending.signal));
  }
}

export async function refresh() {
  const turn = ++asked;
  const response = await fetch(location.href, { redirect: "manual" });
  // The session is over, and loading the page leads to signing in.
  if (response.type === "opaqueredirect") return location.reload();
  if (response.status >= 500) throw new Error(response.statusText);
  const html = await response.text();
  if (turn !== asked || html === shown) return;
  shown = html;
  const page = new DOMParser().parseFromString(html, "text/html");
  const fresh = page.querySelector("main");
  for (const part of fresh.querySelectorAll("[data-refresh]")) {
    document.getElementById(part.id)?.replaceChildren(...part.cloneNode(true).childNodes);
  }
  document.title = page.title;
  Idiomorph.morph(main, fresh, { callbacks });
  mountWidgets();
}

export async function stayCurrent() {
  mountWidgets();
  for (let failures = 0; Number(main.dataset.refreshEvery); ) {
    await pause(Number(main.dataset.refreshEvery));
    // A change under a selection would take it away.
    if (document.hidden || (!getSelection().isCollapsed && main.matches(":active"))) continue;
    try {
      await refresh();
      if (failures > 2) toast("The server is back.");
      failures = 0;
    } catch {
      if (++failures > 2) toast("The server can't be reached, so this page may be out of date. Trying again.", true);
    }
  }
}

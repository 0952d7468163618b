// A run's log. Only a few excerpts are on the page at a time, so its size doesn't matter.

import { call, pause } from "./api.js";

/** What is out of sight goes beyond this, and even what is in sight beyond sixteen times as much. */
const MAX_BYTES = 256 << 10;
const MAX_EXCERPTS = 250;
/** How near an end, in pixels, the next excerpt is fetched. */
const MARGIN = 800;

function draw({ start, end, pieces }) {
  const node = Object.assign(document.createElement("span"), { start, end });
  for (const [text, className] of pieces) {
    // A progress bar draws over its line; only what it drew last is shown.
    const textContent = text.replace(/\r+\n/g, "\n").split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
    node.append(className ? Object.assign(document.createElement("span"), { className, textContent }) : textContent);
  }
  return node;
}

const inUnits = (bytes) => (bytes < 1 << 20 ? `${Math.ceil(bytes / 1024)} KiB` : `${(bytes / (1 << 20)).toFixed(1)} MiB`);

export function mount(section) {
  const [log, status] = [section.querySelector(".log"), section.querySelector(".grow")];
  // What is on the page, and what is known of the whole.
  let [start, end, length, complete] = [0, 0, 0, false];
  let follows = true;
  let request = new AbortController();
  let wake;
  let jump;

  const below = () => log.scrollHeight - log.scrollTop - log.clientHeight;
  const load = () => Math.max((end - start) / MAX_BYTES, log.childElementCount / MAX_EXCERPTS);

  function isSpare(node) {
    if (log.childElementCount < 2 || load() <= 1) return false;
    const [part, view] = [node.getBoundingClientRect(), log.getBoundingClientRect()];
    return load() > 16 || part.bottom < view.top - 2 * MARGIN || part.top > view.bottom + 2 * MARGIN;
  }

  /** Changes what is above the view without moving it. */
  function above(change) {
    const [height, top] = [log.scrollHeight, log.scrollTop];
    change();
    log.scrollTop = top + log.scrollHeight - height;
  }

  function place(excerpt, kind, replaces) {
    if (replaces || (kind !== "before" && excerpt.start !== end)) {
      log.replaceChildren();
      start = end = excerpt.start;
    }
    if (excerpt.start === excerpt.end) return;
    if (kind === "before") {
      above(() => log.prepend(draw(excerpt)));
      for (start = excerpt.start; isSpare(log.lastChild); end = log.lastChild.end) log.lastChild.remove();
      return;
    }
    log.append(draw(excerpt));
    end = excerpt.end;
    if (follows) log.scrollTop = log.scrollHeight;
    for (; isSpare(log.firstChild); start = log.firstChild.start) above(() => log.firstChild.remove());
  }

  function next() {
    // A browser has few connections to a host, and following holds one.
    if (document.hidden) return;
    if (jump) return jump;
    if (follows && !(complete && end === length)) return ["following", end];
    if (start > 0 && log.scrollTop < MARGIN && load() < 8) return ["before", start];
    if (end < length && below() < MARGIN) return ["from", end];
  }

  function go(wanted) {
    [jump, follows] = [wanted, wanted[0] === "following"];
    request.abort();
    wake?.();
  }

  log.addEventListener("scroll", () => {
    const followed = follows;
    if (below() > 40) follows = false;
    else if (end === length && !jump) follows = true;
    if (followed && !follows) request.abort();
    wake?.();
  });
  document.addEventListener("visibilitychange", () => (document.hidden ? request.abort() : wake?.()));
  document.addEventListener("click", ({ target }) => {
    if (target.dataset.do === "follow") go(["following", end]);
    if (!target.dataset.offset) return;
    go(["from", Number(target.dataset.offset)]);
    section.scrollIntoView({ block: "nearest" });
  });

  (async () => {
    for (;;) {
      const wanted = next();
      if (!wanted) {
        await new Promise((resolve) => (wake = resolve));
        continue;
      }
      const [[kind, offset], { signal }] = [wanted, (request = new AbortController())];
      try {
        const excerpt = await call("GET", `runs/${section.dataset.run}/excerpt?${kind}=${offset}`, undefined, signal);
        if (signal.aborted) continue;
        ({ length, complete } = excerpt);
        // A last frame that was cut short is never sent.
        if (kind !== "before" && excerpt.start === excerpt.end) length = excerpt.end;
        place(excerpt, kind, wanted === jump && kind === "from");
        if (wanted === jump) log.scrollTop = follows ? log.scrollHeight : 0;
        if (wanted === jump) jump = undefined;
        status.textContent = end - start < length ? inUnits(length) : "";
        if (kind === "following") await pause(complete ? 0 : 150);
      } catch (refusal) {
        if (signal.aborted) continue;
        status.textContent = refusal.sentence ?? refusal.message;
        if (refusal.passes === false) return;
        await pause(1000);
      }
    }
  })();
}

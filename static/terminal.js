// A shell on a bench. It outlives the connection and the page, and is attached to again by its id.

import { address, call, pause } from "./api.js";
import { FitAddon } from "./vendor/addon-fit.js";
import { Terminal } from "./vendor/xterm.js";

const [HEADER, EXIT, GONE] = [5, 3, 4410];
const MAX_MESSAGE = 16 << 10;
/** How much output a page that is loaded again gets once more, to draw its screen. */
const REPLAY = 128 << 10;

function newProcessId() {
  const digits = "0123456789abcdefghjkmnpqrstvwxyz";
  return `p-${Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => digits[byte % 32]).join("")}`;
}

function openScreen(section, signal) {
  const style = getComputedStyle(section);
  const theme = { background: style.getPropertyValue("--screen"), foreground: "#e3eaed" };
  const terminal = new Terminal({ theme, fontFamily: style.getPropertyValue("--mono"), fontSize: 14, lineHeight: 1.15, scrollback: 10000, minimumContrastRatio: 4.5 });
  const [fit, screen] = [new FitAddon(), section.querySelector(".screen")];
  terminal.loadAddon(fit);
  terminal.open(screen);
  fit.fit();
  // Only once it has settled, because each new size makes the program draw again.
  let settling;
  const sizes = new ResizeObserver(() => {
    clearTimeout(settling);
    settling = setTimeout(() => signal.aborted || fit.fit(), 150);
  });
  sizes.observe(screen);
  // These are the browser's: leaving by keyboard, copying a selection, and pasting.
  terminal.attachCustomKeyEventHandler(({ key, shiftKey, ctrlKey }) => {
    const copies = ctrlKey && key === "c" && terminal.hasSelection();
    return !(copies || (shiftKey && key === "Tab") || (ctrlKey && shiftKey && key === "V"));
  });
  section.addEventListener("copy", () => setTimeout(() => terminal.clearSelection()));
  section.querySelector("[data-do=skip]").onclick = () => document.querySelector("#tools select").focus();
  section.querySelector("[data-do=enlarge]").onclick = async () => {
    await (document.fullscreenElement ? document.exitFullscreen() : section.requestFullscreen());
    terminal.focus();
  };
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    terminal.dispose();
  });
  return terminal;
}

export async function mount(section, signal) {
  const terminal = openScreen(section, signal);
  const say = (text) => (section.querySelector("[role=status]").textContent = text);
  const key = `terminal ${section.dataset.user} ${section.dataset.bench}`;
  // `marks` are offsets of frames, the oldest of which a replay starts at.
  let shell = JSON.parse(sessionStorage.getItem(key));
  let received = shell?.marks[0] ?? 0;
  let replaysUntil = shell?.shown ?? 0;
  let socket;
  let restart;

  const path = () => `benches/${section.dataset.bench}/processes/${shell.id}`;
  const size = () => ({ rows: terminal.rows, columns: terminal.cols });
  const send = (message) => socket?.readyState === WebSocket.OPEN && socket.send(message);
  const type = (bytes) => {
    // Replayed output may hold questions, which were answered the first time.
    if (replaysUntil) return;
    for (let at = 0; at < bytes.length; at += MAX_MESSAGE) send(bytes.subarray(at, at + MAX_MESSAGE));
  };
  terminal.onData((text) => type(new TextEncoder().encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (character) => character.charCodeAt(0))));
  terminal.onResize(() => send(JSON.stringify({ size: size() })));

  function forget() {
    [shell, received, replaysUntil] = [null, 0, 0];
    sessionStorage.removeItem(key);
  }

  function show(frame, from) {
    const [end, own] = [(received += frame.length), shell];
    terminal.write(frame.subarray(HEADER), () => {
      if (own !== shell) return;
      if (end >= replaysUntil) replaysUntil = 0;
      if (end - shell.marks.at(-1) > REPLAY) shell.marks = [shell.marks.at(-1), end];
      shell.shown = Math.max(shell.shown, end);
      sessionStorage.setItem(key, JSON.stringify(shell));
      if (from === socket) send(JSON.stringify({ shown: end }));
    });
  }

  /** Resolves, once the connection is over, to whether the shell has exited. */
  function attach() {
    const url = address(`${path()}/socket?offset=${received}`);
    const own = (socket = new WebSocket(url.href.replace(/^http/, "ws")));
    own.binaryType = "arraybuffer";
    own.onopen = () => {
      say("Connected");
      send(JSON.stringify({ size: size() }));
    };
    return new Promise((resolve) => {
      own.onmessage = ({ data }) => {
        const frame = new Uint8Array(data);
        if (frame[0] === EXIT) resolve(true);
        else if (shell) show(frame, own);
      };
      own.onclose = ({ code }) => {
        if (code === GONE && own === socket) forget();
        resolve(false);
      };
    });
  }

  section.querySelector("[data-do=restart]").onclick = () => {
    // It may be gone already.
    if (shell) call("DELETE", path()).catch(() => {});
    forget();
    socket?.close();
    restart?.();
    terminal.focus();
  };
  signal.addEventListener("abort", () => socket?.close());
  if (document.activeElement === document.body) terminal.focus();

  for (let failures = 0; !signal.aborted; ) {
    const began = Date.now();
    try {
      if (!shell) {
        shell = { id: newProcessId(), marks: [0], shown: 0 };
        terminal.reset();
        await call("PUT", path(), { command: ["sh", "-c", 'exec "$SHELL" -l'], env: { TERM: "xterm-256color" }, terminal: size() });
      }
      if (await attach()) {
        forget();
        say("The shell has ended. Press Enter for a new one.");
        const enter = terminal.onData((text) => text === "\r" && restart());
        await new Promise((resolve) => (restart = resolve));
        enter.dispose();
        continue;
      }
      say("Reconnecting");
    } catch (refusal) {
      forget();
      say(refusal.sentence ?? refusal.message);
    }
    failures = Date.now() - began > 5000 ? 0 : failures + 1;
    await pause(Math.min(failures * 300, 5000));
    // A hidden page is not kept current, so it may not know that its bench is gone.
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

// Calls to the API, and what is said about them.

export class Refusal extends Error {
  constructor(status, text) {
    let failure;
    try {
      failure = JSON.parse(text);
    } catch {
      failure = { error: status ? `the server answered with status ${status}` : "the server can't be reached" };
    }
    super(failure.error);
    this.status = status;
    this.field = failure.field;
  }

  /** Whether the same call may work later. */
  get passes() {
    return this.status === 0 || this.status >= 500;
  }

  get sentence() {
    return this.message.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1)).replace(/\w$/, "$&.");
  }
}

export const address = (path) => new URL(`api/v1/${path}`, document.baseURI);

export async function send(method, path, body, signal) {
  const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(address(path), { method, signal, ...json }).catch(() => {
    throw new Refusal(0, "");
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

export async function call(...request) {
  const text = await (await send(...request)).text();
  return text && JSON.parse(text);
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Shows what a message puts between backticks as code. */
export function write(element, text) {
  const code = (textContent) => Object.assign(document.createElement("code"), { textContent });
  element.replaceChildren(...text.split("`").map((piece, index) => (index % 2 ? code(piece) : piece)).filter(Boolean));
}

let fading;

export function toast(text, failed = false) {
  const shown = document.getElementById("toast");
  write(shown, text);
  shown.classList.toggle("failed", failed);
  clearTimeout(fading);
  fading = setTimeout(() => shown.replaceChildren(), failed ? 15000 : 5000);
}

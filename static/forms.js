// A form with `data-call="METHOD path"` is sent to the API as JSON. The page stays, and so does what was typed.

import { call, toast, write } from "./api.js";
import { refresh } from "./live.js";

const readers = {
  text: (text) => text,
  json: JSON.parse,
  list: (text) => text.split(/[\s,]+/).filter(Boolean),
};

function bodyOf(form) {
  const body = {};
  for (const control of form.querySelectorAll("[name]:not([type=radio]), [name]:checked")) {
    const [field, key] = control.name.split(".");
    const text = control.type === "password" || key ? control.value : control.value.trim();
    if (key) (body[field] ??= {})[key] = text;
    else if (text) body[field] = readers[control.dataset.as ?? "text"](text);
  }
  return body;
}

function clearMistakes(form) {
  for (const mistake of form.querySelectorAll(".mistake")) mistake.remove();
  for (const control of form.querySelectorAll("[aria-invalid]")) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-errormessage");
  }
}

function showMistake(form, refusal) {
  const text = refusal.sentence ?? refusal.message;
  if (!form.querySelector(".field")) return toast(text, true);
  const name = refusal.field ?? /^missing field `(\w+)`/.exec(refusal.message)?.[1];
  const control = name && form.querySelector(`.field [name="${CSS.escape(name)}"]`);
  const mistake = Object.assign(document.createElement("p"), { className: "mistake", role: "alert" });
  write(mistake, text);
  if (!control) return form.querySelector(":scope > button").before(mistake);
  const field = control.closest(".field");
  const label = field.querySelector("legend, label").textContent;
  write(mistake, `${label}: ${refusal.field ? refusal.message : "this is needed"}`.replace(/[^?]$/, "$&."));
  mistake.id = `${control.id}-mistake`;
  field.append(mistake);
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-errormessage", mistake.id);
  control.focus();
}

function isConfirmed(question, verb) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

/** Does a form's work, once at a time, and shows its refusal at the field that it names. */
export async function attend(form, work) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  clearMistakes(form);
  toast("");
  try {
    await work();
  } catch (refusal) {
    showMistake(form, refusal);
  } finally {
    form.ariaBusy = null;
  }
}

async function submit(form, verb) {
  // Read first: the page may change under the question.
  const [{ confirm, then, show, done, clear }, [method, path], body] = [{ ...form.dataset }, form.dataset.call.split(" "), bodyOf(form)];
  if (confirm && !(await isConfirmed(confirm, verb))) return;
  const answer = await call(method, path, method === "DELETE" ? undefined : body);
  if (then) {
    const place = then.replace(/{([\w.]+)}/g, (_, keys) => keys.split(".").reduce((value, key) => value[key], answer));
    // Stays busy, so that a second click can't repeat it while the next page loads.
    location.assign(new URL(place, document.baseURI));
    return new Promise((resolve) => addEventListener("pagehide", resolve, { once: true }));
  }
  if (clear !== undefined) form.reset();
  if (show) {
    const shown = form.closest("section").querySelector(".shown");
    shown.querySelector("code").textContent = answer[show];
    shown.hidden = false;
    shown.querySelector("button").focus();
  }
  if (done) toast(done);
  const around = form.parentElement;
  await refresh();
  // Its button may be gone, and the keyboard would have to start again at the top.
  if (document.activeElement === document.body) Object.assign(around, { tabIndex: -1 }).focus({ preventScroll: true });
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.call) return;
  event.preventDefault();
  attend(form, () => submit(form, event.submitter?.textContent));
});

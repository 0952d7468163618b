import { toast } from "./api.js";
import "./forms.js";
import { stayCurrent } from "./live.js";

document.addEventListener("click", async (event) => {
  const code = event.target.closest("[data-copy]")?.previousElementSibling;
  if (!code) return;
  getSelection().selectAllChildren(code);
  // The clipboard's own interface is missing on plain HTTP.
  toast(document.execCommand("copy") ? "Copied." : "Press Ctrl+C to copy it.");
});

document.addEventListener("mouseover", ({ target }) => {
  if (target.dateTime) target.title = new Date(target.dateTime).toLocaleString();
});

function offerLink() {
  const form = document.getElementById("by-link");
  if (!form || !/^#[0-9a-f]+$/.test(location.hash)) return;
  form.elements.link.value = location.hash.slice(1);
  form.hidden = false;
  document.getElementById("by-name").hidden = true;
  history.replaceState(null, "", location.pathname);
}

offerLink();
addEventListener("hashchange", offerLink);
stayCurrent();

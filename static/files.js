// Files to and from a bench.

import { Refusal, address, send, toast } from "./api.js";
import { attend } from "./forms.js";

/** Not by `fetch`, which doesn't tell how far it is. */
function upload(path, file, progress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", address(path));
    request.upload.onprogress = (event) => (progress.value = event.loaded / (event.total || 1));
    request.onloadend = () => (request.status === 204 ? resolve() : reject(new Refusal(request.status, request.responseText)));
    request.send(file);
  });
}

export function mount(section) {
  const at = (kind, path) => `benches/${section.dataset.bench}/${kind}?${new URLSearchParams({ path })}`;
  const progress = section.querySelector("progress");
  const work = {
    async upload({ files, folder }) {
      const into = folder.value.trim().replace(/\/+$/, "") || (folder.value.trim() ? "" : "/work");
      const chosen = [...files.files];
      progress.hidden = false;
      try {
        for (const file of chosen) await upload(at("file", `${into}/${file.name}`), file, progress);
      } finally {
        progress.hidden = true;
      }
      files.value = "";
      toast(`Uploaded ${chosen.length === 1 ? chosen[0].name : `${chosen.length} files`} to ${into}/.`);
    },

    async download({ path }, kind) {
      // Asked once beforehand, because a browser hides why a download fails.
      const [wanted, trial] = [at(kind, path.value.trim()), new AbortController()];
      await send("GET", wanted, undefined, trial.signal).catch((refusal) => {
        throw Object.assign(refusal, { field: "path" });
      });
      trial.abort();
      Object.assign(document.createElement("a"), { href: address(wanted), download: "" }).click();
    },
  };
  section.addEventListener("submit", (event) => {
    event.preventDefault();
    attend(event.target, () => work[event.target.dataset.do](event.target.elements, event.submitter?.value));
  });
}

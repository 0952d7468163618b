// Not a module, so that it runs before the first paint.
document.documentElement.dataset.theme = localStorage.theme ?? "";

document.addEventListener("click", (event) => {
  if (!event.target.closest("#theme")) return;
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = localStorage.theme = isDark ? "light" : "dark";
});

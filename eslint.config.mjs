import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["static/vendor", "target", "demo"] },
  js.configs.recommended,
  { languageOptions: { globals: { ...globals.browser, Idiomorph: "readonly" } } },
];

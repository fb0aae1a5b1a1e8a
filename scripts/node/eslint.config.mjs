import js from "@eslint/js";

// These run in a browser. tsc checks the dashboard's for unknown names.
export default [js.configs.recommended, { files: ["**/refresh.js", "**/page-faults.js"], rules: { "no-undef": "off" } }];

// scripts/lint sets NODE_PATH to where scripts/install-deps puts these packages.
const typescript = require("typescript-eslint").configs.strict;

module.exports = [
  require("@eslint/js").configs.recommended,
  ...typescript.map((config) => ({ ...config, files: ["**/*.ts"] })),
];

// scripts/lint sets NODE_PATH to where scripts/install-deps puts this package.
module.exports = [require("@eslint/js").configs.recommended];

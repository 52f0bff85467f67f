#!/usr/bin/env bash
# Makes one base and three layers on it: PREFIX-numpy, PREFIX-pandas and PREFIX-sklearn.
# Each has its library imported, and stores only the memory which that changed.
set -euo pipefail
(($# == 1)) || { echo "usage: $0 PREFIX" >&2; exit 2; }

forkd bake "$1" --debian python3-matplotlib,python3-pandas,python3-sklearn
forkd bake "$1-numpy" --from "$1" --warm 'import numpy'
forkd bake "$1-pandas" --from "$1-numpy" --warm 'import pandas'
forkd bake "$1-sklearn" --from "$1-pandas" --warm 'import sklearn.linear_model'

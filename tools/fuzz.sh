#!/usr/bin/env bash
# Fuzzes each target in turn, since go test takes only one at a time.
#
#   tools/fuzz.sh DURATION
set -euo pipefail
cd "$(dirname "$0")/.."

grep -rHo --include='*_test.go' '^func Fuzz[A-Za-z0-9]*' cmd internal pkg | sort | while IFS=: read -r file declaration; do
	target=${declaration#func }
	echo "$target in ${file%/*}"
	"${GO:-go}" test -run '^$' -fuzz "^$target\$" -fuzztime "$1" "./${file%/*}" </dev/null | tail -n 20
done

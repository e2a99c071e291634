#!/bin/sh
# Edit a fact in a real model, audit the edit, and roll it back bit for bit.
#
#     demo.sh [HUB_ID_OR_DIRECTORY]
#
# The model and a temporary signing key are in a temporary directory, which is removed at the end.
set -eu

PYTHON=${PYTHON:-python3}
MODEL=${1:-HuggingFaceTB/SmolLM2-135M}
PROMPT="The Eiffel Tower is in the city of"

[ -d "$MODEL" ] && MODEL=$(cd "$MODEL" && pwd)
WORK_DIRECTORY=$(mktemp -d)
trap 'rm -rf "$WORK_DIRECTORY"' EXIT
cd "$WORK_DIRECTORY"
export LEDGER_HOME="$WORK_DIRECTORY/keys"

print_heading() { printf '\n# %s\n' "$1"; }
run_command() { echo "\$ $*"; "$PYTHON" -m "$@"; }
print_checksums() { (cd my-model && find . -path ./.ledger -prune -o -type f -print | sort | xargs shasum -a 256); }
flip_bit() {
    "$PYTHON" -c 'f = open("my-model/model.safetensors", "r+b"); f.seek(-1, 2); b = f.read(1)[0]; f.seek(-1, 2); f.write(bytes([b ^ 1])); f.close()'
}

print_heading "Track a model"
run_command ledger init my-model --from "$MODEL"
print_checksums >before.txt

print_heading "Edit one fact, measuring a quarter of the default reference text"
run_command surgery edit my-model --prompt "$PROMPT" --subject "Eiffel Tower" --target Rome --tokens 2048
run_command surgery ask my-model "$PROMPT"

print_heading "Audit the edit"
run_command ledger log my-model
run_command ledger diff my-model
run_command ledger verify my-model

print_heading "Flip one bit without recording it"
flip_bit
if run_command ledger verify my-model; then
    echo "The flipped bit wasn't detected." >&2
    exit 1
fi
flip_bit

print_heading "Roll back"
run_command ledger rollback my-model
run_command surgery ask my-model "$PROMPT"
run_command ledger verify my-model
print_checksums | diff before.txt -
print_heading "Every file has the SHA-256 that it had before the edit"
cat before.txt

#!/usr/bin/env bash
# Builds the fuzzers, and runs one. README.md describes them.
set -euo pipefail
cd "$(dirname "$0")/.."
name=${1:?usage: fuzz/run.sh TARGET [LIBFUZZER_FLAG]...}
shift

# With a target named, cargo keeps the flags from build scripts, which have no libFuzzer.
platform=x86_64-unknown-linux-gnu
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
    cargo build --package tallyvm-fuzz --bin "fuzz-$name" --target $platform --target-dir target/fuzz

# Three targets make a directory for each input.
export TMPDIR=${TMPDIR:-/dev/shm}
corpus=target/fuzz/corpus/$name
fuzz/seed.sh "$name" "$corpus"
exec "target/fuzz/$platform/debug/fuzz-$name" "$corpus" -artifact_prefix="target/fuzz/$name-" \
    -max_total_time=600 -timeout=30 -print_final_stats=1 "$@"

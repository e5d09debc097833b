#!/usr/bin/env bash
# Builds a copy of the CPU extension with GCC's AddressSanitizer and UBSan, and runs the random tests under
# them. Arguments go to pytest in place of those tests.
set -euo pipefail
cd "$(dirname "$0")/.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -c --exclude='*.so' setup.py pyproject.toml conftest.py README.md LICENSE build_support csrc fused_rnn tests | tar -x -C "$copy"
cd "$copy"

# A wrapper, because these flags must follow setup.py's own to override them.
gxx=$(command -v "${CXX:-g++}")
cat >g++ <<END
#!/bin/sh
exec "$gxx" "\$@" -O1 -g1 -fno-wrapv -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
END
chmod +x g++
CXX=$copy/g++ FUSED_RNN_CUDA=0 python setup.py build_ext --inplace >build.log 2>&1 || { cat build.log; exit 1; }

[ $# -gt 0 ] || set -- tests/kernels/test_random_problems.py tests/kernels/test_{raw_ops,gradients_by_row}.py \
  tests/drop_in/test_random_programs.py tests/drop_in/test_storage.py tests/scan
# Python itself is not instrumented, so the runtime is preloaded, with the library whose `throw` it hooks.
# Python leaves memory allocated at exit; test_robustness.py looks for leaks.
LD_PRELOAD="$("$gxx" -print-file-name=libasan.so) $("$gxx" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  python -m pytest -q --capture=sys "$@"

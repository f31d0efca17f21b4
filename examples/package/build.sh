#!/usr/bin/env bash
# Builds serve.cpp against the libtorch inside the installed PyTorch, or the one in $LIBTORCH.
#
#   examples/package/build.sh PROGRAM
set -euo pipefail

program=${1:?name the program to write}
find_torch='import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)'
torch=${LIBTORCH:-$(python3 -c "$find_torch")}

# No code names libtorch's CUDA half, so the linker must be told to keep it.
"${CXX:-c++}" -std=c++20 "$(dirname "$0")/serve.cpp" -o "$program" -I"$torch/include" \
    -L"$torch/lib" -Wl,-rpath,"$torch/lib" -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10

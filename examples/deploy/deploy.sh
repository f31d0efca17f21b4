#!/usr/bin/env bash
# Records a job, builds its bundle without a GPU, and runs it again with no compile.
#
#   examples/deploy/deploy.sh FOLDER [SCRIPT]
set -euo pipefail

folder=${1:?name a folder for the recording and the bundle}
job=${2:-$(dirname "$0")/job.py}
mkdir -p "$folder"

# Once, on a GPU. Recording needs no kernel, so there is no compile to wait for.
DSL_KERNELS_DISABLE_JIT=1 python3 -m dsl_kernels run --record "$folder/job.json" "$job"

# On any machine, such as the one that builds your image.
CUDA_VISIBLE_DEVICES='' python3 -m dsl_kernels aot build --arch sm_90 \
    --workload "$folder/job.json" --out "$folder/kernels"

# In production. The report says "from a bundle" of every op, and "The job compiled nothing."
DSL_KERNELS_AOT_PATH="$folder/kernels" python3 -m dsl_kernels run "$job"

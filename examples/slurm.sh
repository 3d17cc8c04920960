#!/usr/bin/env bash
# A Slurm array, and the merge that follows it:  slurm.sh MODEL CLASS PHOTOS OUTPUT_DIR [SHARDS]
# A task that is pre-empted resumes from its finished parts when it is queued again.
set -euo pipefail
export MODEL=$1 TARGET=$2 PHOTOS=$3 OUT=$4 SHARDS=${5:-16}

array=$(sbatch --parsable --requeue --gpus=1 --cpus-per-task=8 --array="0-$((SHARDS - 1))" <<'JOB'
#!/usr/bin/env bash
advtools attack "$PHOTOS" --model "$MODEL" --target "$TARGET" --eps 4 \
  --shard "$SLURM_ARRAY_TASK_ID/$SHARDS" -o "$OUT/shard-$SLURM_ARRAY_TASK_ID.h5"
JOB
)
sbatch --dependency="afterok:${array%%;*}" --cpus-per-task=8 <<'JOB'
#!/usr/bin/env bash
advtools merge "$OUT"/shard-*.h5 -o "$OUT/all.h5" && advtools evaluate "$OUT/all.h5" --report "$OUT/report.html"
JOB

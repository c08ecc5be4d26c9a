#!/usr/bin/env bash
set -euo pipefail

: "${STORE:=/mnt/store}"
reply=$((1024 * 8))
prompts=64
sets="['$STORE/easy/train.parquet', '$STORE/hard/train.parquet']"

ROWS=(
    data.train_files="$sets"  # two levels
    "data.val_files=[$STORE/aime24.parquet,$STORE/aime25.parquet]"
    data.train_batch_size=$prompts data.gen_batch_size=$((prompts * 2))
    data.max_response_length=${reply}
    +data.apply_chat_template_kwargs.enable_thinking=False
)
LOSS=(algorithm.adv_estimator=grpo actor_rollout_ref.actor.clip_ratio_high=0.3)
case "${PENALTY:-soft}" in
    soft | gentle)
        LOSS+=(++reward_model.overlong_buffer.enable=True reward_model.overlong_buffer.len=$((reply / 4)))
        LOSS+=(reward_model.overlong_buffer.penalty_factor=0.5) ;;
    *) echo "no penalty" ;;
esac
if [ -z "${NODES}" ]; then NODES=2; fi

ray job submit --no-wait --working-dir "$(pwd)" -- \
    python3 -m recipe.dapo.main_dapo "${ROWS[@]}" "${LOSS[@]}" \
    actor_rollout_ref.model.path="$STORE/models/Qwen3-8B" \
    actor_rollout_ref.rollout.n=16 \
    actor_rollout_ref.rollout.val_kwargs='{do_sample:true,temperature:0.7,n:4}' \
    actor_rollout_ref.actor.ppo_mini_batch_size=16 \
    actor_rollout_ref.actor.optim.lr_warmup_steps=5 \
    algorithm.filter_groups.enable=True \
    algorithm.filter_groups.metric=acc \
    algorithm.filter_groups.max_num_gen_batches=6 \
    trainer.nnodes=$NODES \
    trainer.test_freq=5

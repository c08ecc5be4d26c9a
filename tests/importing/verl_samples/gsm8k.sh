#!/bin/bash
# A small model on school maths.
set -x
export TOKENIZERS_PARALLELISM=false

rate=${RATE:-2e-6}
rows=$HOME/gsm8k

python3 -m verl.trainer.main_ppo \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct \
    actor_rollout_ref.rollout.n=6 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.actor.ppo_mini_batch_size=32 \
    actor_rollout_ref.actor.optim.lr=$rate \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.kl_loss_coef=0.002 \
    algorithm.adv_estimator=grpo \
    data.train_files=$rows/train.parquet \
    data.val_files="$rows/test.parquet" \
    data.train_batch_size=128 \
    data.max_response_length=768 \
    trainer.logger=['console'] \
    trainer.experiment_name="maths-$(date +%F)" \
    trainer.n_gpus_per_node=4 \
    trainer.save_freq=10 \
    trainer.test_freq=10 \
    trainer.total_epochs=3 "$@" 2>&1 | tee train.log

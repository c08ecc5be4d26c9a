defaults: [ppo_trainer, _self_]
algorithm: {adv_estimator: grpo, norm_adv_by_std_in_grpo: false}
data:
  train_files: /data/train.parquet
  train_batch_size: 32
  max_response_length: 300
custom_reward_function: {path: rewards/units.py, name: grade}
reward_manager:
  name: ${oc.select:reward_model.reward_manager,naive}
actor_rollout_ref:
  model: {path: Qwen/Qwen3-0.6B, lora_rank: 8}
  actor: {ppo_mini_batch_size: 16, ppo_epochs: 2, loss_agg_mode: seq-mean-token-sum-norm}
  rollout:
    n: 4
    response_length: ${oc.select:data.max_response_length,512}
trainer: {n_gpus_per_node: 1, total_training_steps: 50}

# A recipe in the form that open-r1's grpo.py reads. docs/reference/importing.md turns it into a manifest.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
torch_dtype: bfloat16
bf16: true

dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_column: question
system_prompt: "Work the problem out first, then give the number alone, laid out like this:\n<think>\nyour work\n</think>\n<answer>\nthe number\n</answer>"

# GSM8K keeps its gold answers in `answer`, so import this with --set rewards.0.column=answer.
reward_funcs: [accuracy, format]
reward_weights: [1.0, 0.25]

use_vllm: true
num_generations: 8
max_prompt_length: 384
max_completion_length: 768
temperature: 0.8

learning_rate: 2e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05
per_device_train_batch_size: 16
gradient_accumulation_steps: 2
gradient_checkpointing: true
num_train_epochs: 1

output_dir: data/qwen-gsm8k
logging_steps: 1
report_to: [tensorboard]
save_strategy: steps
save_steps: 0.25
save_total_limit: 2
push_to_hub: true
hub_model_id: qwen-gsm8k
hub_model_revision: v01.00
benchmarks: [math_500]

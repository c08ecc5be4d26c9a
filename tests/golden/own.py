"""The golden runs' own reward and workflow. The stored checkpoints name them."""


def digits(completions, worth, trainer_state, log_metric):
    log_metric("step_seen_by_reward", trainer_state.global_step)
    texts = (turns[0]["content"] for turns in completions)
    return [sum(map(str.isdigit, text)) * each / 4 for text, each in zip(texts, worth, strict=True)]


async def chat(task):
    """One or two turns, each rewarded for its digits."""
    from grpo_trainer.workflows import Outcome  # a reward's process does without it

    messages, rewards = task.messages, []
    for _ in range(1 + task.seed % 2):
        completion = await task.client.chat.completions.create(model="policy", messages=messages)
        reply = completion.choices[0].message.content
        rewards.append(sum(map(str.isdigit, reply)) / 4)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "add"}]
    return Outcome({task: rewards}, is_success=rewards[-1] > 0.25, metrics={"turns": len(rewards)})

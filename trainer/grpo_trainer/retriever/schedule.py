"""The learning rate and the temperature of each step. `done` counts the steps before it."""

import math

from grpo_api.retriever import EncoderTraining, RetrieverRunSpec


def multiplier(training: EncoderTraining, done: int) -> float:
    warmup, floor = training.warmup_steps, training.final_ratio
    if done < warmup:
        return done / warmup
    return floor + (1 - floor) * math.cos(math.pi / 2 * (done - warmup) / (training.max_steps - warmup))


def learning_rate(spec: RetrieverRunSpec, done: int) -> float:
    return spec.training.learning_rate * multiplier(spec.training, done)


def temperature(spec: RetrieverRunSpec, done: int) -> float:
    """Returns alpha, which follows the learning rate, but not in the first step, whose rate may be 0."""
    return spec.algorithm.alpha * (multiplier(spec.training, done) if done else 1)

"""Turns the divisor of each kind of loss into a weight for each token, so that the learner only sums."""

from collections.abc import Sequence

from grpo_api.training import Loss


def loss_weights(loss: Loss, tokens: Sequence[int], *, usual_tokens: float, longest: int) -> list[float]:
    """The weight of each token of each sequence, among sequences that are averaged together.

    `tokens` counts each sequence's tokens in the loss. `usual_tokens` is what such a set of sequences has on
    average over its batch, and `longest` is the limit of a completion.
    """
    count = len(tokens)
    match loss:
        case "grpo" | "sapo":  # the mean over sequences, of each one's mean over tokens
            return [1 / (max(own, 1) * count) for own in tokens]
        case "luspo":  # the mean over sequences, of each one's sum
            divisor: float = count
        case "dr_grpo":
            divisor = count * longest
        case "bnpo":  # the mean over these tokens
            divisor = max(sum(tokens), 1)
        case "cispo" | "dapo" | "vespo":  # the mean over the batch's tokens
            divisor = usual_tokens
    return [1 / divisor for _ in tokens]

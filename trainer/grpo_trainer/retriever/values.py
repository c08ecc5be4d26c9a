"""The arithmetic of soft Q-learning. Q is the sum of one head or two."""

from collections.abc import Sequence

import numpy as np
import torch


def soft_value(heads_nh: torch.Tensor, alpha: float, top_k: int) -> float:
    """Returns a state's soft value from its available passages. Each head looks at its own best."""
    best_kh = heads_nh.double().topk(min(top_k, len(heads_nh)), dim=0).values
    return float(alpha * torch.logsumexp(best_kh / alpha, dim=0).sum())


def sample(q_n: torch.Tensor, alpha: float, top_k: int, random: np.random.Generator) -> int:
    """Draws from softmax(Q / alpha) over the best, by adding Gumbel noise, which cannot overflow."""
    best = q_n.double().topk(min(top_k, len(q_n)))
    noise = torch.from_numpy(random.gumbel(size=len(best.values)))
    return int(best.indices[(best.values / alpha + noise).argmax()])


def lambda_returns(
    rewards: Sequence[float], next_values: Sequence[float | None], gamma: float, lambda_: float
) -> list[float]:
    """Computes the TD(lambda) returns of consecutive transitions. A next value of None ends an episode."""
    returns: list[float] = []
    for reward, value in zip(reversed(rewards), reversed(next_values), strict=True):
        if value is None:
            later = 0.0
        elif returns:
            later = (1 - lambda_) * value + lambda_ * returns[-1]
        else:
            later = value
        returns.append(reward + gamma * later)
    return returns[::-1]


def value_loss(heads_nh: torch.Tensor, returns_n: torch.Tensor) -> torch.Tensor:
    """Each head alone, times the number of heads, is to predict the return."""
    return (heads_nh.shape[1] * heads_nh - returns_n[:, None]).square().mean()


def ranking_loss(logits_n: torch.Tensor, is_gold_n: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of picking any gold passage, since only one of them may be in reach of this state."""
    return logits_n.logsumexp(0) - logits_n[is_gold_n].logsumexp(0)

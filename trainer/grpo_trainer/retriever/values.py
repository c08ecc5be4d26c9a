"""The arithmetic of soft Q-learning with two heads."""

from collections.abc import Sequence

import numpy as np
import torch


def heads(states_nd: torch.Tensor, actions_nd: torch.Tensor) -> torch.Tensor:
    """The dot product of each half, as n x 2. Q is their sum."""
    return torch.unflatten(states_nd * actions_nd, -1, (2, -1)).sum(-1)


def soft_value(heads_n2: torch.Tensor, alpha: float, top_k: int) -> float:
    """Returns a state's soft value from its available passages. Each head looks at its own best."""
    best_k2 = heads_n2.double().topk(min(top_k, len(heads_n2)), dim=0).values
    return float(alpha * torch.logsumexp(best_k2 / alpha, dim=0).sum())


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


def two_head_loss(heads_n2: torch.Tensor, returns_n: torch.Tensor) -> torch.Tensor:
    """Each head alone, doubled, is to predict the return."""
    return (2 * heads_n2 - returns_n[:, None]).square().mean()

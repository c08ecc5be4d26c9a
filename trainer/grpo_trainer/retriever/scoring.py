"""The two ways from the vectors of a state and of a passage to Q."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from grpo_trainer.retriever.positions import rotated

# Of a question's passages, in rewards: how far their Q values start apart, and where the best one starts.
_FIRST_SPREAD, _FIRST_BEST = 0.25, 0.5


class DotProduct(torch.nn.Module):
    """Q-RAG's: vectors over 10 and not normalised, whose two halves are two heads. Q is their sum."""

    reads_question = False

    def forward(
        self, _: torch.Tensor, states_nd: torch.Tensor, passages_nd: torch.Tensor, places_n: Sequence[int]
    ) -> torch.Tensor:
        products_nd = states_nd / 10 * rotated(passages_nd / 10, places_n)
        return torch.unflatten(products_nd, -1, (2, -1)).sum(-1)


class Cosine(torch.nn.Module):
    """One head, a rising linear function of a cosine.

    The query lies between the question's vector and the state's, by `mix`. Untrained, 0 is top-k similarity
    and 1 is repeated similarity. Either can be the better, so it starts halfway. Positions count by `turn`,
    which starts at 0, since a rotation would scramble what the encoder knows.
    """

    reads_question = True
    centre: torch.Tensor

    def __init__(self, mix: float = 0.5) -> None:
        super().__init__()
        self.mix, self.turn, self.log_scale, self.offset = (
            torch.nn.Parameter(torch.tensor(each)) for each in (mix, 0.0, 0.0, 0.0)
        )
        self.register_buffer("centre", torch.zeros(()))

    def forward(
        self,
        questions_nd: torch.Tensor,
        states_nd: torch.Tensor,
        passages_nd: torch.Tensor,
        places_n: Sequence[int],
    ) -> torch.Tensor:
        mix, turn, log_scale, offset, centre = (
            each.to(states_nd.device)
            for each in (self.mix, self.turn, self.log_scale, self.offset, self.centre)
        )
        queries_nd = normalize(questions_nd, dim=-1).lerp(normalize(states_nd, dim=-1), mix)
        if any(places_n):
            passages_nd = passages_nd.lerp(rotated(passages_nd, places_n), turn)
        cosines_n1 = (normalize(queries_nd, dim=-1) * normalize(passages_nd, dim=-1)).sum(-1, keepdim=True)
        return offset + log_scale.exp() * (cosines_n1 - centre)

    @property
    def is_calibrated(self) -> bool:
        """Until then Q is the cosine itself."""
        return bool(self.offset)

    @torch.no_grad()
    def calibrate(self, cosines: Sequence[Sequence[float]], reward: float) -> None:
        """Brings Q to the size of a reward, given the cosines of some questions' passages. No rank changes.

        Those of E5 all lie between 0.7 and 0.9. Otherwise the first steps would bend the encoders to fit them
        to 0 and 1, at the cost of what they know.
        """
        rows = [torch.tensor(each) for each in cosines]
        spread = torch.stack([row.var(correction=0) for row in rows]).mean().sqrt().clamp(min=0.01)
        self.centre.copy_(torch.stack([row.max() for row in rows]).mean())
        self.log_scale.copy_((_FIRST_SPREAD * reward / spread).log())
        self.offset.fill_(_FIRST_BEST * reward)


Head = Cosine | DotProduct

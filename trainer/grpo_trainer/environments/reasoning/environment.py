"""A task of Reasoning Gym as an environment: one question, and one answer."""

import json

from grpo_api.environments import Game
from grpo_trainer.environments import Transition
from grpo_trainer.environments.reasoning.examiner import Examiner, Puzzle
from grpo_trainer.environments.reasoning.screening import may_be_graded

# Graders that add up fractions can miss 1 by a rounding error.
_FULL_MARKS = 1 - 1e-9


class ReasoningGym:
    instruction = "Solve the problem. Give only the result as your answer, in the form that it asks for."
    actions = None

    def __init__(self, game: Game, examiner: Examiner) -> None:
        assert game.id
        self._examiner = examiner
        self._puzzle = Puzzle(game.id, json.dumps(game.options or {}), seed=0)

    def reset(self, seed: int) -> str:
        self._puzzle = self._puzzle._replace(seed=seed)
        return self._examiner.question(self._puzzle).strip()

    def step(self, action: str) -> Transition:
        is_graded = may_be_graded(self._puzzle.task, action)
        score = self._examiner.score(self._puzzle, action) if is_graded else 0.0
        return Transition("", score, is_over=True, is_success=score >= _FULL_MARKS)

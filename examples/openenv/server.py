"""An OpenEnv server for run.yaml. The model guesses a number, and is told higher or lower."""

import argparse
import random

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field


class Guess(Action):
    number: int = Field(description="Your guess")


class Hint(Observation):
    hint: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def get_metadata(self):
        return EnvironmentMetadata(name="guessing", description="Guess my number.")

    @property
    def state(self):
        return State()

    def reset(self, seed=None, episode_id=None, highest=9):
        chance = random.Random(seed)
        lowest = chance.randint(1, highest)
        self.secret = lowest + chance.randint(0, 3)
        return Hint(hint=f"It is from {lowest} to {lowest + 3}.")

    def step(self, action, timeout_s=None):
        if action.number == self.secret:
            return Hint(hint="Right.", reward=1, done=True)
        return Hint(hint="Higher." if action.number < self.secret else "Lower.", reward=0)


app = create_app(Guessing, Guess, Hint, max_concurrent_envs=64)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    uvicorn.run(app, host=arguments.host, port=arguments.port, log_level="warning")

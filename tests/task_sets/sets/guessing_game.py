"""A task set with an environment that plays the user, and a tool server for each episode."""

import verifiers.v1 as vf


class GameData(vf.TaskData):
    secret: int


class Hints(vf.Toolset[vf.ToolsetConfig]):
    async def setup_task(self, task):
        self.secret = task.secret

    @vf.tool
    def parity(self) -> str:
        """Tells whether the number is odd."""
        return "odd" if self.secret % 2 else "even"

    @vf.tool
    def reveal(self) -> str:
        """Tells the number."""
        return str(self.secret)


class GameTaskConfig(vf.TaskConfig):
    hints: vf.ToolsetConfig = vf.ToolsetConfig()


class GameTask(vf.Task[GameData, vf.State, GameTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Hints(config.hints)]

    @vf.intercept
    async def no_cheating(self, request: vf.Request):
        last = request.messages[-1]
        if last.role == "tool" and last.name == "hints_reveal":
            refused = last.model_copy(update={"content": "Not allowed."})
            return request.model_copy(update={"messages": [*request.messages[:-1], refused]})
        return None


class GameConfig(vf.TasksetConfig):
    task: GameTaskConfig = GameTaskConfig()


class Games(vf.Taskset[GameTask, GameConfig]):
    def load(self):
        return [GameTask(GameData(prompt="Guess.", system_prompt="Play.", secret=7), self.config.task)]


class GameEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig(max_turns=8)


class Game(vf.Env[GameEnvConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as talk:
            segment = await talk.turn()
            while not segment.terminated and segment.last_reply != str(task.data.secret):
                segment = await talk.turn("Wrong.")
        talk.trace.record_reward("found", float(not segment.terminated))


__all__ = ["Game", "Games"]

if __name__ == "__main__":
    Hints.run()

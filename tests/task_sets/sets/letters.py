"""An endless task set that a random model can learn: it pays for a reply that starts with a letter."""

import itertools

import verifiers.v1 as vf


class LetterTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def starts_with_letter(self, trace):
        return float(trace.last_reply[:1].isalpha())


class LetterConfig(vf.TasksetConfig):
    split: str = "train"
    image: str | None = None


class Letters(vf.Taskset[LetterTask, LetterConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.count():
            data = vf.TaskData(prompt=f"{self.config.split} {number}", image=self.config.image)
            yield LetterTask(data, self.config.task)


__all__ = ["Letters"]

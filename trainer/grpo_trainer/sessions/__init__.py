"""A sandbox session: files and processes of one episode's own, for the commands that a model writes."""

from grpo_trainer.sessions.blocking import BlockingSession, open_blocking_session
from grpo_trainer.sessions.connection import BadImage
from grpo_trainer.sessions.opening import open_session
from grpo_trainer.sessions.session import Result, Session

__all__ = ["BadImage", "BlockingSession", "Result", "Session", "open_blocking_session", "open_session"]

"""What several tests of workflows play with."""

HI = [{"role": "user", "content": "Hi"}]
OWN = {"name": "custom", "function": "episodes.own:troubled"}

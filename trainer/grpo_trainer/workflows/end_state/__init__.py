"""The reward `end_state`: a task is set up in a session, and hidden tests judge what the episode leaves."""

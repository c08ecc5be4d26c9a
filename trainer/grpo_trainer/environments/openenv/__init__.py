"""The client of an OpenEnv server. OpenEnv's own needs Gradio, and an older MCP SDK than ours."""

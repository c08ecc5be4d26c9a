"""The GRPO and SFT recipes of open-r1, which are the options of TRL and a few more."""

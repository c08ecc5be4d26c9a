"""Runs tests that are Python code against a program, each in a jailed process of its own.

    tester (holds the tests, gives the verdicts) <--two pipes--> program (holds the model's code)

`link` carries requests and replies, `wire` and `values` encode what they hold, and `handles` stands in for
objects that stay on the other side. The program can change all of this in its own process, so the tester
trusts nothing that it receives.

A zygote imports these modules before it forks such jobs. numpy and pytest are imported only where needed.
"""

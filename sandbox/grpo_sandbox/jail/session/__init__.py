"""Sessions in the jail: a folder and processes that last from call to call.

    router --a socket for each session--> nursery --fork--> keeper --fork, confine, exec--> bash or Python

A keeper is trusted and serves one session. It leads a Unix session that its descendants cannot leave, so that
is how it knows them. It answers their referred system calls, holds them to their limits, pauses them between
calls, and ends them when its socket closes. Keepers are forks of the nursery, which has never held a secret
or another session's data.
"""

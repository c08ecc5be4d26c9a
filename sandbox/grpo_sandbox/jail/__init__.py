"""Runs untrusted programs in forks of a warm interpreter, under Landlock, seccomp and resource limits.

    warden (in the router) --descriptors--> zygote --fork--> child --> the program
                                               `-- watch: time, memory, tasks, signals, files

The zygote never reads a program, an input or an output, so a fork inherits nothing from earlier work.
This package needs only the standard library, because the E2B provider copies it into its sandboxes.
"""

"""The errors that need a message and no traceback."""


class InputError(Exception):
    """Bad input. The message names the file or field, the cause and the fix."""


class Outage(Exception):
    """A service is down, such as the Hub, a grader or the cluster. It is worth another try."""

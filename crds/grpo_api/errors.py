"""The error for anything that the user can mend."""


class InputError(Exception):
    """Bad input. The message names the file or field, the cause and the fix, and needs no traceback."""

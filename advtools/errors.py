"""The failures that a user is told about in one line."""


class AdvtoolsError(Exception):
    """The work could not be done."""

    exit_code = 1


class InputError(AdvtoolsError):
    """Bad usage or a bad input file."""

    exit_code = 2


class GateError(AdvtoolsError):
    """More attacks succeeded than `fail_above` allows."""

    exit_code = 3


def reason(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    if isinstance(error, KeyError):
        return f"{error} is missing"
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__

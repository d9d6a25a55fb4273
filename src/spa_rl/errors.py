"""The one exception for a user's mistake."""

from pydantic import ValidationError


class UserError(Exception):
    """Says what is wrong, where, and what to do. The command prints it and exits with status 2."""


def describe_invalid(error: ValidationError) -> str:
    """Pydantic's findings as one line, each led by the field's path."""
    findings = []
    for finding in error.errors():
        place = ".".join(str(part) for part in finding["loc"])
        message = finding["msg"].removeprefix("Value error, ")
        findings.append(f"{place}: {message}" if place else message)
    return "; ".join(findings)

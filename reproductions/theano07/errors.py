"""The exceptions that end a script, such as for a legacy feature that cannot be emulated."""


class ScriptInterrupt(BaseException):
    """An exception that a script can't catch, even with a bare `except`."""


class UnsupportedFeatureError(ScriptInterrupt):
    """The script cannot run with its original semantics."""


def reject_keywords(function_name: str, hint: str, **keywords: object) -> None:
    """Raise UnsupportedFeatureError if any of `keywords` is neither None nor False."""
    for name, value in keywords.items():
        if value is not None and value is not False:
            raise UnsupportedFeatureError(
                f"descent's {function_name} does not support `{name}`. {hint}"
            )

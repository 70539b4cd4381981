"""Words that both runs and reports need."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def axis_setting(axis: str, value: object) -> str:
    """As `--set` spells it."""
    text = str(value)
    return f"{axis}={text.lower() if text in ('True', 'False') else text}"

"""The statuses of fixes and routes. Output tables hold their names in lower case."""

from enum import IntEnum


class FixStatus(IntEnum):
    """Statuses from OFF_NETWORK on are assigned by the decoder, and the others by preprocessing."""

    MATCHED = 0
    MISSING_ID = 1
    BAD_POSITION = 2
    MISSING_TIME = 3
    BAD_TIME = 4
    DUPLICATE = 5
    JUMP = 6
    VACANT = 7
    STOPPED = 8
    OFF_NETWORK = 9
    OUTLIER = 10
    ISOLATED = 11


class MatchStatus(IntEnum):
    OK = 0
    TOO_FEW_POINTS = 1
    OFF_NETWORK = 2
    UNREACHABLE = 3


def get_status_names(statuses: type[IntEnum]) -> list[str]:
    return [status.name.lower() for status in statuses]

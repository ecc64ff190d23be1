"""Classifies storage errors, and retries the transient ones with exponential backoff."""

import errno
import re
from collections.abc import Callable, Iterator
from itertools import islice

import tenacity

MAX_ATTEMPTS = 5
_INITIAL_BACKOFF_S = 0.5
_PATH_ERRNOS = frozenset(
    (
        errno.EACCES,
        errno.EEXIST,
        errno.EISDIR,
        errno.ELOOP,
        errno.ENAMETOOLONG,
        errno.ENOENT,
        errno.ENOTDIR,
        errno.EPERM,
        errno.EROFS,
    )
)
_CAPACITY_ERRNOS = frozenset((errno.EDQUOT, errno.EFBIG, errno.ENOSPC))
# pyarrow's S3 errors have no errno, so only the message identifies the cause.
_S3_PATH_ERROR = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|NO_SUCH_BUCKET|Bucket '.*' not found")


def is_path_error(error: OSError) -> bool:
    """Whether the path is invalid or access to it is denied, as opposed to a failure of the storage."""
    return (
        isinstance(error, FileNotFoundError) or error.errno in _PATH_ERRNOS or bool(_S3_PATH_ERROR.search(str(error)))
    )


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and not is_path_error(error) and error.errno not in _CAPACITY_ERRNOS


def _compute_backoff_s(state: tenacity.RetryCallState) -> float:
    return _INITIAL_BACKOFF_S * 2 ** (state.attempt_number - 1)


# Decorates an idempotent operation. After MAX_ATTEMPTS attempts, the last OSError propagates.
retry_storage_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
    wait=_compute_backoff_s,
    reraise=True,
)


def retry_iteration[Item](open_items: Callable[[], Iterator[Item]]) -> Iterator[Item]:
    """After a transient error, iterates again and skips the items already yielded. `open_items` is deterministic."""
    items, item_count = None, 0

    @retry_storage_errors
    def read_item() -> list[Item]:
        nonlocal items
        # `items` stays None if reading fails.
        current_items, items = items or islice(open_items(), item_count, None), None
        item, items = list(islice(current_items, 1)), current_items
        return item

    while item := read_item():
        item_count += 1
        yield item.pop()

"""A local file system that fails on demand."""

from collections import Counter

from pyarrow import fs


class FaultyFileSystem(fs.LocalFileSystem):
    """Raises `error` on the first `failure_count` calls of each operation."""

    def __init__(self, failure_count, error=None):
        super().__init__()
        self.failure_count, self.call_counts = failure_count, Counter()
        self.error = error or OSError("AWS Error NETWORK_CONNECTION: curlCode: 28, Timeout was reached")

    def _call(self, operation, *arguments, **options):
        self.call_counts[operation] += 1
        if self.call_counts[operation] <= self.failure_count:
            raise self.error
        return getattr(super(), operation)(*arguments, **options)

    def get_file_info(self, path):
        return self._call("get_file_info", path)

    def open_input_stream(self, path, **options):
        return self._call("open_input_stream", path, **options)

    def open_input_file(self, path):
        return self._call("open_input_file", path)

    def delete_file(self, path):
        return self._call("delete_file", path)

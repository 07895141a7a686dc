"""`.ci/gpu` deals work out to processes that each run under a sanitizer of their own."""

import os


def own_share(items):
    index, count = map(int, os.environ.get("SAFE_RAGGED_SHARE", "0/1").split("/"))
    return items[index::count]

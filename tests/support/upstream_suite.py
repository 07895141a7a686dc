"""A pytest plugin that runs upstream's own tests against our kernels: patched, and with its own never chosen.

pytest -p tests.support.upstream_suite <upstream>/tests/test_topk.py
"""

import pytest

from tests.support.upstream import load_upstream


@pytest.hookimpl(trylast=True)
def pytest_configure():
    load_upstream()
    from safe_ragged import compat
    from safe_ragged.compat import installation

    installation.is_on_current_gpu = lambda tensor: False
    compat.patch()

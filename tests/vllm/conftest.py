import pytest

from tests.support import vllm_engine


@pytest.fixture(scope="session")
def plugins():
    """vLLM in this process, with the switch on. It finds our entry point as it would a user's."""
    with vllm_engine.plugins():
        yield

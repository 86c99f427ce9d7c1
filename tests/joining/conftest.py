import pytest
from nats_site import Site


@pytest.fixture
def site(tmp_path, cleanup):
    return Site(tmp_path, cleanup)

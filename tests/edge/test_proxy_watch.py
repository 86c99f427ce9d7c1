import pytest

from bridge.link.troubles import Troubles
from mediator.edge.proxy_watch import ProxyWatch

THROUGH = {b"x-forwarded-for": b"192.0.2.1"}
PUBLIC = "8.8.8.8"


@pytest.mark.parametrize(
    ("requests", "limited", "noticed"),
    [
        pytest.param(
            [("10.0.0.2", {}, False), ("10.0.0.2", THROUGH, False)], True, True, id="a proxy nearby"
        ),
        pytest.param([(PUBLIC, THROUGH, False)], True, True, id="all come through one on the Internet"),
        pytest.param([(PUBLIC, {}, False), (PUBLIC, THROUGH, False)], True, False, id="one client pretends"),
        pytest.param([("10.0.0.2", THROUGH, True)], True, False, id="the proxy is named"),
        pytest.param([("10.0.0.2", THROUGH, False)], False, False, id="no address has limits"),
    ],
)
def test_only_a_proxy_that_matters_is_a_trouble(requests, limited, noticed):
    watch = ProxyWatch(troubles := Troubles(), limited=limited)
    for host, headers, is_named in requests:
        watch.saw(host, headers, is_named=is_named)
    assert bool(troubles.current) == noticed

from bridge.link.tuned_client import read_headers

__all__ = ["read_headers"]

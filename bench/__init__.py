"""The benchmark behind docs/performance.md: `make bench`. It talks to loopback only."""

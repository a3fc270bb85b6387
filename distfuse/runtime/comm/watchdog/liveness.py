"""A ring of idle TCP connections, by which the watchdog of each rank sees the next one die.

The kernel closes a socket when its process ends, and only then. Heartbeats would also stop while a
rank holds the GIL. The ring also passes on the reason for an abort, in case the store has gone.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import warnings
from collections.abc import Iterator

from distfuse.runtime.comm.watchdog.store_client import StoreClient

_KNOWN_AHEAD = 16  # addresses, so that the ring can close over a lost host, even the store's
_CONNECT_SECONDS = 5.0


class LivenessRing:
    """This rank's link in the ring. Ranks make theirs together, so a refusal means a firewall."""

    def __init__(self, store: StoreClient, store_host: str, on_one_host: bool) -> None:
        self._store, self._store_host = store, store_host
        own = _address_towards(store_host)
        if on_one_host or not socket.has_dualstack_ipv6():
            self._listener = socket.create_server((own if on_one_host else "", 0))
        else:
            self._listener = socket.create_server(
                ("", 0), family=socket.AF_INET6, dualstack_ipv6=True
            )
        self._listener.setblocking(False)
        os.register_at_fork(after_in_child=self._listener.close)  # a worker may outlive its rank
        # Others reach a rank on the store's host as they reach the store.
        host = None if ipaddress.ip_address(own).is_loopback else own
        store.share_address([host, self._listener.getsockname()[1]])
        self._ranks = [(store.rank + k) % store.size for k in range(1, store.size)]
        self._addresses = store.addresses(self._ranks[:_KNOWN_AHEAD])
        try:
            self._first = self._connect(0)
        except OSError as error:
            warnings.warn(
                f"Rank {store.rank} cannot connect to rank {self._ranks[0]} ({error}), whose death "
                "would therefore show only as a time-out.",
                stacklevel=1,
            )
            self._ranks = []

    def endings(self) -> Iterator[tuple[int, str]]:
        """Yields each following rank once it has ended, with its reason to abort if any."""
        for position, rank in enumerate(self._ranks):
            received = b""
            try:
                with self._connect(position) if position else self._first as connection:
                    while chunk := connection.recv(1 << 16):
                        received += chunk
            except ConnectionError:
                pass
            except OSError:  # out of our reach, which is not to say dead
                continue
            yield rank, received.decode(errors="replace")

    def send_reason(self, reason: str) -> None:
        """Tells the rank that watches this one, whose connection we accept only now."""
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with connection, contextlib.suppress(OSError):
                    connection.settimeout(1)
                    connection.sendall(reason.encode(errors="replace"))

    def _connect(self, position: int) -> socket.socket:
        if position == len(self._addresses):
            self._addresses += self._store.addresses([self._ranks[position]])
        host, port = self._addresses[position]
        connection = socket.create_connection((host or self._store_host, port), _CONNECT_SECONDS)
        connection.settimeout(None)
        return connection


def _address_towards(host: str) -> str:
    """This host's address on the route to another. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])

"""The secret that authenticates the driver and its executors to each other."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SharedKey:
    """A random key. Its repr omits the value, since tracebacks print function arguments."""

    _value: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    def derive_key(self, purpose: bytes) -> bytes:
        """Return a 256-bit key that is independent of the key for any other `purpose`."""
        import hmac  # Not at the top: every worker imports this module, and few need OpenSSL.

        return hmac.digest(self._value, purpose, "sha256")

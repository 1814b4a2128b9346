import re
from dataclasses import dataclass, field
from typing import Literal

from planforge.errors import ConfigError


@dataclass(frozen=True)
class ReleaseSettings:
    metadata: dict[str, str] = field(default_factory=dict)
    """Text of your own, copied into the manifest."""
    signing_key_env: str | None = None
    """The name of an environment variable with a private key, or its path, to sign with."""
    public_key: str | None = None
    """The `KEY.pub` that the signing key must match. Changing it signs the release again."""
    interface: Literal["plain", "loader"] = "plain"
    """`plain`: the engine's file takes the model's inputs. `loader`: packed or FP16 ones too."""

    def check(self) -> None:
        key, name = "release.signing_key_env", self.signing_key_env
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            # The value is not shown, in case it is the key itself.
            problem = "it is not the name of an environment variable."
            raise ConfigError(key, "...", problem, "write a name such as PLANFORGE_KEY.")
        if self.public_key and not name:
            problem = "release.public_key is set, but there is no key to sign with."
            raise ConfigError(key, None, problem, "name the variable that holds the private key.")

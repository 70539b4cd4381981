"""The versions of a library that its adapter was tested with."""

from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from rope_bench import Unavailable


class Tested(NamedTuple):
    library: str
    oldest: str
    newest: str

    def admit(self, version: str) -> str:
        """`Profile.library`. An older library is unavailable, since our own call may be wrong for it."""
        try:
            # A nightly or a vendor's build counts as the release that it is named for.
            found = Version(Version(version).base_version)
        except InvalidVersion:
            raise Unavailable(f"{self.library} gives its version as {version!r}; {self._range}") from None
        if found < Version(self.oldest):
            raise Unavailable(f"{self.library} {version} is too old; {self._range}")
        untested = f" (tested up to {self.newest})" if found > Version(self.newest) else ""
        return f"{self.library} {version}{untested}"

    @property
    def _range(self) -> str:
        return f"the adapter was tested with {' to '.join(dict.fromkeys((self.oldest, self.newest)))}"

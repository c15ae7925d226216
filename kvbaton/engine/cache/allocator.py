"""Who holds which page, and which pages have names. Integers only."""

from collections import OrderedDict


class Pages:
    """A page is held, or idle (unheld but named, so it can be found again), or free."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holds = [0] * count
        self.evicted: list[tuple[int, bytes]] = []  # the owner may copy these out, before anything writes them
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self.count - self.available

    def allocate(self) -> int:
        if not self._free:
            page = next(iter(self._idle))
            self.evicted.append((page, self._keys[page]))
            self.forget(page)
        page = self._free.pop()
        self.holds[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self.holds[page] += 1

    def release(self, page: int) -> None:
        assert self.holds[page] > 0, f"page {page} is not held"
        self.holds[page] -= 1
        if self.holds[page] == 0:
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def publish(self, page: int, key: bytes) -> bool:
        """Name a held page, which nothing may write from now on. If another has that name, this one stays private."""
        if key in self._by_key:
            return False
        self._by_key[key], self._keys[page] = page, key
        return True

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._by_key[self._keys.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

"""Reading LMDB's file without LMDB, which trusts it: a cut file or a wrong pointer is a crash.

Every page is checked before it is used. A stale page holds records whose checksums are right, so
the list of free pages is read too, and no pointer may lead into it.
"""

import itertools
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from fuzzcore.corpus.storage.records import CorruptRecord

# LMDB 0.9 writes these in the machine's own byte order and word size.
_WORD = struct.Struct("@N")
_PAGE = struct.Struct("@NHHHH")  # its number, unused, its kind, the two ends of its gap
_RUN = struct.Struct("@NHHI")  # the same for a large value, with the pages that it takes
_NODE = struct.Struct("@IHH")  # a value's size or a child's page, flags, the key's size
_META = struct.Struct("@IINN" + 2 * "IHHNNNNN" + "NN")

_MAGIC, _VERSION = 0xBEEFC0DE, 1
_BRANCH, _LEAF, _OVERFLOW, _META_PAGE = 1, 2, 4, 8
_IS_LARGE, _NUMBERED_KEYS, _NO_FOLDER = 1, 8, 0x4000
_NO_ROOT = 2 ** (8 * _WORD.size) - 1
_PAGE_SIZES = [2**power for power in range(12, 17)]
_MOST_DEPTH = 32
#: LMDB may count pages at the end of the file that it never wrote.
_UNWRITTEN_PAGES = 2**14


class _Root(NamedTuple):
    page: int
    depth: int
    entries: int


class Meta(NamedTuple):
    """One of the two first pages. Commits take turns with them."""

    commit: int
    page_size: int
    last_page: int
    free: _Root
    main: _Root


class _Value(NamedTuple):
    #: In the file.
    start: int
    size: int
    is_large: bool


class _Page(NamedTuple):
    keys: list[bytes]
    #: A branch has children, and a leaf values.
    children: list[int]
    values: list[_Value]


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    try:
        data = b""
        if start + size <= file.seek(0, 2):
            file.seek(start)
            while len(data) < size and (more := file.read(size - len(data))):
                data += more
    except OSError as error:
        raise CorruptRecord(f"its file cannot be read ({error.strerror})") from error
    if len(data) < size:
        raise CorruptRecord("its file is cut short")
    return data


def read_meta(file: BinaryIO, number: int, page_size: int = 0) -> Meta:
    """The first is needed to find the second."""
    data = _read(file, number * page_size, _PAGE.size + _META.size)
    magic, version, _, _, *trees, last_page, commit = _META.unpack_from(data, _PAGE.size)
    free, main = trees[:8], trees[8:]
    if (magic, version) != (_MAGIC, _VERSION) or _PAGE.unpack_from(data)[2] != _META_PAGE:
        raise CorruptRecord("its file does not start as LMDB's do on this kind of machine")
    is_sound = free[0] in ([page_size] if number else _PAGE_SIZES) and not main[1]
    if not is_sound or free[1] & ~_NO_FOLDER != _NUMBERED_KEYS:
        raise CorruptRecord("the start of its file makes no sense")
    roots = (_Root(tree[7], tree[2], tree[6]) for tree in (free, main))
    return Meta(commit, free[0], last_page, *roots)


def read_metas(file: BinaryIO) -> tuple[Meta, Meta]:
    first = read_meta(file, 0)
    return first, read_meta(file, 1, first.page_size)


def _nodes(data: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Each one's place in the page, its key, its number and its flags."""
    count = max(0, _PAGE.unpack_from(data)[3] - _PAGE.size) // 2
    for place in struct.unpack_from(f"@{count}H", data, _PAGE.size):
        number, flags, key_size = _NODE.unpack_from(data, place)
        yield place, data[place + _NODE.size : place + _NODE.size + key_size], number, flags


def _value(data: bytes, page: int, after_key: int, size: int, flags: int) -> _Value:
    if flags:
        return _Value(_WORD.unpack_from(data, after_key)[0] * len(data) + _PAGE.size, size, True)
    return _Value(page * len(data) + after_key, size, False)


def _raise(flaw: CorruptRecord) -> None:
    raise flaw


class Tree:
    """The keys and values of one commit. It reads only the pages that it is asked for."""

    def __init__(self, file: BinaryIO, meta: Meta) -> None:
        self._file, self._meta = file, meta
        self._pages: dict[tuple[int, bool], _Page] = {}
        self._free: set[int] = set()

    def read_free_list(self, before: Meta) -> None:
        """`before` is the commit before this one, unless a flipped bit has swapped the two."""
        free: list[int] = []
        follows = not before.main.depth
        for key, value in self._walk(self._meta.free, numbered=True):
            data = self._bytes(value)
            words = struct.unpack_from(f"@{len(data) // _WORD.size}N", data)
            if not words or words[0] >= len(words) or int.from_bytes(key) > self._meta.commit:
                raise CorruptRecord("its list of free pages makes no sense")
            free += (freed := words[1 : 1 + words[0]])
            follows |= int.from_bytes(key) == self._meta.commit and before.main.page in freed
        if not follows or before.commit != max(0, self._meta.commit - 1):
            raise CorruptRecord("the two first pages of its file disagree")
        self._free = set(free)
        known = self._file.seek(0, 2) // self._meta.page_size + len(free) + _UNWRITTEN_PAGES
        is_within = min(free, default=2) >= 2 and max(free, default=0) <= self._meta.last_page
        if len(free) > len(self._free) or not is_within or self._meta.last_page > known:
            raise CorruptRecord("its list of free pages makes no sense")

    def get(self, key: bytes) -> bytes | None:
        number, depth, _ = self._meta.main
        if not self._has_pages(self._meta.main):
            return None
        for _ in range(depth - 1):
            page = self._page(number, _BRANCH)
            number = page.children[bisect_right(page.keys, key, 1) - 1]
        page = self._page(number, _LEAF)
        place = bisect_left(page.keys, key)
        return self._bytes(page.values[place]) if page.keys[place : place + 1] == [key] else None

    def keys(self, prefix: bytes) -> Iterator[bytes]:
        after = (key for key, _ in self._walk(self._meta.main, start=prefix) if key >= prefix)
        return itertools.takewhile(lambda key: key.startswith(prefix), after)

    def verify(self) -> None:
        """Whether LMDB may write here: no entry is missing, and no page has two uses."""
        used: list[int] = []
        for root in (self._meta.free, self._meta.main):
            values = [value for _, value in self._walk(root, numbered=root is self._meta.free)]
            if len(values) != root.entries:
                raise CorruptRecord(f"it has {len(values):,} of its {root.entries:,} records")
            used += (page for value in values if value.is_large for page in self._run(value))
        used += (number for number, _ in self._pages)
        if len(set(used)) < len(used) or not self._free.isdisjoint(used):
            raise CorruptRecord("a page of its file has two uses")

    def survivors(self) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
        """What can still be reached, each with a way to read it."""
        with suppress(CorruptRecord):
            for key, value in self._walk(self._meta.main, on_flaw=lambda flaw: None):
                yield key, partial(_read, self._file, value.start, value.size)

    def _walk(
        self,
        root: _Root,
        start: bytes = b"",
        numbered: bool = False,
        on_flaw: Callable[[CorruptRecord], None] = _raise,
    ) -> Iterator[tuple[bytes, _Value]]:
        """In order, from the leaf that would hold `start`."""
        waiting = [(root.page, root.depth, b"", b"\xff" * 512)] if self._has_pages(root) else []
        seen = set()
        while waiting:
            number, depth, low, high = waiting.pop()
            try:
                page = self._page(number, _LEAF if depth == 1 else _BRANCH, numbered)
                keys = page.keys[depth > 1 :]  # a branch's first key is never looked at
                if number in seen or (keys and not (low <= keys[0] and keys[-1] < high)):
                    raise CorruptRecord(f"page {number:,} of its file is out of place")
            except CorruptRecord as flaw:
                on_flaw(flaw)
                continue
            seen.add(number)
            if depth == 1:
                yield from zip(page.keys, page.values, strict=True)
            else:
                spans = zip(page.children, [low, *keys], [*keys, high], strict=True)
                waiting += [(n, depth - 1, a, b) for n, a, b in spans if b > start][::-1]

    @staticmethod
    def _has_pages(root: _Root) -> bool:
        if root != (_NO_ROOT, 0, 0) and not 1 <= root.depth <= _MOST_DEPTH:
            raise CorruptRecord("the start of its file makes no sense")
        return bool(root.depth)

    def _page(self, number: int, kind: int, numbered: bool = False) -> _Page:
        if (number, kind == _LEAF) not in self._pages:
            size = self._meta.page_size
            self._require_in_use(number)
            try:
                page = _parsed(_read(self._file, number * size, size), number, kind, numbered)
            except (struct.error, ValueError):
                raise CorruptRecord(f"page {number:,} of its file is broken") from None
            self._pages[number, kind == _LEAF] = page
        return self._pages[number, kind == _LEAF]

    def _require_in_use(self, number: int) -> None:
        if not 2 <= number <= self._meta.last_page or number in self._free:
            raise CorruptRecord(f"it points to page {number:,} of its file, which is not in use")

    def _run(self, value: _Value) -> range:
        first = value.start // self._meta.page_size
        self._require_in_use(first)
        number, _, kind, pages = _RUN.unpack(_read(self._file, value.start - _RUN.size, _RUN.size))
        fits = _RUN.size + value.size <= pages * self._meta.page_size
        if (number, kind) != (first, _OVERFLOW) or not fits:
            raise CorruptRecord(f"page {first:,} of its file is broken")
        self._require_in_use(first + pages - 1)
        _read(self._file, (first + pages) * self._meta.page_size - 1, 1)  # LMDB may copy it all
        return range(first, first + pages)

    def _bytes(self, value: _Value) -> bytes:
        if value.is_large:
            self._run(value)
        return _read(self._file, value.start, value.size)


def _parsed(data: bytes, number: int, kind: int, numbered: bool) -> _Page:
    """Raises ValueError unless the nodes fill the end of the page exactly, as LMDB keeps them."""
    own_number, _, own_kind, lower, upper = _PAGE.unpack_from(data)
    page, spans = _Page([], [], []), []
    for place, key, count, flags in _nodes(data):
        end = place + _NODE.size + len(key)
        if kind == _BRANCH:
            page.children.append(count | flags << 32 if _WORD.size == 8 else count)
        elif flags in (0, _IS_LARGE):
            page.values.append(_value(data, number, end, count, flags))
            end += _WORD.size if flags else count
        else:
            raise ValueError
        page.keys.append(_WORD.unpack(key)[0].to_bytes(8) if numbered and key else key)
        spans.append((place, end + end % 2))
    starts, ends = zip(*sorted(spans), strict=True)
    keys = page.keys[kind == _BRANCH :]
    is_packed = (*starts, len(data)) == (upper, *ends) and lower <= upper and not lower % 2
    if (own_number, own_kind) != (number, kind) or not is_packed or keys != sorted(set(keys)):
        raise ValueError
    return page


def scan_pages(file: BinaryIO) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
    """Whatever looks like an entry, of any commit, found without following a pointer."""
    for size in _PAGE_SIZES:
        for number in range(2, file.seek(0, 2) // size):
            with suppress(CorruptRecord, struct.error):
                if _PAGE.unpack(_read(file, number * size, _PAGE.size))[::2][:2] != (number, _LEAF):
                    continue
                data = _read(file, number * size, size)
                for place, key, count, flags in _nodes(data):
                    after_key = place + _NODE.size + len(key)
                    value = _value(data, number, after_key, count, flags)
                    yield key, partial(_read, file, value.start, value.size)

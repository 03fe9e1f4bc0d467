"""Reading the pages of LMDB's file, with every page checked before it is used.

LMDB trusts its file, so a cut file or a wrong pointer crashes the process. py-lmdb has a checker,
`lmdb.verify`, but that cannot replace this module:

- It accepts a flipped bit that makes an older commit look like the last one, and LMDB then returns
  old records whose checksums are right. `Tree.read_free_list` catches that.
- It walks the whole file at every opening, which takes `status` over a second on a corpus of
  200,000 findings. `Tree` checks only the pages that it reads.
- It is valid only for a file that nobody is writing, and it cannot salvage anything.

A freed page still holds records with right checksums, so no pointer may lead to a free page.
"""

import itertools
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from fuzzcore.corpus.storage.records import (
    BATCH_BYTES,
    Batch,
    CorruptRecord,
    RecoveredRecord,
    expect,
)
from fuzzcore.corpus.storage.structs import without_garbage_collection

# LMDB 0.9 writes these structures in the machine's own byte order and word size.
_WORD = struct.Struct("@N")
#: The start of a page: its number, padding, its kind, and the two ends of its free space.
_PAGE = struct.Struct("@NHHHH")
#: The start of the overflow pages of a large value: a number, padding, a kind and a page count.
_OVERFLOW_HEADER = struct.Struct("@NHHI")
#: The start of a node: a value's size or a child's page number, flags, and the key's size.
_NODE = struct.Struct("@IHH")
#: A meta page: magic, version, address, map size, two trees, the last page and the commit's number.
_META = struct.Struct("@IINN" + 2 * "IHHNNNNN" + "NN")

_MAGIC, _VERSION = 0xBEEFC0DE, 1
_BRANCH, _LEAF, _OVERFLOW, _META_PAGE = 1, 2, 4, 8
_IS_LARGE, _NUMBERED_KEYS, _NO_FOLDER = 1, 8, 0x4000
_NO_ROOT = 2 ** (8 * _WORD.size) - 1
_PAGE_SIZES = [2**power for power in range(12, 17)]
_MAX_DEPTH = 32
#: A size that a file may have on any system.
_SURE_FILE_SIZE = 2**31
#: LMDB may count pages at the end of the file that it never wrote.
_UNWRITTEN_PAGES = 2**14
#: A key that is greater than any that LMDB can store.
_AFTER_ALL_KEYS = b"\xff" * 512


class _Root(NamedTuple):
    """The root of a B+ tree."""

    page: int
    depth: int
    entries: int


class Meta(NamedTuple):
    """One of the two first pages of the file. Commits overwrite them alternately."""

    commit: int
    page_size: int
    last_page: int
    #: The tree of free pages, and the tree of records.
    free: _Root
    main: _Root


class _Value(NamedTuple):
    """Where a value lies in the file. A large value has overflow pages of its own."""

    start: int
    size: int
    is_large: bool


class _Page(NamedTuple):
    """A parsed page. A branch has children, and a leaf has values."""

    keys: list[bytes]
    children: list[int]
    values: list[_Value]


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    """Return exactly `size` bytes from `start`, or raise CorruptRecord."""
    try:
        data = b""
        # A damaged pointer may ask for more than the memory holds, or than a system call takes.
        is_plausible = size <= _PAGE_SIZES[-1] and start < _SURE_FILE_SIZE
        if is_plausible or start + size <= file.seek(0, 2):
            file.seek(start)
            while len(data) < size and (more := file.read(size - len(data))):
                data += more
    except OSError as error:
        raise CorruptRecord(f"its file cannot be read ({error.strerror})") from error
    if len(data) < size:
        raise CorruptRecord("its file is cut short")
    return data


def read_meta(file: BinaryIO, number: int, page_size: int = 0) -> Meta:
    """Read meta page 0 or 1. Finding page 1 takes the `page_size` that page 0 gives."""
    data = _read(file, number * page_size, _PAGE.size + _META.size)
    magic, version, _, _, *trees, last_page, commit = _META.unpack_from(data, _PAGE.size)
    # Each tree has: padding, flags, depth, three page counts, entries and its root page.
    # LMDB keeps the page size in the padding of the tree of free pages.
    free, main = trees[:8], trees[8:]
    if (magic, version) != (_MAGIC, _VERSION) or _PAGE.unpack_from(data)[2] != _META_PAGE:
        raise CorruptRecord("its file does not start as LMDB's do on this kind of machine")
    is_valid = free[0] in ([page_size] if number else _PAGE_SIZES) and not main[1]
    if not is_valid or free[1] & ~_NO_FOLDER != _NUMBERED_KEYS:
        raise CorruptRecord("the start of its file makes no sense")
    roots = (_Root(tree[7], tree[2], tree[6]) for tree in (free, main))
    return Meta(commit, free[0], last_page, *roots)


def read_metas(file: BinaryIO) -> tuple[Meta, Meta]:
    """Read both meta pages."""
    first = read_meta(file, 0)
    return first, read_meta(file, 1, first.page_size)


def _nodes(data: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Yield each node of a page: its offset, its key, its size or child, and its flags."""
    count = max(0, _PAGE.unpack_from(data)[3] - _PAGE.size) // 2
    for place in struct.unpack_from(f"@{count}H", data, _PAGE.size):
        number, flags, key_size = _NODE.unpack_from(data, place)
        yield place, data[place + _NODE.size : place + _NODE.size + key_size], number, flags


def _value(data: bytes, page: int, after_key: int, size: int, flags: int) -> _Value:
    """Locate the value of a node, whose key ends at the offset `after_key` in the page `data`."""
    if flags:
        return _Value(_WORD.unpack_from(data, after_key)[0] * len(data) + _PAGE.size, size, True)
    return _Value(page * len(data) + after_key, size, False)


class Tree:
    """One commit as a `Source` of records. Pages are read and checked only when they are needed."""

    def __init__(self, file: BinaryIO, meta: Meta) -> None:
        self._file, self._meta = file, meta
        self._pages: dict[tuple[int, bool], _Page] = {}
        self._free: set[int] = set()

    def read_free_list(self, before: Meta) -> None:
        """Read and check the list of free pages. Call this before any other method.

        `before` is the other meta page. Raise CorruptRecord unless this commit freed the root of
        `before`, since a flipped bit may have made an older commit look like the last one.
        """
        free: list[int] = []
        follows = not before.main.depth
        for key, value in self._walk(self._meta.free, numbered=True):
            data = self._bytes(value)
            words = struct.unpack_from(f"@{len(data) // _WORD.size}N", data)
            if not words or words[0] >= len(words) or int.from_bytes(key) > self._meta.commit:
                raise CorruptRecord("its list of free pages makes no sense")
            freed = words[1 : 1 + words[0]]
            free += freed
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

    def batches(self, prefix: bytes) -> Iterator[Batch]:
        batch: Batch = {}
        size = 0
        for number, low, high in self._leaves(self._meta.main, prefix, prefix + _AFTER_ALL_KEYS):
            records = self._leaf_records(number, low, high, prefix)
            batch |= records
            size += sum(map(len, records.values()))
            if size >= BATCH_BYTES:
                yield batch
                batch, size = {}, 0
        yield batch

    @without_garbage_collection()
    def verify(self) -> None:
        """Raise CorruptRecord if an entry is missing or a page has two uses.

        LMDB can safely write to a file that passes.
        """
        used: list[int] = []
        for root in (self._meta.free, self._meta.main):
            values = [value for _, value in self._walk(root, numbered=root is self._meta.free)]
            if len(values) != root.entries:
                raise CorruptRecord(f"it has {len(values):,} of its {root.entries:,} records")
            used += (
                page for value in values if value.is_large for page in self._overflow_pages(value)
            )
        used += (number for number, _ in self._pages)
        if len(set(used)) < len(used) or not self._free.isdisjoint(used):
            raise CorruptRecord("a page of its file has two uses")

    def recover(self) -> Iterator[RecoveredRecord]:
        """Yield the records that can be reached without passing through a damaged page."""
        with suppress(CorruptRecord):
            for key, value in self._walk(self._meta.main, skip_damage=True):
                yield key, partial(_read, self._file, value.start, value.size)

    def _walk(
        self,
        root: _Root,
        start: bytes = b"",
        numbered: bool = False,
        skip_damage: bool = False,
    ) -> Iterator[tuple[bytes, _Value]]:
        """Yield a tree's entries in order, beginning with the leaf that would hold `start`.

        `numbered` says that the keys are integers, as in the tree of free pages.
        """
        for number, low, high in self._leaves(root, start, _AFTER_ALL_KEYS, numbered, skip_damage):
            try:
                page = self._page(number, _LEAF, numbered)
                _require_between(number, page.keys, low, high)
            except CorruptRecord:
                if skip_damage:
                    continue
                raise
            yield from zip(page.keys, page.values, strict=True)

    def _leaves(
        self,
        root: _Root,
        start: bytes,
        stop: bytes,
        numbered: bool = False,
        skip_damage: bool = False,
    ) -> Iterator[tuple[int, bytes, bytes]]:
        """Yield in order, and unread, the leaves that may hold keys from `start` to `stop`.

        Each comes as its page number, and the range in which its keys must lie. The ranges do not
        overlap, so a leaf that is reached twice fails the check of its keys.
        """
        waiting = [(root.page, root.depth, b"", _AFTER_ALL_KEYS)] if self._has_pages(root) else []
        seen = set()
        while waiting:
            number, depth, low, high = waiting.pop()
            if depth == 1:
                yield number, low, high
                continue
            try:
                page = self._page(number, _BRANCH, numbered)
                keys = page.keys[1:]  # A branch's first key is unused.
                _require_between(number, keys, low, high)
                if number in seen:
                    raise CorruptRecord(f"page {number:,} of its file is out of place")
            except CorruptRecord:
                if skip_damage:
                    continue
                raise
            seen.add(number)
            spans = zip(page.children, [low, *keys], [*keys, high], strict=True)
            waiting += reversed(
                [
                    (child, depth - 1, first, end)
                    for child, first, end in spans
                    if end > start and first < stop
                ]
            )

    def _leaf_records(self, number: int, low: bytes, high: bytes, prefix: bytes) -> Batch:
        """Read those records of one leaf whose keys start with `prefix`.

        `_page` also checks that the nodes leave no gaps, which takes as long again. Only a writer
        relies on that. A node that is wrong in any other way fails its record's checksum.
        """
        self._require_in_use(number)
        data = _read(self._file, number * self._meta.page_size, self._meta.page_size)
        keys, records = [], {}
        try:
            stored_number, _, kind, lower, upper = _PAGE.unpack_from(data)
            places = memoryview(data)[_PAGE.size : lower].cast("H")
            # The free space of a page may still hold an earlier version of a record.
            if stored_number != number or kind != _LEAF or not lower <= upper <= min(places):
                raise ValueError
            for place in places:
                size, flags, key_size = _NODE.unpack_from(data, place)
                after_key = place + _NODE.size + key_size
                keys.append(key := data[after_key - key_size : after_key])
                if not key.startswith(prefix):
                    continue
                if flags:
                    expect(flags == _IS_LARGE)
                    records[key] = self._bytes(_value(data, number, after_key, size, flags))
                else:
                    records[key] = data[after_key : after_key + size]
            expect(keys == sorted(set(keys)))
        except (struct.error, TypeError, ValueError):
            raise CorruptRecord(f"page {number:,} of its file is broken") from None
        _require_between(number, keys, low, high)
        return records

    @staticmethod
    def _has_pages(root: _Root) -> bool:
        if root != (_NO_ROOT, 0, 0) and not 1 <= root.depth <= _MAX_DEPTH:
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

    def _overflow_pages(self, value: _Value) -> range:
        """Check the pages of a large value, and return their numbers."""
        first = value.start // self._meta.page_size
        self._require_in_use(first)
        number, _, kind, pages = _OVERFLOW_HEADER.unpack(
            _read(self._file, value.start - _OVERFLOW_HEADER.size, _OVERFLOW_HEADER.size)
        )
        fits = _OVERFLOW_HEADER.size + value.size <= pages * self._meta.page_size
        if (number, kind) != (first, _OVERFLOW) or not fits:
            raise CorruptRecord(f"page {first:,} of its file is broken")
        self._require_in_use(first + pages - 1)
        # The file must reach the end of the last page, because LMDB may copy whole pages.
        _read(self._file, (first + pages) * self._meta.page_size - 1, 1)
        return range(first, first + pages)

    def _bytes(self, value: _Value) -> bytes:
        if value.is_large:
            self._overflow_pages(value)
        return _read(self._file, value.start, value.size)


def _require_between(number: int, keys: list[bytes], low: bytes, high: bytes) -> None:
    """Raise CorruptRecord unless the sorted keys of the page `number` lie from `low` to `high`."""
    if keys and not (low <= keys[0] and keys[-1] < high):
        raise CorruptRecord(f"page {number:,} of its file is out of place")


def _parsed(data: bytes, number: int, kind: int, numbered: bool) -> _Page:
    """Parse a page. Raise ValueError unless it has this `number` and `kind`, and is well formed.

    LMDB keeps a page's keys sorted, and packs its nodes without gaps at the end of the page.
    """
    stored_number, _, stored_kind, lower, upper = _PAGE.unpack_from(data)
    page, spans = _Page([], [], []), []
    for place, key, count, flags in _nodes(data):
        end = place + _NODE.size + len(key)
        if kind == _BRANCH:
            page.children.append(count | flags << 32 if _WORD.size == 8 else count)
        else:
            expect(flags in (0, _IS_LARGE))
            page.values.append(_value(data, number, end, count, flags))
            end += _WORD.size if flags else count
        page.keys.append(_WORD.unpack(key)[0].to_bytes(8) if numbered and key else key)
        spans.append((place, end + end % 2))
    starts, ends = zip(*sorted(spans), strict=True)
    keys = page.keys[1:] if kind == _BRANCH else page.keys
    is_packed = (*starts, len(data)) == (upper, *ends) and lower <= upper and not lower % 2
    expect((stored_number, stored_kind) == (number, kind))
    expect(is_packed and keys == sorted(set(keys)))
    return page


def scan_pages(file: BinaryIO) -> Iterator[RecoveredRecord]:
    """Yield whatever looks like a record of any commit, without relying on the trees."""
    for size in _PAGE_SIZES:
        for number in range(2, file.seek(0, 2) // size):
            with suppress(CorruptRecord, struct.error):
                stored_number, _, kind, _, _ = _PAGE.unpack(_read(file, number * size, _PAGE.size))
                if (stored_number, kind) != (number, _LEAF):
                    continue
                data = _read(file, number * size, size)
                for place, key, count, flags in _nodes(data):
                    after_key = place + _NODE.size + len(key)
                    value = _value(data, number, after_key, count, flags)
                    yield key, partial(_read, file, value.start, value.size)

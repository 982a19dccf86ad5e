"""A pickle as plain data. Nothing that it names is imported or called: a call becomes an `Instance`.

Python's own unpickler, even with `find_class` replaced, loads every byte string into memory, allocates
what a memo index asks for, and overflows the C stack when it hashes a deeply nested key.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from monitor.errors import Corrupt
from monitor.formats.binary.regions import SAVE_AGAIN, Region
from monitor.formats.limits import Budget
from monitor.storage.files import Files


@dataclass(frozen=True, slots=True, eq=False)
class Global:
    name: str
    """With its module: `torch._utils._rebuild_tensor_v2`."""


@dataclass(slots=True, eq=False)
class Instance:
    """What a call would have made, and what the pickle then put into it."""

    kind: str
    args: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any] | None = None
    items: list[Any] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Blob:
    """Bytes, or a long text in UTF-8, left where they are in the file."""

    region: Region
    is_text: bool


_LONG = 1024
_MARGIN = 2 * _LONG + 16  # no opcode that we read whole is longer
_WINDOW = 1 << 16
_START_COST = 200
_DCP_RECORDS, _WORK_FOR_A_DCP_RECORD = "torch.distributed.checkpoint.", 100

_U16, _U32, _I32, _F64 = (struct.Struct(code).unpack_from for code in ("<H", "<I", "<i", ">d"))
# Opcodes followed by a length and that many bytes: the length's width, and whether the bytes are text.
_COUNTED: dict[int, tuple[int, bool | None]] = {
    0x8C: (1, True),
    0x58: (4, True),
    0x8D: (8, True),
    0x43: (1, False),
    0x42: (4, False),
    0x8E: (8, False),
}
_COUNTED |= {0x96: (8, False), 0x55: (1, None), 0x54: (4, None)}  # Python 2's strings may be either
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}


def load(
    region: Region, files: Files, budget: Budget, persistent: Callable[[Any], Any] = lambda _: None, start: int = 0
) -> tuple[Any, int]:
    """The pickle at `start`, and where it ends. Keys become text, but for objects; sets become lists."""
    try:
        return _run(region, files, budget, persistent, start)
    except (IndexError, TypeError, ValueError, struct.error) as error:
        raise Corrupt(region.path, "its pickle is cut short or damaged", SAVE_AGAIN) from error


def _run(region: Region, files: Files, budget: Budget, persistent: Callable[[Any], Any], base: int) -> tuple[Any, int]:
    """The commonest opcodes come first and are handled in line, since a tensor takes about thirty of them."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    push, pop = stack.append, stack.pop
    data, at, safe, work = b"", 0, -1, _START_COST
    while True:
        if at > safe:
            budget.spend(work)
            base, at, work = base + at, 0, 0
            data = region.read(files, base, _WINDOW)
            safe = len(data) - (_MARGIN if len(data) == _WINDOW else 0)
        op = data[at]
        at += 1
        work += 1
        if op == 0x72 or op == 0x71:  # LONG_BINPUT, BINPUT
            index = _U32(data, at)[0] if op == 0x72 else data[at]
            at += 4 if op == 0x72 else 1
            if index == len(memo):
                memo.append(stack[-1])
            elif index == 1 and not memo:  # Python 2 counts from 1
                memo += None, stack[-1]
            else:
                memo[index] = stack[-1]
                work += 1
        elif op == 0x68:  # BINGET
            push(memo[data[at]])
            at += 1
        elif op == 0x4B:  # BININT1
            push(data[at])
            at += 1
        elif op == 0x94:  # MEMOIZE
            memo.append(stack[-1])
        elif op == 0x28:  # MARK
            marks.append(len(stack))
            work += 1
        elif op == 0x58 and (size := _U32(data, at)[0]) <= _LONG:  # BINUNICODE
            at += 4 + size
            push(text := data[at - size : at].decode("utf-8", "surrogatepass"))
            work += 3 + (size >> 4 if len(text) == size else 2 + (size >> 2))
        elif op == 0x74 or 0x85 <= op <= 0x87:  # TUPLE, TUPLE1 to TUPLE3
            first = marks.pop() if op == 0x74 else len(stack) - (op - 0x84)
            stack[first:] = (tuple(stack[first:]),)
            work += 3
        elif op == 0x52 or op == 0x81:  # REDUCE, NEWOBJ
            args = pop()
            stack[-1] = _called(stack[-1], args)
            work += 4
            if op == 0x81 and type(stack[-1]) is Instance and stack[-1].kind.startswith(_DCP_RECORDS):
                budget.refund(_WORK_FOR_A_DCP_RECORD)
        elif op in _CONSTANTS:
            push(_CONSTANTS[op])
            work += 1
        elif op == 0x4D:  # BININT2
            push(_U16(data, at)[0])
            at += 2
            work += 2
        elif op == 0x51:  # BINPERSID
            stack[-1] = persistent(stack[-1])
            work += 14
        elif op == 0x4A:  # BININT
            push(_I32(data, at)[0])
            at += 4
            work += 2
        elif op == 0x6A:  # LONG_BINGET
            push(memo[_U32(data, at)[0]])
            at += 4
            work += 2
        elif op == 0x47:  # BINFLOAT
            push(_F64(data, at)[0])
            at += 8
            work += 2
        elif op in _COUNTED:
            width, is_text = _COUNTED[op]
            size = int.from_bytes(data[at : at + width], "little")
            at += width
            if size > _LONG or is_text is False:
                push(Blob(region.part(base + at, size), bool(is_text)))
                work += 18 if size <= _LONG else 50
            else:
                push(data[at : at + size].decode("utf-8" if is_text else "latin-1", "surrogatepass"))
                work += 5 + (size >> 4 if stack[-1].isascii() else size >> 2)
            at += size
        elif op == 0x2E:  # STOP
            budget.spend(work)
            return pop(), base + at
        elif op in _FILLING:
            budget.spend(_fill(op, stack, marks, budget))
        else:
            at, cost = _rare(op, data, at, stack, marks)
            work += cost


def _called(target: object, args: object) -> object:
    if type(args) is not tuple:
        raise TypeError
    kind = target.name if type(target) is Global else "?"
    return {} if kind == "collections.OrderedDict" and not args else Instance(kind, args)


def _take(stack: list[Any], first: int) -> list[Any]:
    taken = stack[first:]
    del stack[first:]
    return taken


# SETITEM, APPEND, SETITEMS, APPENDS, ADDITEMS: how many values each takes (None for all since the mark).
_FILLING = {0x73: 2, 0x61: 1, 0x75: None, 0x65: None, 0x90: None}


def _fill(op: int, stack: list[Any], marks: list[int], budget: Budget) -> int:
    count = _FILLING[op]
    values = _take(stack, marks.pop() if count is None else len(stack) - count)
    target = stack[-1]
    if op not in (0x73, 0x75):
        if type(target) is Instance:
            owner, target = target, target.items or []
            owner.items = target
        list.extend(target, values)
        return 7
    budget.spend(2 * len(values))
    if type(target) is Instance:
        owner, target = target, target.entries or {}
        owner.entries = target
    if type(target) is not dict:
        raise TypeError
    for key, value in zip(values[::2], values[1::2], strict=True):
        if type(key) is not str and type(key) is not Instance:
            key = key_text(key)
            budget.spend(4 + len(key) // 4)
        if key in target:  # 1 and "1", say; neither value may be lost
            key = f"{key_text(key)}#{len(target)}"
            budget.spend(4 + len(key) // 4)
        target[key] = value
    return 10


def key_text(key: object) -> str:
    """A key as part of a name. Hashing only text also leaves a file no way to make keys collide."""
    parts = key.args if isinstance(key, Instance) else key if type(key) is tuple else (key,)
    return ".".join(str(part) if isinstance(part, str | int | float | None) else "?" for part in parts[:8]) or "?"


def _line(data: bytes, at: int) -> tuple[str, int]:
    end = data.index(b"\n", at, at + _LONG)
    return data[at:end].decode(), end + 1


def _rare(op: int, data: bytes, at: int, stack: list[Any], marks: list[int]) -> tuple[int, int]:
    """Returns the next opcode's place, and this one's cost."""
    if op == 0x7D:  # EMPTY_DICT
        stack.append({})
    elif op in (0x5D, 0x8F):  # EMPTY_LIST, EMPTY_SET
        stack.append([])
    elif op == 0x62:  # BUILD
        state = stack.pop()
        if type(stack[-1]) is Instance:
            stack[-1].state = state
    elif op == 0x80:  # PROTO
        at += 1
    elif op == 0x95:  # FRAME
        at += 8
    elif op in (0x63, 0x93):  # GLOBAL, STACK_GLOBAL
        if op == 0x63:
            module, at = _line(data, at)
            name, at = _line(data, at)
        else:
            module, name = _take(stack, -2)
        stack.append(Global(".".join((module, name))))
        return at, 12 + len(stack[-1].name) // 4
    elif op == 0x8A:  # LONG1
        size = data[at]
        stack.append(int.from_bytes(data[at + 1 : at + 1 + size], "little", signed=True))
        return at + 1 + size, 6 + size // 8
    elif op == 0x8B:  # LONG4: a number of over 600 digits counts nothing that we need
        stack.append(None)
        at += 4 + _U32(data, at)[0]
        return at, 50
    elif op in (0x49, 0x4C):  # INT, LONG
        digits, at = _line(data, at)
        stack.append(digits == "01" if digits in ("00", "01") else int(digits.removesuffix("L")))
        return at, 12 + len(digits) // 4
    elif op == 0x92:  # NEWOBJ_EX
        args, keywords = _take(stack, -2)
        stack[-1] = _called(stack[-1], args)
        if type(stack[-1]) is Instance and type(keywords) is dict:
            stack[-1].entries = keywords
        return at, 12
    elif op in (0x91, 0x6C):  # FROZENSET, LIST
        stack.append(_take(stack, marks.pop()))
    elif op == 0x30:  # POP
        stack.pop()
    elif op == 0x31:  # POP_MARK
        _take(stack, marks.pop())
    elif op == 0x32:  # DUP
        stack.append(stack[-1])
    else:
        raise ValueError(f"opcode {op:#x}")
    return at, 4

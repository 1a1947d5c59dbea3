"""Reading the text of a compiled program, which is the one public view of it."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADING = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
# No shape has a space before a name and a parenthesis, so the first of those is the opcode.
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([^\]]*)\](?:\{([^}]*)\})?")
_NAME = re.compile(r"%([\w.-]+)")
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(%[\w.-]+|\{.*?\})")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')


class ArrayType(NamedTuple):
    """The type of one device's part of a value. `layout` is XLA's text, as in `1,0:T(8,128)`."""

    dtype: str
    shape: tuple[int, ...]
    layout: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The number of rows. Tables may be stacked, so all axes but the last count."""
        return math.prod(self.shape[:-1] or self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.ceil(self.size * (int(bits[0]) if bits else 8 * (self.dtype == "pred")) / 8)


@dataclasses.dataclass(eq=False)
class Instruction:
    """One operation. A tuple's arrays are in one flat list, however it nests."""

    opcode: str
    type: str
    arrays: list[ArrayType]
    operands: list["Instruction"]
    attributes: str
    callees: dict[str, list["Computation"]]

    @property
    def source(self) -> str:
        """JAX's name for the operation or argument that this came from, if the compiler kept it."""
        found = _OP_NAME.search(self.attributes)
        return re.sub(r"\\(.)", r"\1", found[1]) if found else ""

    @property
    def called(self) -> list["Computation"]:
        """The programs that this runs, leaving out one that only combines two numbers."""
        skipped = "" if self.opcode == "call" else "to_apply"
        return [x for role, some in self.callees.items() if role != skipped for x in some]

    def number(self, attribute: str) -> int:
        found = re.search(rf"\b{attribute}=(\d+)", self.attributes)
        return int(found[1]) if found else 0

    def element(self, index: int) -> slice:
        """Where one element of this tuple is among `arrays`."""
        depth, counts = 0, [0]
        for token in re.findall(r"[(),#]", _ARRAY.sub("#", self.type)):
            depth += (token == "(") - (token == ")")
            counts[-1] += token == "#"
            if token == "," and depth == 1:
                counts.append(0)
        return slice(sum(counts[:index]), sum(counts[: index + 1]))

    def aliases(self) -> dict[int, int]:
        """For each result of a custom call that is written over an operand, that operand."""
        listing = re.search(r"output_to_operand_aliasing=\{(.*?\))\}", self.attributes)
        pairs = re.findall(r"\{(\d*)\}: \((\d+),", listing[1] if listing else "")
        return {int(result or 0): int(operand) for result, operand in pairs}


@dataclasses.dataclass(eq=False)
class Computation:
    """Instructions in an order in which each comes after its operands."""

    instructions: list[Instruction]
    parameters: list[Instruction]
    root: Instruction


class HloModule(NamedTuple):
    """A program. `heirs` has, for a parameter's number, the result that takes over its buffer."""

    entry: Computation
    heirs: dict[int, int]


def parse(text: str) -> HloModule:
    """The program of `Compiled.as_text()`."""
    computations: dict[str, Computation] = {}
    entry, lines = None, iter(text.splitlines())
    for line in lines:
        if heading := _HEADING.match(line):
            computations[heading[2]] = _computation(lines, computations)
            entry = computations[heading[2]] if heading[1] else entry
    if entry is None:
        raise ValueError("it has no entry")
    pairs = re.findall(r"\{(\d*)\}: \((\d+), \{\}, \w+-alias\)", text.partition("\n")[0])
    return HloModule(entry, {int(parameter): int(result or 0) for result, parameter in pairs})


def walk(computation: Computation, in_loop: bool = False) -> Iterator[tuple[Instruction, bool]]:
    """Every instruction that may run, and whether it is inside a loop."""
    for instruction in computation.instructions:
        yield instruction, in_loop
        for callee in instruction.called:
            yield from walk(callee, in_loop or instruction.opcode == "while")


def _computation(lines: Iterator[str], known: dict[str, Computation]) -> Computation:
    named: dict[str, Instruction] = {}
    parameters, root = {}, None
    for line in lines:
        if line.startswith("}"):
            break
        if not (match := _INSTRUCTION.match(line)):
            continue
        is_root, name, type, opcode, rest = match.groups()
        inside, attributes = _split_at_closing(rest)
        callees = {
            found[0].partition("=")[0]: [known[x] for x in _NAME.findall(found[1])]
            for found in _CALLEES.finditer(attributes.partition("metadata={")[0])
        }
        if 'custom_call_target="ConcatBitcast"' in attributes:  # A TPU's, which moves nothing.
            opcode = "bitcast"
        operands = [named[x] for x in _NAME.findall(inside)]
        instruction = Instruction(opcode, type, _arrays(type), operands, attributes, callees)
        named[name] = instruction = _made_synchronous(instruction)
        if opcode == "parameter":
            parameters[int(inside)] = instruction
        root = instruction if is_root else root
    finished = [x for x in named.values() if not x.opcode.endswith("-start")]
    return Computation(finished, [parameters[i] for i in sorted(parameters)], root or finished[-1])


def _split_at_closing(text: str) -> tuple[str, str]:
    depth = 1
    for parenthesis in re.finditer(r"[()]", text):
        depth += 1 if parenthesis[0] == "(" else -1
        if depth == 0:
            return text[: parenthesis.start()], text[parenthesis.end() :]
    return text, ""


def _arrays(type: str) -> list[ArrayType]:
    return [
        ArrayType(dtype, tuple(map(int, re.findall(r"\d+", sizes))), layout)
        for dtype, sizes, layout in _ARRAY.findall(type)
    ]


def _made_synchronous(done: Instruction) -> Instruction:
    """Folds the start of each asynchronous operation into its end, which then stands for both."""
    if not (done.opcode.endswith("-done") and done.operands[0].opcode.endswith("-start")):
        return done
    start = done.operands[0]
    opcode = "call" if start.opcode == "async-start" else start.opcode.removesuffix("-start")
    return dataclasses.replace(start, opcode=opcode, type=done.type, arrays=done.arrays)

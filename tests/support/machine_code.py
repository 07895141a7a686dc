"""Checks of an NVIDIA kernel's machine code, which need no GPU."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


def _dump(kernel, tool, *options):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([tool.path, *options, cubin.name], text=True, stderr=subprocess.DEVNULL)


def registers_and_stack(kernel):
    """Of one thread. The stack, in bytes, holds what was spilled."""
    usage = _dump(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


class _Instruction(NamedTuple):
    text: str
    reads: frozenset
    writes: frozenset
    """Numbers of uniform registers."""
    targets: list
    falls_through: bool


def _parse(text):
    predicate, opcode, operands = re.fullmatch(r"(@\S+ +)?(\S+) *(.*)", text).groups()
    result = re.match(r"(?:U?P\w, )?UR(\d+)\b", operands)
    width = 4 if ".128" in opcode else 2 if re.search(r"\.64|\.WIDE|CS2UR", opcode) else 1
    has_result = result and opcode.startswith(("U", "S2UR", "CS2UR", "R2UR", "VOTEU", "REDUX", "ELECT", "LDCU"))
    writes = range(int(result[1]), int(result[1]) + width) if has_result else ()
    sources = operands[result.end() :] if has_result else operands
    # Four registers hold a wgmma's two descriptors. If its left operand is in registers, the first two are idle.
    if wgmma := re.match(r"R\d+, (R\d+, )?gdesc\[UR(\d+)\]", operands):
        reads = range(int(wgmma[2]) + (2 if wgmma[1] else 0), int(wgmma[2]) + 4)
    else:
        reads = map(int, re.findall(r"\bUR(\d+)", sources))
    targets = re.findall(r"\.L_x_\d+", operands) if opcode.startswith(("BRA", "BRX")) else []
    is_final = opcode.startswith(("BRA", "BRX", "EXIT")) and not predicate and not re.match(r"!?U?[PR]\d+,", operands)
    return _Instruction(text, frozenset(reads), frozenset(writes), targets, not is_final)


def unwritten_reads(listing):
    """The wgmmas of an `nvdisasm` listing whose descriptors, on some path, come from a register that nothing wrote.

    No source can ask for that, so each is a fault of ptxas.
    """
    code, labels = [], {}
    for label, text in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*?) *;", listing, re.MULTILINE):
        if label:
            labels[label] = len(code)
        else:
            code.append(_parse(text))
    written, todo = {0: frozenset()}, [0]
    while todo:
        at = todo.pop()
        after = written[at] | code[at].writes if code[at].reads <= written[at] else written[at] - code[at].writes
        for following in [labels[label] for label in code[at].targets] + [at + 1] * code[at].falls_through:
            merged = written.get(following, after) & after
            if following < len(code) and merged != written.get(following):
                written[following] = merged
                todo.append(following)
    return [code[at].text for at in sorted(written) if "gdesc" in code[at].text and code[at].reads - written[at]]


def overwritten_operands(listing):
    """The instructions that write a register while a wgmma may still read it as its left operand.

    The hardware does not wait there, and ptxas has dropped a copy that kept the two apart. This follows the order of
    addresses, since a product and its wait lie in one pass of a loop.
    """
    groups, found = [set()], []
    for text in re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?(.*?) *;", listing):
        if "GMMA" in text:
            if left := re.match(r"\S+ R\d+, R(\d+), gdesc", text):
                groups[-1] |= set(range(int(left[1]), int(left[1]) + 4))
            groups += [set()] * text.endswith("gsb0")
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif result := re.match(r"(?!ST|BAR|BRX|RED|WARPSYNC)(\S+) (?:P\w, )?R(\d+)\b", text):
            width = (
                4 if re.search(r"\.128|88\.4", result[1]) else 2 if re.search(r"\.64|88\.2|WIDE|CS2R", result[1]) else 1
            )
            if any(int(result[2]) + i in group for i in range(width) for group in groups):
                found.append(text)
    return found


def wgmma_faults(kernel):
    code = listing(kernel)
    return unwritten_reads(code) + overwritten_operands(code)


def listing(kernel):
    """Triton's own, `asm["sass"]`, ends after 4,096 instructions."""
    return _dump(kernel, triton.knobs.nvidia.nvdisasm, "-c")


def main_loop(kernel):
    """The opcodes of the loop with the most `mma.sync`."""
    opcodes, labels, loops = [], {}, []
    for label, text in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*?) *;", listing(kernel), re.MULTILINE):
        if label:
            labels[label] = len(opcodes)
        else:
            opcodes.append(re.match(r"(?:@\S+ +)?(\w+)", text)[1])
            loops += [opcodes[labels[target] :] for target in _parse(text).targets if target in labels]
    return max(loops, key=lambda loop: loop.count("HMMA"))

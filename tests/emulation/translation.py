"""Rewrites preprocessed CUDA as C++: its `asm` statements and its shared variables."""

import re

from emulation.instructions import INSTRUCTIONS

_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(r"\basm\s*(?:volatile\s*)?\(")
_SHARED = re.compile(
    r"(?P<dynamic>extern\s+)?__shared__\s+(?:(?:__align__|alignas)\((?P<alignment>\w+)\)\s*)?"
    r"(?P<type>[^;\[]+?)\s+(?P<name>\w+)\s*(?P<extents>\[[^;]*\])?;"
)
_TYPES = {"h": "u16", "r": "u32", "l": "u64", "f": "f32", "n": "int"}
_REGISTER_TYPES = {"pred": "bool", "f32": "f32", "b16": "u16", "b64": "u64", "u64": "u64"}


def _split(text, separator, start=0):
    """The parts between outermost separators, up to the end or to a bracket that closes nothing."""
    parts, depth, end = [], 0, len(text)
    # A `::` inside brackets belongs to C++, and one outside is two separators.
    for token in re.compile(rf"{_STRING}|[][(){{}}{separator}]").finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0:
            end = token.start()
            break
        if depth == 0 and token[0] == separator:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:end].strip()], end


def _items(text):
    return [item for item in _split(text, ",")[0] if item]


def _operand(text, names):
    """An address loses its brackets, and a vector becomes a list of its registers' addresses."""

    def scalars(text):
        text = re.sub(r"\b0[fF]([0-9a-fA-F]{8})\b", r"__uint_as_float(0x\1)", text)
        return re.sub(r"%(\d+)", lambda slot: names[int(slot[1])], text.removeprefix("_|"))

    if text.startswith("["):
        return scalars(text[1:-1])
    if text.startswith("{"):
        registers = (
            f"emulator::Immediate({scalars(x)}).address()" if x[0].isdigit() else f"&{scalars(x)}"
            for x in _items(text[1:-1])
        )
        return f"{{{', '.join(registers)}}}"
    return scalars(text)


def _instruction(opcode, operands):
    for pattern, template in INSTRUCTIONS.items():
        if match := re.fullmatch(pattern, opcode):
            lists = {"all": ", ".join(operands), "rest": ", ".join(operands[1:])}
            return template.format(*operands, **lists, **match.groupdict(""))
    # Every kernel includes all of ptx.cuh, so only those that reach the instruction may fail.
    return f'emulator::fail("{opcode} is not in tests/emulation/instructions.py")'


def _statements(ptx, names):
    ptx = re.sub(r"//.*", "", ptx.replace("\\n", "\n").replace("\\t", " "))
    labels, lines = [], []
    for statement in filter(None, (x.lstrip("{} \n") for x in ptx.split(";"))):
        if declared := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement, re.DOTALL):
            lines.append(f"{_REGISTER_TYPES.get(declared[1], 'u32')} {declared[2]};")
            continue
        label, condition, opcode, operands = re.fullmatch(
            r"(?:(\w+):(?!:)\s*)?(?:@(!?\w+)\s+)?(\S*)\s*(.*)", statement, re.DOTALL
        ).groups()
        call = opcode and _instruction(opcode, [_operand(x, names) for x in _items(operands)])
        if label:
            labels.append(f"__label__ {label};")
            lines.append(f"{label}:")
        lines.append(f"if ({condition}) {{ {call}; }}" if condition else f"{call};")
    return " ".join(labels + lines)


def _asm_as_block(strings, outputs="", inputs="", _clobbers=""):
    def constrained(section):
        pattern = r'"[=+&]*(\w)"\s*(\(.*\))'
        return [re.fullmatch(pattern, x, re.DOTALL).groups() for x in _items(section)]

    names, copies = [expression for _, expression in constrained(outputs)], []
    for constraint, expression in constrained(inputs):
        names.append(f"operand{len(names)}_")
        copies.append(f"{_TYPES[constraint]} {names[-1]} = ({_TYPES[constraint]}){expression};")
    ptx = "".join(string[1:-1] for string in re.findall(_STRING, strings))
    return f"do {{ {' '.join(copies)} {{ {_statements(ptx, names)} }} }} while (false)"


def _shared_variable(match):
    name, kind = match["name"], f"{match['name']}_type_"
    if match["dynamic"]:
        return f"{match['type']}* const {name} = ({match['type']}*)emulator::dynamic_shared();"
    alignment = match["alignment"] or f"alignof({kind})"
    return (
        f"using {kind} = {match['type']}{match['extents'] or ''}; static char {name}_site_;"
        f"{kind}& {name} ="
        f" *({kind}*)emulator::static_shared(&{name}_site_, sizeof({kind}), {alignment});"
    )


def translate(source):
    pieces, position = [], 0
    while found := _ASM.search(source, position):
        sections, end = _split(source, ":", found.end())
        pieces += source[position : found.start()], _asm_as_block(*sections)
        position = end + 1
    return _SHARED.sub(_shared_variable, "".join(pieces) + source[position:])


def entry_point(source, name):
    """What native/launch.cc needs to know of a kernel."""
    bounds = re.search(r"__launch_bounds__\(", source)
    most_threads = _split(source, ",", bounds.end())[0][0] if bounds else 1024
    return f"""
extern "C" char __ehdr_start[], _end[];
extern "C" __attribute__((visibility("default"))) const emulator::Kernel emulated_kernel = {{
    [](const void* argument) {{ {name}(*(const Arguments*)argument); }},
    {most_threads}, __ehdr_start, _end}};
"""

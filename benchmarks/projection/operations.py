"""What each PTX operation does, as C++ over the helpers of warp.h.

Approximate operations are computed exactly, and subnormal numbers are kept.
"""

import re

_TYPE = re.compile(r"[usbf]\d+|f16x2|pred")
_SPACES = {"global": "GLOBAL", "shared": "SHARED", "local": "LOCAL", "param": "CONSTANT"}
_SPACES["const"] = "CONSTANT"
_IGNORED = {"ftz", "rn", "approx", "full", "sync", "aligned"}

# Of the operands a, b and c, which have the type T of BITS bits. U(k) is operand k, as a u32.
_EXPRESSIONS = {
    "mov": "a",
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "mul.lo": "a * b",
    "mul.wide": "D(a) * D(b)",
    "mul.hi": "Wide(a) * Wide(b) >> BITS",
    "mad.lo": "a * b + c",
    "mad.wide": "D(a) * D(b) + o[3].get<D>(l)",
    "fma": "fma(a, b, c)",
    "fma.rm": "round_toward(f64(a) * b + c, -INFINITY)",
    "add.rz": "round_toward(f64(a) + b, 0)",
    "div": "T(0.5) == 0 && (b == 0 || (b < 0 && b == T(-1))) ? -a : a / b",
    "rem": "b == 0 || (b < 0 && b == T(-1)) ? 0 : a % b",
    "neg": "-a",
    "abs": "a <= 0 ? 0 - a : a",
    "min": "least(a, b)",
    "max": "most(a, b)",
    "copysign": "copysign(b, a)",
    "rcp": "1 / a",
    "sqrt": "sqrt(a)",
    "rsqrt": "1 / sqrt(a)",
    "ex2": "exp2(a)",
    "lg2": "log2(a)",
    "sin": "sin(a)",
    "cos": "cos(a)",
    "tanh": "tanh(a)",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "shl": "U(2) < BITS ? a << U(2) : 0",
    "shr": "U(2) < BITS ? a >> U(2) : a < 0 ? -1 : 0",
    "shf.l.wrap": "(u64(b) << 32 | a) << (c & 31) >> 32",
    "shf.r.wrap": "(u64(b) << 32 | a) >> (c & 31)",
    "popc": "__builtin_popcountll(a)",
    "clz": "BITS - 1 - top_bit(a)",
    "bfind": "top_bit(a < 0 ? ~a : a)",
    "bfind.shiftamt": "a ? BITS - 1 - top_bit(a) : -1",
    "brev": "BITS == 32 ? reversed(a) : u64(reversed(a)) << 32 | reversed(u64(a) >> 32)",
    "bfe": "bit_field(a, U(2), U(3))",
    "bfi": "b ^ ((b ^ a << U(3)) & low_bits(U(4)) << U(3))",
    "prmt": "permuted(u64(b) << 32 | a, c)",
    "selp": "U(3) & 1 ? a : b",
    "pack": "(a & low_bits(BITS / 2)) | b << BITS / 2",
    "activemask": "o.active",
    "bar.red.popc": "o.warp.ayes",
    "bar.red.or": "o.warp.ayes > 0",
    "bar.red.and": "o.warp.noes == 0",
}
_ORDERS = {"eq": "a == b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
_ORDERS["ne"] = "a < b || a > b"
_COMPARISONS = {
    **_ORDERS,
    **{f"{name}u": f"{test} || a != a || b != b" for name, test in _ORDERS.items()},
    **{"lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b"},
    **{"num": "a == a && b == b", "nan": "a != a || b != b"},
}
_EXPRESSIONS |= {f"setp.{name}": test for name, test in _COMPARISONS.items()}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ATOMICS = {name: _EXPRESSIONS[name] for name in ("add", "min", "max", "and", "or", "xor")}
_ATOMICS |= {"exch": "b", "cas": "a == b ? o[4].get<T>(l) : a", "inc": "a >= b ? 0 : a + 1"}
_SHUFFLES = {
    "up": "l - b >= last ? l - b : -1",
    "down": "l + b <= last ? l + b : -1",
    "bfly": "(l ^ b) <= last ? l ^ b : -1",
    "idx": "((l & segment) | (b & ~segment)) <= last ? (l & segment) | (b & ~segment) : -1",
}
# A start, and how the value b of lane j joins the result a.
_GATHERS = {
    "vote.ballot": ("0", "a | (b & 1) << j"),
    "vote.any": ("0", "a | (b & 1)"),
    "vote.all": ("1", "a & b"),
    "match.any": ("0", "a | u32(b == own) << j"),
    "redux.add": ("0", "a + b"),
    "redux.or": ("0", "a | b"),
    "redux.and": ("-1", "a & b"),
    "redux.min": ("saturate<T>(INFINITY)", "least(T(a), b)"),
    "redux.max": ("saturate<T>(-INFINITY)", "most(T(a), b)"),
}


def definition(opcode: str) -> str:
    """A C++ function called `symbol(opcode)` that does the operation for a warp."""
    words = [word for word in opcode.split(".") if word not in _IGNORED]
    types = [word for word in words if _TYPE.fullmatch(word)] or ["b32"]
    words = [word for word in words if word not in types]
    source = _cpp_type(types[-1])
    wide = "f64" if source[0] == "f" else f"{source[0]}{2 * int(source[1:])}"
    try:
        body = _body(words, types)
    except KeyError:
        raise NotImplementedError(f"{__file__} does not define PTX's {opcode}") from None
    return (
        f'extern "C" void {symbol(opcode)}(const Operands& o) {{\n'
        f"  using T = {source}; using Wide = {wide};\n"
        f"  constexpr u32 BITS = 8 * sizeof(T);\n  {body};\n}}\n"
    )


def symbol(opcode: str) -> str:
    return "ptx_" + re.sub(r"\W", "_", opcode)


def _body(words: list[str], types: list[str]) -> str:
    name, kind = ".".join(words), words[0]
    space = next((_SPACES[word] for word in words if word in _SPACES), "GENERIC")
    if kind in ("ld", "st", "atom"):
        return _memory(words, space)
    if kind == "shfl":
        source = _SHUFFLES[words[1]]
        return f"shuffle(o, [](int l, int b, int segment, int last) {{ return {source}; }})"
    if name in _GATHERS:
        start, fold = _GATHERS[name]
        return f"gather<T>(o, 2, {start}, [](u32 a, T b, int j, T own) {{ return {fold}; }})"
    if kind == "unpack":
        low = _assignment("u32", "a & low_bits(BITS / 2)", first=2)
        return f"{low}; {_assignment('u32', 'a >> BITS / 2', to=1, first=2)}"
    if kind == "cvta":
        return _assignment("T", f"a {'-' if 'to' in words else '+'} base_of({space}, o.warp, l)")
    if kind == "cvt":
        return _conversion(words, types)
    if kind == "set" and types[0].startswith("f"):
        name = name.replace("set", "setp")  # as a number, the truth is 1 or 0
    value = _EXPRESSIONS[name.removesuffix(".sat").removesuffix(".relu")]
    if words[-1] in ("sat", "relu"):
        value = (
            f"most<f32>({value}, 0)"
            if words[-1] == "relu"
            else f"least(most<f32>({value}, 0), 1.f)"
        )
    if types[-1] == "f16x2":
        value = f"both_halves(a, b, c, [](f32 a, f32 b, f32 c) {{ return {value}; }})"
    return _assignment("u32" if kind == "setp" else "Wide" if "wide" in words else "T", value)


def _conversion(words: list[str], types: list[str]) -> str:
    to, value = _cpp_type(types[0]), "f32(a)" if types[1] == "f16" else "a"
    if types[0] == "f16x2" and words == ["cvt"]:
        return _assignment(to, "u32(bits<u16>(f16(a))) << 16 | bits<u16>(f16(b))")
    for word in words[1:]:
        if word != "sat":
            value = f"{_ROUNDINGS[word]}({value})"
    if to[0] != "f" and (types[1][0] == "f" or "sat" in words):
        value = f"saturate<D>({value})"
    elif "sat" in words:
        value = f"least<D>(most<D>({value}, 0), 1)"
    return _assignment(to, value)


def _memory(words: list[str], space: str) -> str:
    """Operands are the results, if any, then a register and an offset, then what is stored."""
    width = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    if words[0] == "ld":
        where, use = f"{width}, READ", "o[e].set(l, *at)"
    elif words[0] == "st":
        where, use = "0, WRITE", "*at = o[2 + e].get<T>(l)"
    else:
        change = _ATOMICS[next((word for word in words if word in _ATOMICS), "")]
        use = f"const T a = *at, b = o[{width + 2} + e].get<T>(l); *at = {change}; o[e].set(l, a)"
        where = f"{width}, ATOMIC"
    return f"access<T, {width}, {space}>(o, {where}, [&](int l, int e, T* at) {{ {use}; }})"


def _assignment(result: str, value: str, to: int = 0, first: int = 1) -> str:
    inputs = ", ".join(f"{name} = o[{first + k}].get<T>(l)" for k, name in enumerate("abc"))
    value = re.sub(r"\bU\((\d)\)", r"o[\1].low[l]", value)
    lane = f"using D = {result}; const T {inputs}; return D({value});"
    return f"assign<{result}>(o, {to}, [&](int l) {{ {lane} }})"


def _cpp_type(name: str) -> str:
    return "u32" if name in ("pred", "f16x2") else name.replace("b", "u")

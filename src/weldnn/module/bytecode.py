"""The native plan of a CPU artifact: a small bytecode that works out sizes and launches kernels.

A run's whole state is an array of 64-bit registers, which hold sizes and addresses. Two buffers alias when
their addresses come from one register. As nothing lives on the native stack, a plan can stop to ask Python
for something, such as more memory, and go on afterwards.

An instruction is a row of 64-bit words: `opcode, length, result, operands...`. Each operand is two words,
`register, number`, and stands for that register's value plus the number.

A plan starts with its setup, which depends only on the free dimensions and the thread count. Later runs at
the same sizes skip that.
"""

import msgspec

HEADER_WORDS, OPERAND_WORDS = 3, 2


class Opcode:
    (
        # Operands: the kernel's address, its split, the rows and the columns of its grid, then the kernel's
        # own. `result` is the kernel's number, for the profile.
        LAUNCH,
        # Go on at the word `result` if the operand is zero.
        JUMP_IF_ZERO,
        # Return the `Status` in the first operand. The next call goes on at the word `result`.
        STOP,
        # Decide how threads share a kernel. The operands are the fields of its `Workload`.
        SPLIT,
        # Arithmetic on two operands, as `formulas` defines it.
        ADD,
        MULTIPLY,
        FLOOR_DIVIDE,
        MODULO,
        MINIMUM,
        MAXIMUM,
        LESS,
        EQUAL,
        AND,
        OR,
        XOR,
    ) = range(15)


class Register:
    """The registers that every plan has. The arguments' addresses follow, then the free dimensions."""

    (
        ZERO,
        # Set by the runtime: addresses, and the most threads that a kernel may use.
        CODE,
        INSTRUCTIONS,
        POOL,
        THREADS,
        # The memory for activations, and how much of it the present sizes need.
        WORKSPACE,
        WORKSPACE_BYTES,
        # Each thread has memory of its own, `SCRATCH_BYTES` after that of the thread before.
        SCRATCH,
        SCRATCH_BYTES,
        # Where to add up the clock ticks and the calls of each kernel, or 0.
        PROFILE,
        # How many words into a Python tuple its items start, and how far into an array its address is. These
        # differ between versions of Python, which may share a cache.
        TUPLE_ITEMS,
        ARRAY_DATA,
        ARGUMENT_COUNT,
        # The word at which the next call starts.
        NEXT,
        # Set by a kernel that finds an index in the data out of range.
        BAD_INDEX,
        # How many workers a run wants the pool to have.
        WORKERS,
        ARGUMENTS,
    ) = range(17)


class Status:
    DONE, BAD_INDEX, NEEDS_WORKSPACE, NEEDS_WORKERS = range(4)


class NativePlan(msgspec.Struct):
    """The description of a CPU artifact, whose blobs are "code", "instructions" and the constants."""

    registers: int
    arguments: int
    kernels: int
    # The register that gets the address of each blob of constants.
    constants: dict[str, int]

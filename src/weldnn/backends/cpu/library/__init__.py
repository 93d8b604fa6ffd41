"""The native half of the runtime: the interpreter of plans, and the thread pool. It serves every model.

Like a kernel, it is generated, compiled once and cached. It uses only a processor's baseline instructions.
"""

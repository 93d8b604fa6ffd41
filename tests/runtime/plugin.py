"""Backends as another package would add them. Each is the reference with one habit of its own."""

import time

from weldnn.backends.reference import ReferenceBackend
from weldnn.errors import DeviceError


class Picky(ReferenceBackend):
    def refusal(self, node):
        return "it has no tanh" if node.op.name == "tanh" else None


class Remote(Picky):
    copies = True


class Absent(ReferenceBackend):
    @property
    def device(self):
        raise DeviceError("no card is plugged in")


class _Tampering(ReferenceBackend):
    def compile(self, graph, symbols):
        artifact, kernels = super().compile(graph, symbols)
        honest = artifact.executable.run

        def run(arrays, sizes):
            honest(arrays, sizes)
            self.tamper(dict(zip(graph.outputs.values(), arrays[len(graph.inputs) :])))

        artifact.executable.run = run
        return artifact, kernels


class Wrong(_Tampering):
    def tamper(self, outputs):
        for tensor, array in outputs.items():
            if tensor.op.name == "tanh":
                array.flat[0] += 0.25


class Slow(_Tampering):
    def tamper(self, outputs):
        time.sleep(0.02)

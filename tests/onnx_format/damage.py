"""Damaged ONNX models, made from the node tests. Most change a field, as a changed byte rarely parses."""

import functools
import traceback

import numpy as np
import onnx
from onnx import numpy_helper

import weldnn
from onnx_format.node_cases import is_listed, node_cases
from weldnn.formats.onnx.reader import read_onnx, supported_operators
from weldnn.formats.request import ReadRequest

_NUMBERS = [0, 1, -1, 2, 3, 5, 7, -2, -9, 64, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 0.5, 1e30, 1e-30, np.nan, np.inf]


@functools.cache
def specimens():
    """Small models of each kind, with their inputs but the first stored in the file."""
    models = []
    for case in node_cases():
        arrays = case.data_sets[0][0]
        if is_listed(case) and "expanded" not in case.name and all(np.size(a) < 2000 for a in arrays):
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for info, array in list(zip(model.graph.input, arrays))[1:]:
                if isinstance(array, np.ndarray | np.generic):
                    model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
                    model.graph.input.remove(info)
            models.append(model.SerializeToString())
    return models


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.type == field.TYPE_MESSAGE:
            for part in value if field.is_repeated else [value]:
                yield from _fields(part)


def _other_value(generator, field, value, names):
    if field.name == "op_type":
        return generator.choice(_operators())
    if field.type == field.TYPE_STRING:
        return generator.choice(["", *names])
    if field.type == field.TYPE_BYTES:
        raw = bytearray(value)
        for _ in range(generator.randint(0, 3) if raw else 0):
            raw[generator.randrange(len(raw))] = generator.choice([0, 1, 3, 127, 128, 255])
        return bytes(raw if generator.random() < 0.9 else raw[:-1])
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return generator.choice(_FLOATS)
    if field.type == field.TYPE_INT64:
        return generator.choice(_NUMBERS) if field.name != "version" else generator.randrange(30)
    return generator.randrange(2 if field.name == "data_location" else 14)


@functools.cache
def _operators():
    return [name for names in supported_operators().values() for name in names]


def damaged(generator, data):
    if generator.random() < 0.1:
        raw = bytearray(data)
        raw[generator.randrange(len(raw))] = generator.randrange(256)
        return bytes(raw if generator.random() < 0.8 else raw[: generator.randrange(len(raw))])
    model = onnx.ModelProto.FromString(data)
    names = [name for node in model.graph.node for name in (*node.input, *node.output)]
    for _ in range(generator.randint(1, 3)):
        message, field, value = generator.choice(list(_fields(model)))
        if generator.random() < 0.1:
            message.ClearField(field.name)
        elif field.name == "dim_value" and generator.random() < 0.4:
            message.dim_param = generator.choice("nm")
        elif field.name == "op_type":
            domain, _, message.op_type = _other_value(generator, field, value, names).rpartition(".")
            message.domain = domain
            if generator.random() < 0.7:
                message.ClearField("attribute")
        elif not field.is_repeated:
            if field.type != field.TYPE_MESSAGE:
                setattr(message, field.name, _other_value(generator, field, value, names))
        elif (choice := generator.random()) < 0.2:
            del value[generator.randrange(len(value))]
        elif choice < 0.4:
            value.append(generator.choice(value))
        elif field.type != field.TYPE_MESSAGE:
            place = generator.randrange(len(value))
            value[place] = _other_value(generator, field, value[place], names)
    return model.SerializeToString()


def read_fault(data):
    """The traceback of anything but a `WeldError` from the reader. `weldnn.load` would wrap it in one."""
    try:
        read_onnx(data, ReadRequest())
    except weldnn.WeldError:
        pass
    except Exception:
        return traceback.format_exc()
    return None

"""Networks with channels first keep transposes only at their edges, with free dimensions too."""

import numpy as np
import pytest

from passes.drafts import Draft, operators, window
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Concat, Pad, Transpose, split
from weldnn.ops.reduction import ArgReduce, Normalize, Reduce, Softmax
from weldnn.ops.resize import Resize

SAME = window(3, padding=1)


@pytest.fixture(params=[False, True], ids=["static", "free"])
def draft(request):
    return Draft(free=request.param)


def image(draft, channels=8):
    """The output of a first convolution."""
    return draft.convolve_first(draft.input("2", 3, "6", "4"), channels, SAME)


def classified(draft, x):
    x = draft.add(Reduce("mean", (2, 3)), draft.convolve_first(x, 6))
    return draft.output(draft.dense(draft.reshape(x, *x.shape[:2]), 5))


def test_residual_blocks_with_squeeze_and_excite(draft):
    x = image(draft)
    for _ in range(2):
        y = draft.prelu(draft.convolve_first(x, 8, SAME, groups=8), draft.constant(8, 1, 1))
        gate = draft.dense(draft.reshape(draft.add(Reduce("mean", (2, 3)), y), y.shape[0], 8), 8)
        x = draft.plus(x, draft.multiply(y, draft.sigmoid(draft.reshape(gate, y.shape[0], 8, 1, 1))))
    assert classified(draft, x).check()["Transpose"] == 1


def test_residual_from_the_input(draft):
    x = draft.input(1, 4, "6", "5")
    assert classified(draft, draft.plus(x, draft.convolve_first(x, 4, SAME))).check()["Transpose"] == 1


def test_feature_pyramid(draft):
    fine = image(draft)
    coarse = draft.convolve_first(
        draft.add(Pad(((0, 0), (0, 0), (1, 1), (1, 1)), "reflect"), fine), 8, window(3, 2)
    )
    for mode in ("nearest", "linear"):
        risen = draft.add(Resize((2, 3), fine.shape[2:], mode), coarse)
        fine = draft.convolve_first(draft.add(Concat(1), draft.plus(risen, fine), risen), 8, SAME)
    scores = draft.add(Softmax(1), fine)
    assert draft.output(draft.add(ArgReduce("maximum", 1), scores)).check()["Transpose"] == 1


def test_channel_shuffle_moves_only_channels(draft):
    x = image(draft)
    batch, _, *extent = x.shape
    for _ in range(2):
        kept, changed = split(draft.graph, x, 1, (4, 4))
        x = draft.reshape(draft.add(Concat(1), kept, draft.convolve_first(changed, 4)), batch, 2, 4, *extent)
        x = draft.reshape(draft.transpose(x, 0, 2, 1, 3, 4), batch, 8, *extent)
    assert classified(draft, x).check()["Transpose"] == 3
    for node in operators(draft.optimized(), Transpose)[1:]:
        assert node.output.shape[-2:] == (4, 2)


def test_pixel_shuffle_is_one_move(draft):
    x = image(draft, 12)
    batch, _, height, width = x.shape
    x = draft.transpose(draft.reshape(x, batch, 3, 2, 2, height, width), 0, 1, 4, 2, 5, 3)
    x = draft.prelu(draft.reshape(x, batch, 3, height * 2, width * 2), draft.constant(3, 1, 1))
    assert classified(draft, x).check()["Transpose"] == 2


def test_convnext_block(draft):
    x = draft.multiply(draft.add(Normalize((1,), 1e-6), image(draft)), draft.constant(8, 1, 1))
    y = draft.add(Normalize((3,), 1e-6), draft.channels_last(draft.convolve_first(x, 8, SAME, groups=8)))
    y = draft.channels_first(draft.dense(draft.gelu(draft.dense(y, 16)), 8))
    x = draft.plus(draft.multiply(y, draft.constant(1, 8, 1, 1)), x)
    left = classified(draft, x).check()
    assert (left["Transpose"], left["Reshape"], left["add"]) == (1, 1, 1)


def test_vision_transformer_stem(draft):
    x = image(draft)
    tokens = draft.transpose(draft.reshape(x, x.shape[0], 8, -1), 0, 2, 1)
    assert draft.output(draft.dense(draft.add(Normalize((2,), 1e-6), tokens), 4)).check()["Transpose"] == 1


def test_group_normalisation_as_pytorch_writes_it(draft):
    x = image(draft)
    rows = draft.add(Normalize((2,), 1e-5), draft.reshape(x, x.shape[0], 2, -1))
    rows = draft.plus(draft.multiply(rows, np.ones((2, 1))), np.zeros((2, 1)))
    assert classified(draft, draft.reshape(rows, *x.shape)).check()["Transpose"] == 1


def test_detection_heads(draft):
    x = image(draft)
    heads = [draft.convolve_first(x, 6, window(1, stride)) for stride in (1, 2)]
    rows = [draft.reshape(draft.channels_last(head), x.shape[0], -1, 3) for head in heads]
    assert draft.output(draft.sigmoid(draft.add(Concat(1), *rows))).check()["Transpose"] == 1


@pytest.mark.parametrize("quantised", [False, True])
def test_flattening_reorders_the_weights(quantised):
    draft = Draft()
    x = draft.reshape(draft.rounded(image(draft), 0.125, 3) if quantised else image(draft), 2, -1)
    assert draft.output(draft.dense(x, 5, 0.125 if quantised else None)).check()["Transpose"] == 1
    assert operators(draft.optimized(), MatMul)[0].output.dtype.is_integer == quantised


def test_a_transformer_does_not_take_the_layout_of_its_input(draft):
    x = draft.transpose(draft.input(1, 8, "5"), 0, 2, 1)
    for _ in range(3):
        x = draft.plus(x, draft.dense(draft.add(Normalize((2,), 1e-6), x), 8))
    assert draft.output(x).check()["Transpose"] == 1
    assert {node.op.axes for node in operators(draft.optimized(), Normalize)} == {(2,)}


def test_a_cache_of_keys_stays_where_it_is(draft):
    past = draft.input(1, 2, "9", 4)
    fresh = draft.transpose(draft.reshape(draft.dense(draft.input(1, "3", 8), 8), 1, -1, 2, 4), 0, 2, 1, 3)
    keys = draft.add(Concat(2), past, fresh)
    draft.output(keys, draft.add(MatMul(), draft.input(1, 2, "3", 4), draft.transpose(keys, 0, 1, 3, 2)))
    assert draft.check()["Transpose"] == 2
    assert operators(draft.optimized(), Concat)[0].inputs[0].producer is None


def test_moving_only_axes_of_size_one_is_a_reshape(draft):
    x = draft.convolve_first(draft.input("2", 1, "6", "4"), 1, SAME)
    assert draft.output(draft.reshape(draft.reshape(x, -1), x.shape[0], -1)).check() == {
        "Reshape": 2,
        "Convolution": 1,
    }


def test_a_sequence_network_has_no_moves_between_its_layers(draft):
    x = draft.convolve_first(draft.input(1, 4, "9"), 6, window(3, padding=1, rank=1))
    for dilation in (1, 2):
        y = draft.convolve_first(draft.clip(x), 6, window(3, 1, dilation, dilation, rank=1))
        x = draft.plus(x, draft.multiply(draft.tanh(y), draft.constant(6, 1)))
    left = draft.output(x).check()
    assert (left["Transpose"], left["Reshape"]) == (2, 2)
    assert {node.op.window.size for node in operators(draft.optimized(), Convolution)} == {(1, 3)}


def test_a_layer_that_grows_its_input_stays_channels_last(draft):
    """The transposes that a reader puts around it cancel against those of the next layer, past a concat."""
    x = draft.channels_last(image(draft))
    larger = draft.add(Resize((1, 2), (x.shape[1] * 2, x.shape[2] * 2), "linear"), x)
    both = draft.add(Concat(1), *[draft.transpose(larger, 0, 3, 1, 2)] * 2)
    assert classified(draft, both).check()["Transpose"] == 1

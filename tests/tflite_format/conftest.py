"""PoCL takes about a tenth of a second for each kernel, so OpenCL runs only a part of these tests by default.

The part has the operators that only TFLite uses, which no other suite brings to a GPU. For the rest too, set
WELDNN_TEST_ALL=1.
"""

import os
from pathlib import Path

ON_OPENCL = {
    "test_an_empty_frame_after_a_busy_one_leaves_no_boxes[opencl]",
    "test_an_index_out_of_range_is_an_input_error[opencl]",
    "test_a_loop_changes_a_variable[opencl]",
    "test_a_cast_from_floats_saturates[opencl]",
    "test_computed_narrow_integers_saturate[opencl]",
    "test_bitcast[opencl]",
    "test_crops_by_landmarks[opencl]",
    "test_gather[opencl]",
    "test_reduce_window[opencl]",
    "test_scatter[opencl]",
    "test_detection[opencl-uint8]",
    "test_edges_of_arithmetic[opencl]",
    "test_hybrid_layers[opencl]",
    "test_layers_with_weights[opencl-int8]",
    "test_lstm[opencl-float-projected]",
    "test_lstm[opencl-integer-normalised]",
    "test_lstm[opencl-integer-projected]",
    "test_old_hybrid_weights_are_signed[opencl]",
    "test_small_model[opencl-tiny_kws_int8]",
}


def pytest_collection_modifyitems(config, items):
    if os.environ.get("WELDNN_TEST_ALL"):
        return
    here = Path(__file__).parent
    left_out = [
        item
        for item in items
        if item.path.parent == here and "[opencl" in item.name and item.name not in ON_OPENCL
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]

"""The fields that a file may set although nothing reads them. Any other such field is refused by name."""

# As `Table.field`, each group under its reason. An option of a custom operator is `Operator.key`.
_LISTING = """
    # It is a label, for people or for tools.
    SubGraph.name SubGraph.debug_metadata_index Operator.debug_metadata_index Model.metadata_buffer
    # It is read for custom operators. On a builtin one, where ai-edge-quantizer sets it, it is a label.
    OperatorCode.custom_code
    # It is deprecated, and LiteRT does not read it.
    SignatureDef.deprecated_tag ResizeBilinearOptions.new_height ResizeBilinearOptions.new_width
    # It records calibration. The scale and the zero point say what a stored value means.
    QuantizationParameters.min QuantizationParameters.max
    # It tells a scalar from a tensor of unknown rank. Shapes are inferred from those of the inputs.
    Tensor.has_rank
    # Which inputs an operator changes follows from its kind, in LiteRT too.
    Operator.mutating_variable_inputs
    # LiteRT takes it from the tensors' own shapes and types, as converters have written wrong ones.
    DepthwiseConv2DOptions.depth_multiplier CastOptions.in_data_type CastOptions.out_data_type
    AveragePool3D.T MaxPool3D.T
    # It gives the width of LiteRT's accumulators. Ours are wide enough for any sum.
    Conv2DOptions.quantized_bias_type FullyConnectedOptions.quantized_bias_type
    TransposeConvOptions.quantized_bias_type
    # It chooses between two of LiteRT's kernels for the same real sum.
    AddOptions.pot_scale_int16 SubOptions.pot_scale_int16
    # Hybrid layers read it. Converters also set it on other layers, which do not quantise their input.
    BatchMatMulOptions.asymmetric_quantize_inputs FullyConnectedOptions.asymmetric_quantize_inputs
    LSTMOptions.asymmetric_quantize_inputs RNNOptions.asymmetric_quantize_inputs
    SequenceRNNOptions.asymmetric_quantize_inputs
    UnidirectionalSequenceLSTMOptions.asymmetric_quantize_inputs SVDFOptions.asymmetric_quantize_inputs
    BidirectionalSequenceLSTMOptions.asymmetric_quantize_inputs
    BidirectionalSequenceRNNOptions.asymmetric_quantize_inputs
    # It asks for a check of the indices, and changes no result.
    SparseToDenseOptions.validate_indices
    # It is a promise about the inputs, which a kernel may use to be faster.
    StablehloGatherOptions.indices_are_sorted StablehloScatterOptions.indices_are_sorted
    StablehloScatterOptions.unique_indices moe.renormalized_top_weights
    # ai-edge-quantizer writes only ones there, and LiteRT does not apply them.
    aeq.hadamard_rotation.random_binary_vector
    # It lets a delegate recognise a composite. The decomposition defines the result.
    StableHLOCompositeOptions.name StableHLOCompositeOptions.composite_attributes
    StableHLOCompositeOptions.version
"""
_HARMLESS = {field for line in _LISTING.splitlines() for field in line.partition("#")[0].split()}


def is_harmless(table: str, field: str) -> bool:
    # Custom operators inherit TensorFlow's attributes. There, a leading underscore marks a note for the
    # converter, such as `_output_types`, that is no part of the operator's definition.
    return field.startswith("_") or f"{table}.{field}" in _HARMLESS

"""ONNX's test cases for single nodes."""

import pytest


def node_cases(module, op_type):
    """Each case, its inputs and attributes by name, and its first result.

    Importing an operator's module records its cases, once, where ONNX's own collector would make all.
    """
    pytest.importorskip(f"onnx.backend.test.case.node.{module}")
    import onnx
    from onnx.backend.test.case.node import _NodeTestCases

    for case in _NodeTestCases:
        node, (inputs, outputs) = case.model.graph.node[0], case.data_sets[0]
        if node.op_type == op_type:
            given = dict(zip(filter(None, node.input), inputs, strict=True))
            given |= {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
            yield case, given, outputs[0]

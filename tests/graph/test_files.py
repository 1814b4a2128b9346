import onnx
import pytest

from planforge.errors import PlanforgeError
from planforge.graph import files
from support import graphs


def test_a_name_that_is_used_twice_is_named(tmp_path):
    proto = graphs.mlp()
    proto.graph.node[0].output[0] = name = proto.graph.output[0].name
    onnx.save(proto, tmp_path / "model.onnx")
    with pytest.raises(PlanforgeError, match=rf"(?s)'{name}' is redeclared.*output_names"):
        files.load(tmp_path)
